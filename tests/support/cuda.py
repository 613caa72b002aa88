"""Generated CUDA source, compiled by NVRTC for a GPU and by g++ for the host."""

import ctypes
import functools
import importlib.metadata
import os
import re
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

_HERE = Path(__file__).parent
_MATHS = {
    **dict.fromkeys(["fabs", "floor", "rint", "sqrt", "exp", "log", "tanh", "sin", "cos"], 1),
    **{"fmod": 2, "pow": 2, "fma": 3},
}
# Including <cmath> would take ten times as long as all the rest.
_DECLARATIONS = "".join(
    f'extern "C" {ctype} {name}{suffix}({", ".join([ctype] * count)});\n'
    for name, count in _MATHS.items()
    for ctype, suffix in [("float", "f"), ("double", "")]
)
# What the instructions of PTX that the kernels name do, with their types of operand.
_INSTRUCTIONS = {
    '"cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(y)': "x = __builtin_bit_cast(_Float16, y)",
    '"cvt.rn.f16.f32 %0, %1;" : "=h"(x) : "f"(y)': "x = bits_of((_Float16)y)",
    '"cvt.rn.f16.f64 %0, %1;" : "=h"(x) : "d"(y)': "x = bits_of((_Float16)y)",
}
# A GPU runs the kernels of one stream in turn, and `cuda_threads.c` has one set of stacks.
_stream = threading.Lock()


@functools.cache
def _nvrtc():
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    path = next(x.locate() for x in files if x.name.startswith("libnvrtc.so"))
    for builtins in path.parent.glob("libnvrtc-builtins.so*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def _text(kind, program):
    size = ctypes.c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{kind}")(program, text)
    return text.value.decode()


@functools.cache
def to_ptx(source, options):
    """Raises on an error, and on a warning too."""
    program = ctypes.c_void_p()
    _nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"run.cu", 0, None, None)
    # A rule may leave an operand or a constant unused.
    flags = ["-diag-suppress=177,550", *options]
    # It takes longer to go on to machine code, but only that checks inline PTX.
    flags = [x.encode() for x in (f"-arch={'sm' if 'asm(' in source else 'compute'}_75", *flags)]
    status = _nvrtc().nvrtcCompileProgram(
        program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
    )
    log, ptx = _text("ProgramLog", program), _text("PTX", program)
    _nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    if status or log.strip():
        raise RuntimeError(f"NVRTC says: {log}\n{source}")
    return ptx


def _library(compiler, text):
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "kernel.so")
        # The default libraries are slow to search, but a sanitizer is among them.
        is_sanitized = any(x.startswith("-fsanitize=address") for x in compiler)
        libraries = [] if is_sanitized else ["-nodefaultlibs", "-lgcc", "-lm"]
        command = [*compiler, "-shared", "-fPIC", "-", *libraries, "-o", path]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(path)


@functools.cache
def _threads():
    compiler = ["env", "-u", "LD_PRELOAD", "gcc", "-x", "c", "-O1", "-fcf-protection=none"]
    return _library(compiler, (_HERE / "cuda_threads.c").read_text())


@functools.cache
def for_the_host(source, name):
    """Return a function of the counts of blocks and threads, and of the kernel's one struct."""
    body = re.sub(r"asm\((.*)\);", lambda match: f"{_INSTRUCTIONS[match[1]]};", source)
    text = (_HERE / "cuda_on_host.h").read_text().replace("// The kernel goes here.", body)
    flags = ["-x", "c++", "-ffp-contract=off", "-fsanitize=float-cast-overflow", f"-DKERNEL={name}"]
    library = _library([*shlex.split(os.environ.get("CXX", "g++")), *flags], _DECLARATIONS + text)
    waits = (
        [_threads().run_together, _threads().barrier] if "__syncthreads" in source else [None] * 2
    )

    def call(blocks, threads, arguments):
        [struct] = arguments
        # CuPy passes an array of one element by value, whatever its size.
        assert (type(struct), struct.size, struct.nbytes) == (np.ndarray, 1, library.struct_bytes())
        assert blocks > 0
        with _stream:
            is_fine = library.launch(blocks, threads, ctypes.c_void_p(struct.ctypes.data), *waits)
        assert is_fine, "some threads skipped a barrier, or a float did not fit its integer"

    return call
