import subprocess

import pytest

from flowexec.plugins.toolchain import INCLUDE, RUNTIME, eigen_flags

STRICT = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", f"-I{INCLUDE}"]


def complaints(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize("header", sorted(x.name for x in INCLUDE.glob("tensorflow/c/*.h")))
@pytest.mark.parametrize("language", [["c", "-std=c99"], ["c++", "-std=c++11"]], ids=["C", "C++"])
def test_each_c_header_stands_alone(header, language):
    text = f'#include "tensorflow/c/{header}"\n' * 2
    assert complaints("cc", *STRICT, "-Wpedantic", "-x", *language, "-", text=text) == (0, "")


def test_the_runtime_compiles_without_a_warning():
    assert complaints("cc", *STRICT, "-std=gnu11", RUNTIME / "runtime.c") == (0, "")


def test_every_cpp_header_that_ops_include_brings_in_the_whole_layer():
    framework = "op op_kernel shape_inference common_shape_fns tensor tensor_shape types"
    names = [f"framework/{x}" for x in f"{framework} register_types selective_registration".split()]
    for name in [*names, "public/tensor", "public/tensor_shape"]:
        assert '"flowexec/cc/all.h"' in (INCLUDE / f"tensorflow/core/{name}.h").read_text()


@pytest.mark.parametrize("has_eigen", [False, True])
def test_every_forwarding_header_leads_somewhere(has_eigen):
    outer = [x for x in INCLUDE.rglob("*") if x.is_file() and INCLUDE / "flowexec" not in x.parents]
    wanted = [x for x in outer if has_eigen or "Eigen/" not in x.read_text()]
    text = "".join(f'#include "{x}"\n' for x in wanted)
    flags = [*STRICT, "-std=c++17", *(eigen_flags() if has_eigen else [])]
    assert complaints("c++", *flags, "-x", "c++", "-", text=text) == (0, "")


def test_an_old_standard_is_refused_with_the_cure():
    text = '#include "tensorflow/core/framework/op.h"'
    _, said = complaints("c++", *STRICT, "-std=c++14", "-x", "c++", "-", text=text)
    assert "needs C++17" in said
    assert said.count("error:") == 1
