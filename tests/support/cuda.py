"""Generated CUDA source, compiled by NVRTC for a GPU and by g++ for the host."""

import ctypes
import functools
import importlib.metadata
import subprocess
import tempfile
from pathlib import Path

import numpy as np

C_TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
_MATHS = {
    **dict.fromkeys(["fabs", "floor", "rint", "sqrt", "exp", "log", "tanh", "sin", "cos"], 1),
    **{"fmod": 2, "pow": 2, "fma": 3},
}
# Including <cmath> would take ten times as long as all the rest.
_HOST_PRELUDE = (
    "".join(
        f'extern "C" {ctype} {name}{suffix}({", ".join([ctype] * count)});\n'
        for name, count in _MATHS.items()
        for ctype, suffix in [("float", "f"), ("double", "")]
    )
    + "static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }\n"
)


def _function(inputs, output, body, qualifier, loop):
    """The body in the setting that CuPy gives it: each parameter a reference to one element."""
    typed = [parameter.split() for parameter in [*inputs.split(", "), output]]
    typed = [(f"const {C_TYPES[t]}", x) for t, x in typed[:-1]] + [(C_TYPES[typed[-1][0]], "out")]
    pointers = ", ".join(f"{ctype}* _raw_{name}" for ctype, name in typed)
    elements = " ".join(f"{ctype}& {name} = _raw_{name}[i];" for ctype, name in typed)
    return f'extern "C" {qualifier} void run(long long n, {pointers}) {{ {loop} {{ {elements}\n{body}\n}} }}'  # noqa: E501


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
def to_ptx(inputs, output, body, options):
    """Raises on an error, and on a warning too."""
    loop = "for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x)"
    source, program = _function(inputs, output, body, "__global__", loop), ctypes.c_void_p()
    _nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"run.cu", 0, None, None)
    # CuPy adds the first. A rule may leave an operand or a constant unused.
    flags = [x.encode() for x in ("-ftz=true", "-arch=compute_80", "-diag-suppress=177", *options)]
    status = _nvrtc().nvrtcCompileProgram(
        program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
    )
    log, ptx = _text("ProgramLog", program), _text("PTX", program)
    _nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    if status or log.strip():
        raise RuntimeError(f"NVRTC says: {log}\n{source}")
    return ptx


@functools.cache
def for_the_host(inputs, output, body):
    """A function of NumPy arrays and scalars, which it broadcasts."""
    source = _function(inputs, output, body, "", "for (long long i = 0; i < n; ++i)")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "kernel.so")
        flags = ["-x", "c++", "-shared", "-fPIC", "-ffp-contract=off", "-nodefaultlibs"]
        command = ["g++", *flags, "-", "-lm", "-o", path]
        subprocess.run(command, input=_HOST_PRELUDE + source, text=True, check=True)
        run = ctypes.CDLL(path).run

    def call(*arguments):
        declared = [parameter.split()[0] for parameter in inputs.split(", ")]
        assert [x.dtype.name for x in arguments] == declared
        arrays = [x.copy() for x in np.broadcast_arrays(*arguments)]
        arrays.append(out := np.empty(arrays[0].shape, output.split()[0]))
        run(ctypes.c_longlong(out.size), *(ctypes.c_void_p(x.ctypes.data) for x in arrays))
        return out

    return call
