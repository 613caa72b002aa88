import re
import shlex
import shutil
import subprocess

import pytest

import flowexec as fx
from support.native import constant_op, flowexec_command
from support.processes import run_python


@pytest.fixture
def build(tmp_path):
    def build(files, *words, **variables):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return flowexec_command("build", *words, cwd=tmp_path, **variables)

    return build


def test_several_sources_flags_and_compilers(build, tmp_path, op_name, value_of):
    files = {
        "op.c": "int a(void), b(void), c(void);" + constant_op(op_name, "a() + b() + c() + IN_C"),
        "a.cc": '#include <string>\nextern "C" int a() { return std::stoi("1") + IN_CPP; }',
        "b.c": "int b(void) { return BOTH; }",
        "c.c": "int c(void) { return 10000; }",
    }
    (tmp_path / "c.c").write_text(files["c.c"])
    subprocess.run(["cc", "-shared", "-fPIC", "c.c", "-o", "libthird.so"], cwd=tmp_path, check=True)
    words = ["op.c", "-DBOTH=1000", "a.cc", "-L", ".", "b.c", "-lthird", "-Wl,-rpath,$ORIGIN"]
    done = build(files, *words, CC="cc -DIN_C=10", CXX="c++ -DIN_CPP=100 -fvisibility=hidden")
    assert (done.returncode, done.stderr) == (0, "")
    (tmp_path / "elsewhere").mkdir()
    with pytest.raises(fx.FailedPreconditionError, match=r"libthird\.so: cannot open"):
        fx.load_op_library(shutil.copy(tmp_path / "op.so", tmp_path / "elsewhere"))
    fx.load_op_library(tmp_path / "op.so")
    assert value_of(op_name) == 11111


@pytest.mark.parametrize("dropped", ["", "initialisers.ld"])
def test_flags_for_another_build_system(build, tmp_path, op_name, value_of, dropped):
    cflags = shlex.split(build({"op.c": constant_op(op_name, 7)}, "--cflags").stdout)
    ldflags = shlex.split(build({}, "--ldflags").stdout)
    ldflags = [flag for flag in ldflags if not (dropped and flag.endswith(dropped))]
    strict = ["-std=c11", "-Wall", "-Wpedantic", "-Werror"]
    subprocess.run(["cc", *strict, *cflags, "-c", "op.c"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "op.o", *ldflags, "-o", "op.so"], cwd=tmp_path, check=True)
    fx.load_op_library(tmp_path / "op.so")
    assert value_of(op_name) == 7


@pytest.mark.skipif(not shutil.which("ld.gold"), reason="needs the gold linker")
def test_a_library_linked_by_gold_loads(tmp_path, op_name):
    (source := tmp_path / "op.c").write_text(constant_op(op_name, 7))
    program = f"""
        library = fx.load_op_library({str(source)!r}, flags="-fuse-ld=gold")
        with fx.Graph() as g:
            print(fx.Session(g).run(library.{op_name}()))
    """
    assert run_python(program) == "7"


HEADER = '#include "tensorflow/c/kernels.h"\n'


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("op.c", HEADER + "void f(void) { TF_GetStream(0, 0); }", "C API has no TF_GetStream"),
        ("op.cc", HEADER + "void f() { TF_GetStream(0, 0); }", "C API has no TF_GetStream"),
        ("op.c", "void TF_GetFrameId(void); void f(void) { TF_GetFrameId(); }", "no TF_GetFrameId"),
        ("op.c", "void g(void); void f(void) { g(); }", "the library (-l) that defines"),
        (
            "op.cc",
            '#include "tensorflow/core/util/work_sharder.h"',
            "not provide tensorflow/core/util",
        ),
    ],
)
def test_a_failed_build_shows_why(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(fx.InvalidArgumentError, match=re.escape(said)):
        fx.load_op_library(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "said"),
    [("int f(void) { return 1 }", "op.c:1:"), ("int g(); int f() { return g(); }", "not link")],
)
def test_a_failed_build_keeps_the_old_library(build, tmp_path, text, said):
    done = build({"op.c": text, "op.so": "old"}, "op.c", "-o", "op.so")
    assert done.returncode == 1
    assert said in done.stderr
    assert "Traceback" not in done.stderr
    assert (tmp_path / "op.so").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("words", "variables", "said"),
    [
        (["op.c"], {"CC": "no-such-cc"}, "no C compiler: cannot run 'no-such-cc'"),
        (["op.cc"], {"CXX": "", "PATH": ""}, "or set CXX"),
        (["absent.c"], {}, "there is no file absent.c"),
        (["op.c", "-o", "op.c"], {}, "would replace op.c"),
        (["op.c", "-o", "absent/op.so"], {}, "its folder is missing"),
        (["op.py"], {}, "name a source"),
        (["op.c", "--cflags"], {}, "take no files"),
    ],
)
def test_bad_requests_name_the_cure(build, words, variables, said):
    done = build({"op.c": "", "op.cc": ""}, *words, **variables)
    assert done.returncode != 0
    assert said in done.stderr
