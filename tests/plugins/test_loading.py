import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from flowexec.plugins.cache import built_library
from flowexec.plugins.loading import _snake_case
from support.plugins import SOURCES, constant_op
from support.processes import run_python


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def built(write):
    """A library's bytes, from a source that is not loaded."""
    return lambda text: built_library(write("source/built.c", text), []).read_bytes()


def is_registered(op):
    with fx.Graph() as graph:
        try:
            return bool(graph.create_node(op))
        except fx.NotFoundError:
            return False


@pytest.mark.parametrize(
    ("op", "builder"),
    [
        *[("MyAdd", "my_add"), ("Conv2D", "conv2d"), ("TopKV2", "top_kv2")],
        *[("LSTMCell", "lstm_cell"), ("Addons>GatherTree", "addons_gather_tree")],
    ],
)
def test_builders_have_tensorflows_names(op, builder):
    assert _snake_case(op) == builder


def test_a_library_lists_its_builders_and_suggests_one(reports):
    assert reports.c_rotate is reports.CRotate
    assert repr(reports).startswith("<op library reports.c: ")
    public = [name for name in dir(reports) if not name.startswith("_")]
    assert "c_rotate" in public
    assert {type(getattr(reports, name)) for name in public} == {type(reports.c_rotate)}
    with pytest.raises(AttributeError, match="did you mean 'c_rotate'"):
        _ = reports.c_rotat


def test_loading_again_by_any_path_does_nothing(acts, tmp_path):
    (link := tmp_path / "link.c").symlink_to(SOURCES / "acts.c")
    assert fx.load_op_library(link) is fx.load_op_library(os.path.relpath(link)) is acts


def test_a_source_is_built_once_for_each_content(write, op_name, value_of, monkeypatch):
    source = write("a $ #b/op.c", '#include "the value.h"\n' + constant_op(op_name, "VALUE"))
    for value, needs_compiler in [(1, True), (2, True), (1, False), (2, False)]:
        write("a $ #b/the value.h", f"#define VALUE {value}\r\n")
        if not needs_compiler:
            monkeypatch.setenv("PATH", "")
        fx.load_op_library(source)
        assert value_of(op_name) == value


def test_flags_reach_the_compiler_and_the_cache(write, op_name, value_of):
    source = write("op.c", constant_op(op_name, "VALUE"))
    for flags, value in [(["-D", "VALUE=3"], 3), ("-O0 '-DVALUE=2 + 2'", 4)]:
        fx.load_op_library(source, flags=flags)
        assert value_of(op_name) == value


def test_a_rebuilt_library_serves_new_nodes_and_old_ones_keep_theirs(
    built, tmp_path, op_name, session
):
    path, nodes = tmp_path / "op.so", []
    for value in (1, 2, 1):
        path.write_bytes(built(constant_op(op_name, value)))  # In place, as `cp` does it.
        nodes.append(getattr(fx.load_op_library(path), op_name)())
    assert session.run(nodes) == [1, 2, 1]
    assert sorted(x.name for x in tmp_path.iterdir()) == ["op.so", "source"]


def test_a_library_rebuilt_in_a_read_only_folder_runs_its_new_code(
    built, tmp_path, op_name, value_of, monkeypatch
):
    access = os.access  # Root may write anywhere, whatever the folder's mode.
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path and access(path, mode))
    for value in (1, 2):
        (tmp_path / "new.so").write_bytes(built(constant_op(op_name, value)))
        fx.load_op_library((tmp_path / "new.so").replace(tmp_path / "op.so"))
        assert value_of(op_name) == value


def test_the_cache_sees_all_that_the_flags_bring_in(write, tmp_path, op_name, value_of):
    def archive(value):
        write("ten.c", f"int tens(void) {{ return {value}; }}")
        subprocess.run("cc -fPIC -c ten.c && ar r libten.a ten.o", shell=True, cwd=tmp_path)

    prelude = "#include <units.h>\nint tens(void), hundreds(void);"
    source = write("op.c", prelude + constant_op(op_name, "UNITS + tens() + hundreds()"))
    header = write("vendor/units.h", "#define UNITS 1")
    other = write("other.c", "int hundreds(void) { return 100; }")
    for change, value in [
        (lambda: archive(10), 111),
        (lambda: archive(20), 121),
        (lambda: header.write_text("#define UNITS 2"), 122),
        (lambda: other.write_text("int hundreds(void) { return 200; }"), 222),
    ]:
        change()
        fx.load_op_library(
            source, flags=[other, "-isystem", header.parent, "-L", tmp_path, "-lten"]
        )
        assert value_of(op_name) == value


def test_a_library_may_call_its_own_entry_point(write, op_name, value_of):
    entry = f"void TF_InitKernel(void) {{ register_{op_name}(); }}"
    fx.load_op_library(write("op.c", constant_op(op_name, 1) + entry))
    assert value_of(op_name) == 1


def test_a_library_may_mention_tensorflow(write, op_name, value_of):
    mention = 'puts("ported from /opt/libtensorflow");'
    fx.load_op_library(write("op.c", "#include <stdio.h>" + constant_op(op_name, 1, mention)))
    assert value_of(op_name) == 1


def test_a_library_leaves_numpys_arithmetic_alone(write, op_name):
    rounding = "#include <fenv.h>" + constant_op(op_name, 1, "fesetround(FE_UPWARD);")
    program = f"""
        import numpy as np
        fx.load_op_library({str(write("op.c", rounding))!r}, flags=["-ffast-math"])
        print((np.uint32([5]).view("f") * 1).view("u4"), np.float32([1]) + 1e-9 == 1)
    """
    assert run_python(program) == "[5] [ True]"


def test_a_kernel_that_a_new_build_lacks_is_gone(write, op_name, value_of):
    text = constant_op(op_name, 1)
    fx.load_op_library(write("op.c", text))
    fx.load_op_library(write("op.c", text.replace('"CPU"', '"GPU"')))
    with pytest.raises(fx.NotFoundError, match="no kernel for CPU"):
        value_of(op_name)


def test_an_op_that_a_new_build_lacks_is_gone(write, op_name):
    fx.load_op_library(write("op.c", constant_op(op_name, 1)))
    fx.load_op_library(write("op.c", constant_op(f"{op_name}Renamed", 1)))
    assert (is_registered(op_name), is_registered(f"{op_name}Renamed")) == (False, True)


def test_a_failed_rebuild_keeps_the_working_one_and_says_so(write, op_name, value_of):
    fx.load_op_library(write("op.c", constant_op(op_name, 1)))
    with pytest.raises(fx.InvalidArgumentError, match=r"(?s)op.c does not compile:.*oops"):
        fx.load_op_library(write("op.c", constant_op(op_name, "oops")))
    assert value_of(op_name) == 1


def test_a_second_librarys_kernel_clashes_unless_its_priority_differs(write, op_name, value_of):
    fx.load_op_library(write("first.c", constant_op(op_name, 1)))
    second = constant_op(op_name, 2, f'DEFINE("{op_name}Too", NULL, ">y: float");')
    with pytest.raises(fx.AlreadyExistsError, match=r"second.c: .* \(from .*first.c\); load only"):
        fx.load_op_library(write("second.c", second))
    assert (value_of(op_name), is_registered(f"{op_name}Too")) == (1, False)
    higher = "TF_KernelBuilder* k = \\1; TF_KernelBuilder_Priority(k, 1); implement(k);"
    fx.load_op_library(write("second.c", re.sub(r"implement\((.*)\);", higher, second)))
    assert value_of(op_name) == 2


def test_a_python_kernel_does_not_clash_with_a_librarys(write, op_name, value_of):
    fx.load_op_library(write("op.c", constant_op(op_name, 1)))

    @fx.register_kernel(op_name)
    class Later(fx.OpKernel):
        def compute(self, ctx):
            ctx.set_output(0, np.int64(2))

    assert value_of(op_name) == 2


KERNEL = 'TF_KernelBuilder* k = TF_NewKernelBuilder("OP", "CPU", NULL, compute, NULL);'


@pytest.mark.parametrize(
    ("extra", "error", "why"),
    [
        ('DEFINE("Malformed", NULL, "<x int32");', fx.InvalidArgumentError, "bad spec 'x int32'"),
        ('DEFINE("AddV2", NULL, "<x: int32");', fx.AlreadyExistsError, "AddV2 .* as a built-in"),
        ('DEFINE("OP", NULL, ">other: bool");', fx.AlreadyExistsError, "twice"),
        ('DEFINE("", NULL, ">y: bool");', fx.InvalidArgumentError, "no name"),
        (KERNEL + "implement(k);", fx.AlreadyExistsError, "already has a kernel"),
        (
            KERNEL + 'TF_KernelBuilder_TypeConstraint(k, "U", TF_INT8, NULL); implement(k);',
            fx.InvalidArgumentError,
            "'U', which is no type attr",
        ),
        ("TF_NumDims(NULL);", fx.InternalError, "NULL tensor"),
    ],
)
def test_a_failed_load_registers_nothing(write, op_name, extra, error, why):
    source = write("op.c", constant_op(op_name, 1, extra.replace("OP", op_name)))
    for _ in range(2):
        with pytest.raises(error, match=f"cannot load .*op.c: .*{why}"):
            fx.load_op_library(source)
    assert not is_registered(op_name)


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ('static int x = [] { CHECK_EQ(1, 2) << "at load"; return *(int*)8; }();', "2. at load"),
        ('static int x = [] () -> int { throw std::runtime_error("at load"); }();', "at load"),
        ('void TF_InitKernel() { throw std::runtime_error("in init"); }', "in init"),
    ],
)
def test_a_failed_initialiser_fails_the_load_not_the_process(write, op_name, code, why):
    text = f'#include "flowexec/cc/op.h"\nREGISTER_OP("{op_name}");\n{code}'
    with pytest.raises(fx.OpError, match=why):
        fx.load_op_library(write("op.cc", text), flags=["-O0"])
    assert not is_registered(op_name)


def test_a_library_that_registers_nothing_is_refused(write):
    with pytest.raises(fx.FailedPreconditionError, match=r"registers nothing.*TF_InitKernel"):
        fx.load_op_library(write("op.c", "int unrelated;"))


def test_a_linked_library_that_has_changed_is_refused(write, tmp_path, op_name, value_of):
    def build_helper(value):
        source = write("helper.c", f"int helper(void) {{ return {value}; }}")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "new.so"], check=True)
        (tmp_path / "new.so").replace(tmp_path / f"lib{op_name}.so")

    def load(name):
        source = write(f"{name}.c", "int helper(void);" + constant_op(name, "helper()"))
        fx.load_op_library(
            source, flags=[f"-L{tmp_path}", f"-l{op_name}", f"-Wl,-rpath,{tmp_path}"]
        )

    for _ in range(2):  # A build with the same content is no change.
        build_helper(1)
        load(op_name)
    build_helper(2)
    for name in (op_name, f"{op_name}Other"):
        with pytest.raises(fx.FailedPreconditionError, match=r"has changed since .* restart"):
            load(name)
    assert value_of(op_name) == 1
    fx.load_op_library(write("unrelated.c", constant_op(f"{op_name}Unrelated", 3)))
    assert value_of(f"{op_name}Unrelated") == 3


def test_files_that_are_no_library_of_ours(built, tmp_path, write, op_name):
    ours = built(constant_op(op_name, 1))

    def foreign(text, *flags):
        command = ["cc", "-shared", "-fPIC", write("foreign.c", text), "-o", tmp_path / "f.so"]
        subprocess.run([*command, *flags], check=True, capture_output=True)
        return (tmp_path / "f.so").read_bytes()

    for content, why in [
        (b"", "neither a shared library nor a C or C"),
        (ours[: len(ours) // 2], "cut short"),
        (
            ours.replace(b"ABI 4;", b"ABI 9;"),
            "ABI version 9, and this flowexec has version 4; build",
        ),
        (ours.replace(b"ABI 4;", b"ABI 2;"), "ABI version 2, .* build it from its source"),
        (ours[:18] + b"\x02\0" + ours[20:], "built for another CPU than"),
        (foreign("int f;"), "not built for flowexec; build it from its source"),
        (foreign("int TF_NewStatus(); int f() { return TF_NewStatus(); }"), "against TensorFlow"),
        (foreign("", "-Wl,-soname,libtensorflow_framework.so.2"), "against TensorFlow"),
    ]:
        (path := tmp_path / "op.so").write_bytes(content)
        with pytest.raises(fx.OpError, match=why):
            fx.load_op_library(path)


def test_bad_arguments(tmp_path):
    with pytest.raises(fx.NotFoundError, match=r"absent\.so: there is no such file"):
        fx.load_op_library(tmp_path / "absent.so")
    with pytest.raises(fx.InvalidArgumentError, match="one library or source"):
        fx.load_op_library(["a.c", "b.c"])
    with pytest.raises(fx.InvalidArgumentError, match="takes no compiler flags"):
        fx.load_op_library(shutil.which("cc"), flags=["-O0"])
    for flags in (None, [2], "'-O0"):
        with pytest.raises(fx.InvalidArgumentError, match="is not a list of words"):
            fx.load_op_library(SOURCES / "acts.c", flags=flags)


def test_a_file_that_cannot_be_read_is_an_error_of_ours(write, monkeypatch):
    def refuse(path):  # Root may read anything, whatever the file's mode.
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "read_bytes", refuse)
    with pytest.raises(fx.FailedPreconditionError, match=r"cannot load .*Permission denied"):
        fx.load_op_library(write("op.so", ""))


@pytest.mark.parametrize(
    ("target", "value", "why"),
    [
        ("flowexec.core.system.cpython.has_gil", lambda: False, "free-threaded; set PYTHON_GIL=1"),
        ("flowexec.core.system.cpython._NUMPY_ABI", 0x03000000, "NumPy .* binary interface"),
        ("sys.platform", "darwin", "on Linux only"),
    ],
)
def test_a_python_that_cannot_host_a_library_refuses_it(
    built, tmp_path, op_name, monkeypatch, target, value, why
):
    (path := tmp_path / "op.so").write_bytes(built(constant_op(op_name, 1)))
    with monkeypatch.context() as patch:
        patch.setattr(target, value)
        with pytest.raises(fx.OpError, match=why):
            fx.load_op_library(path)
    assert not is_registered(op_name)


def test_a_package_installed_under_any_path_builds(write, tmp_path, op_name):
    site = tmp_path / "my site, $é"
    shutil.copytree(Path(fx.__file__).parent, site / "flowexec")
    source = write("op.c", constant_op(op_name, 1))
    program = f"print(fx.__file__, fx.load_op_library({str(source)!r}).{op_name})"
    assert run_python(program, cwd=site) == f"{site}/flowexec/__init__.py <builder of op {op_name}>"


def test_a_cache_that_cannot_be_made_names_the_cure(write, monkeypatch):
    source = write("op.c", "")
    monkeypatch.setenv("FLOWEXEC_CACHE_DIR", str(source))
    with pytest.raises(fx.FailedPreconditionError, match="set FLOWEXEC_CACHE_DIR"):
        fx.load_op_library(source)


def test_a_cache_that_other_users_can_write_to_is_refused(write, cache_folder):
    built_library(source := write("op.c", ""), [])
    cache_folder.chmod(0o777)
    with pytest.raises(
        fx.FailedPreconditionError, match=r"other users can write to .*cache\); set"
    ):
        fx.load_op_library(source)


def test_builds_are_private_and_one_that_is_not_is_built_again(
    write, cache_folder, op_name, value_of
):
    source = write("op.c", constant_op(op_name, 7))
    run_python(f"import os; os.umask(0); fx.load_op_library({str(source)!r})")
    assert {x.stat().st_mode & 0o077 for x in cache_folder.rglob("*")} == {0}
    for path in [*cache_folder.rglob("*.so"), *cache_folder.rglob("*.o")]:
        path.chmod(0o666)
        path.write_bytes(b"another user's code")
    fx.load_op_library(source)
    assert value_of(op_name) == 7


def test_a_library_in_the_process_with_tensorflows_names_is_not_called(write, tmp_path, op_name):
    rival = write(
        "rival.c",
        "void TF_NewStatus() { __builtin_trap(); } void TF_InitKernel() { __builtin_trap(); }",
    )
    subprocess.run(["cc", "-shared", "-fPIC", rival, "-o", tmp_path / "rival.so"], check=True)
    program = f"""
        import ctypes
        ctypes.CDLL({str(tmp_path / "rival.so")!r}, ctypes.RTLD_GLOBAL)
        library = fx.load_op_library({str(write("op.c", constant_op(op_name, 5)))!r})
        with fx.Graph() as g:
            print(fx.Session(g).run(library.{op_name}()), hasattr(ctypes.CDLL(None), "TF_GetInput"))
    """
    assert run_python(program) == "5 False"
