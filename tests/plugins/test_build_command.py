import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import flowexec as fx
from support.plugins import constant_op, flowexec_command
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
        ("op.c", "int TF_GetFrameId();" + constant_op("A", "TF_GetFrameId()"), "no TF_GetFrameId"),
        ("op.c", '#include "third_party/mine.h"', "op.c does not compile"),
        ("op.c", "int g(void);" + constant_op("A", "g()"), "the library (-l) that defines"),
    ],
)
def test_a_failed_build_shows_why(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(fx.InvalidArgumentError, match=re.escape(said)):
        fx.load_op_library(tmp_path / name)


def test_a_missing_header_is_one_line_that_names_the_list_in_the_docs(build):
    header = "tensorflow/core/framework/resource_mgr.h"
    done = build({"op.cc": f'\n#include "{header}"'}, "op.cc")
    (line,) = done.stderr.splitlines()
    assert f"op.cc:2 includes {header}, which flowexec does not provide" in line
    heading, page = re.search(r'see "(.*)" in its (.*)', line).groups()
    assert f"\n## {heading}\n" in (Path(__file__).parents[2] / page).read_text()


def test_a_gpu_kernel_in_c_may_call_functions_that_are_missing(tmp_path, op_name, value_of):
    gpu = "void launch(void); void on_gpu(void* kernel, TF_OpKernelContext* ctx) { launch(); }"
    register = f'implement(TF_NewKernelBuilder("{op_name}", "GPU", NULL, on_gpu, NULL));'
    (source := tmp_path / "op.c").write_text(HEADER + gpu + constant_op(op_name, 7, register))
    fx.load_op_library(source)
    assert value_of(op_name) == 7


def test_a_cpu_kernel_may_not_call_what_its_gpu_kernel_lacks(tmp_path):
    (source := tmp_path / "op.cc").write_text("""
        #include "tensorflow/core/framework/op_kernel.h"
        using namespace tensorflow;
        void Launch();
        struct Both : OpKernel {
          using OpKernel::OpKernel;
          void Compute(OpKernelContext*) override { Launch(); }
        };
        REGISTER_KERNEL_BUILDER(Name("DEVICE_GPU").Device(DEVICE_GPU), Both);
        REGISTER_KERNEL_BUILDER(Name("DEVICE_GPU").Device(DEVICE_CPU), Both);
    """)
    with pytest.raises(fx.InvalidArgumentError, match=r"undefined reference to .Launch"):
        fx.load_op_library(source, flags="-O0")


@pytest.mark.parametrize(
    ("text", "said"),
    [("int f(void) { return 1 }", "op.c:1:"), ("int g();" + constant_op("A", "g()"), "not link")],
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
        (["op.cc", "--eigen"], {}, "--eigen goes with --cflags"),
    ],
)
def test_bad_requests_name_the_cure(build, words, variables, said):
    done = build({"op.c": "", "op.cc": ""}, *words, **variables)
    assert done.returncode != 0
    assert said in done.stderr
