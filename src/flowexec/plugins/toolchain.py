"""This module compiles and links an op library."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from flowexec.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from flowexec.core.system import progress
from flowexec.plugins import hints

INCLUDE = Path(__file__).parent / "include"
RUNTIME = Path(__file__).parent / "runtime"

# With a section for each function, the linker can drop those that only GPU kernels call.
COMPILE_FLAGS = [f"-I{INCLUDE}", "-fPIC", "-pthread", "-ffunction-sections", "-fdata-sections"]


class Language(NamedTuple):
    """A source language, with the environment variable that names its compiler."""

    name: str
    variable: str
    default_compiler: str
    flags: tuple[str, ...]

    def compiler(self) -> list[str]:
        return shlex.split(os.environ.get(self.variable, "")) or [self.default_compiler]


C = Language("C", "CC", "cc", ("-std=gnu11", "-Werror=implicit-function-declaration"))
CPP = Language("C++", "CXX", "c++", ("-std=gnu++17",))
LANGUAGES = {".c": C, ".cc": CPP, ".cpp": CPP, ".cxx": CPP}

# These linker flags may have their value in the next word, which must not be passed to a compile.
_LINKER_PAIRS = {"-l", "-L", "-Xlinker"}
_LINKER_WORD = re.compile(r"-[lL].*|-Wl,.*|-fuse-ld=.*|-static-.*|[^-].*\.(o|a|so)(\.\d+)*")
_SYSTEM_HEADERS = "/usr/include/", "/usr/lib/"
# flowexec/cc/with_eigen.h reports this error if the compiler cannot find Eigen.
_FOUND_NO_EIGEN = "flowexec found no Eigen"


class _CompilerFailure(Exception):
    """A failed run of the compiler, which the caller may retry or turn into a user's error."""

    def __init__(self, summary: str, output: str, language: Language) -> None:
        self.summary, self.output, self.language = summary, output, language

    def error(self, *advice: str) -> InvalidArgumentError:
        lines = [f"{self.summary}:", self.output, *hints.hints_for(self.output), *advice]
        return InvalidArgumentError(hints.missing_header(self.output) or "\n".join(lines))


class Built(NamedTuple):
    warnings: str
    files_read: set[Path]  # This leaves out the system's headers.


def build(
    sources: Sequence[Path], output: Path, flags: Sequence[str], runtime: Path | None = None
) -> Built:
    """Build the library `output`. If that fails, a file already there is left as it was.

    `runtime` is an object file from `compile_runtime`. Without it, the runtime is compiled too.
    """
    _check_paths(sources, output)
    compiling, linking = _split_flags(flags)
    languages = [LANGUAGES[source.suffix] for source in sources]
    linker = CPP if CPP in languages else C
    with (
        progress.shown(f"Building {sources[0].name!r}"),
        # The folder is beside the output, so that the final move is atomic and never changes a
        # loaded file.
        tempfile.TemporaryDirectory(prefix=".flowexec-", dir=output.parent) as folder,
    ):
        objects = [Path(folder, f"{number}.o") for number in range(len(sources))]
        with ThreadPoolExecutor(1) as background:
            jobs = []
            if runtime is None:
                runtime = Path(folder, "runtime.o")
                runtime_flags = debugging_flags(flags)
                jobs.append(background.submit(compile_runtime, runtime, runtime_flags, linker))
            warnings = [_compile_with_eigen_if_needed(sources, objects, compiling)]
        warnings += [job.result() for job in jobs]
        library = Path(folder, "library.so")
        inputs: list[str | Path] = [*objects, runtime, *compiling, *linking, *link_flags(flags)]
        warnings.append(_run(linker, [*inputs, "-o", library], f"{output.name} does not link"))
        os.replace(library, output)
        read = {path for target in objects for path in _prerequisites(target.with_suffix(".d"))}
    return Built("".join(warnings), read | _linked_files(linking))


def split_sources(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Split a compiler's arguments into the sources and the rest."""
    sources = [x for x in words if not x.startswith("-") and Path(x).suffix in LANGUAGES]
    return list(map(Path, sources)), [word for word in words if word not in sources]


def debugging_flags(flags: Sequence[str]) -> list[str]:
    """Return the user's flags for debugging and sanitizers, which apply to the runtime too."""
    return [flag for flag in flags if re.match(r"-g|-f(no-)?sanitize", flag)]


def compile_runtime(target: Path, flags: Sequence[str], language: Language) -> str:
    """Compile the runtime to the object file `target`, and return the compiler's warnings."""
    arguments = [
        "-x",
        "c",
        "-std=gnu11",
        "-O2",
        "-fno-semantic-interposition",
        "-fexceptions",
        "-fvisibility=default",
    ]
    arguments += [*COMPILE_FLAGS, *flags]
    source = RUNTIME / "runtime.c"
    return _run(language, [*arguments, "-c", source, "-o", target], "the runtime does not compile")


def link_flags(flags: Sequence[str]) -> list[str]:
    """Return the flags that link an op library, given the user's `flags`.

    `-z defs` makes a missing function an error at link time, unless its caller is unreachable. The
    version script hides the API, so only the runtime's entry points make code reachable.
    """
    # Paths stay out of `-Wl`, which would cut them at any comma.
    wanted = ["-shared", "-Wl,-z,defs", "-Wl,--gc-sections"]
    wanted += ["-Xlinker", f"--version-script={RUNTIME / 'exports.map'}"]
    if not {"-fuse-ld=gold", "-fuse-ld=mold"} & set(flags):  # These linkers cannot read the script.
        wanted.append(f"-T{RUNTIME / 'initialisers.ld'}")
    return [*wanted, "-pthread", "-lm"]


def eigen_flags() -> list[str]:
    """Return the further flags that compile with the real Eigen. The user's `-I` comes first."""
    found = [f"-idirafter{x}" for x in _eigen_folders() if (x / "Eigen" / "Core").is_file()]
    return [*found[:1], "-include", "flowexec/cc/with_eigen.h"]


def _eigen_folders() -> list[Path]:
    """Return where the `eigen` extra, conda and the system would put Eigen, in that order."""
    import importlib.metadata  # It is slow to import, and most loads never look for Eigen.

    folders = [Path(x, "include", "eigen3") for x in (sys.prefix, "/usr/local", "/usr")]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        package = importlib.metadata.distribution("cmeel-eigen")
        folders.insert(0, Path(str(package.locate_file("cmeel.prefix/include/eigen3"))))
    return folders


def require_linux() -> None:
    if sys.platform != "linux":
        raise UnimplementedError("op libraries can be built and loaded on Linux only")


def _check_paths(sources: Sequence[Path], output: Path) -> None:
    for source in sources:
        if not source.is_file():
            raise NotFoundError(f"there is no file {source}")
    if output.suffix in (*LANGUAGES, ".h", ".hpp") or output.is_dir():
        raise InvalidArgumentError(f"the library would replace {output}; give it a name in .so")
    if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {output}: its folder is missing or read-only")


def _split_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split the user's flags into those for compiling and those for linking."""
    compiling: list[str] = []
    linking: list[str] = []
    for previous, word in zip(["", *flags], flags, strict=False):
        is_linkers = {previous, word} & _LINKER_PAIRS or _LINKER_WORD.fullmatch(word)
        (linking if is_linkers else compiling).append(word)
    return compiling, linking


def _linked_files(linking: Sequence[str]) -> set[Path]:
    """Return the objects and archives that the flags name, by their paths or by `-L` and `-l`."""
    joined = re.sub(r"\0(-[lL])\0", r"\0\1", "\0".join(["", *linking]))
    folders, names = (re.findall(rf"\0{flag}([^\0]+)", joined) for flag in ("-L", "-l"))
    archives = [name[1:] if name.startswith(":") else f"lib{name}.a" for name in names]
    found = [Path(folder, archive) for folder in folders for archive in archives]
    return {path for path in [*map(Path, linking), *found] if os.path.isfile(path)}


def _compile_with_eigen_if_needed(
    sources: Sequence[Path], objects: Sequence[Path], flags: Sequence[str]
) -> str:
    """Compile without Eigen, and if that fails, with it. Return the compiler's warnings.

    TensorFlow's headers include Eigen, so a source may use it and never name it. Only a compiler
    can tell.
    """
    try:
        return _compile_all(sources, objects, flags)
    except _CompilerFailure as failure:
        if failure.language is not CPP or hints.missing_header(failure.output):
            raise failure.error() from None
        plain_failure = failure
    try:
        return _compile_all(sources, objects, [*flags, *eigen_flags()])
    except _CompilerFailure as failure:
        if _FOUND_NO_EIGEN in failure.output:
            raise plain_failure.error(hints.NO_EIGEN) from None
        raise failure.error() from None


def _compile_all(sources: Sequence[Path], objects: Sequence[Path], flags: Sequence[str]) -> str:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(functools.partial(_compile, flags=flags), sources, objects))


def _compile(source: Path, target: Path, flags: Sequence[str]) -> str:
    language = LANGUAGES[source.suffix]
    # A failed CHECK throws, so exceptions must be on. -MD is used since -MMD omits -isystem
    # folders.
    needed = ["-fexceptions", "-MD", "-MT", "object", "-c"]
    arguments = [*language.flags, "-O3", *COMPILE_FLAGS, *flags, *needed]
    # A name such as -x.c must not be mistaken for a flag.
    operand = source.absolute() if str(source).startswith(("-", "@")) else source
    return _run_compiler(
        language, [*arguments, operand, "-o", target], f"{source} does not compile"
    )


def _prerequisites(makefile: Path) -> list[Path]:
    """Return the files in a compiler's dependency file, apart from the system's headers."""
    words = re.findall(r"(?:\\[ #]|[^\s\\]|\\(?!\n))+", os.fsdecode(makefile.read_bytes()))
    paths = [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words[1:]]
    return [Path(x) for x in paths if not os.path.normpath(x).startswith(_SYSTEM_HEADERS)]


def _run(language: Language, arguments: Sequence[str | Path], failure: str) -> str:
    """Run the compiler and return its warnings. A failure is raised as an error for the user."""
    try:
        return _run_compiler(language, arguments, failure)
    except _CompilerFailure as caught:
        raise caught.error() from None


def _run_compiler(language: Language, arguments: Sequence[str | Path], failure: str) -> str:
    """Run the compiler and return its warnings. A failure is raised as `_CompilerFailure`."""
    require_linux()
    compiler = language.compiler()
    try:
        done = subprocess.run(
            [*compiler, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise FailedPreconditionError(
            f"there is no {language.name} compiler: cannot run {compiler[0]!r} ({error.strerror})."
            f" Install one (on Debian, `apt install build-essential`), or set {language.variable}"
        ) from None
    if done.returncode:
        words = done.stdout.strip() or f"{compiler[0]} ended with status {done.returncode}"
        raise _CompilerFailure(failure, words, language)
    return done.stdout
