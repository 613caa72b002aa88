"""Generated CUDA source, compiled by NVRTC for a GPU and by g++ for the host."""

import ctypes
import functools
import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

DTYPES = {
    "bool": "bool",
    "int": "int32",
    "long long": "int64",
    "float": "float32",
    "double": "float64",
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
_HOST_PRELUDE += (
    "#define __global__\nstatic thread_local struct { unsigned x; } blockIdx, threadIdx;\n"
)
# The threads of a kernel that has no barrier may run one after another.
_HOST_GRID = """
extern "C" void launch(unsigned blocks, unsigned threads, {parameters}) {{
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {name}({names});
}}
"""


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
    flags = [x.encode() for x in ("-arch=compute_80", "-diag-suppress=177,550", *options)]
    status = _nvrtc().nvrtcCompileProgram(
        program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
    )
    log, ptx = _text("ProgramLog", program), _text("PTX", program)
    _nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    if status or log.strip():
        raise RuntimeError(f"NVRTC says: {log}\n{source}")
    return ptx


@functools.cache
def for_the_host(source, name):
    """Return a function of the counts of blocks and threads, and of NumPy arrays and scalars."""
    parameters = re.search(rf"void {name}\((.*)\)", source)[1]
    declared = [
        re.fullmatch(r"(?:const )?(.+?)(\* __restrict__)? (\w+)", x).groups()
        for x in parameters.split(", ")
    ]
    names = ", ".join(x for _, _, x in declared)
    text = _HOST_PRELUDE + source + _HOST_GRID.format(parameters=parameters, name=name, names=names)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "kernel.so")
        flags = ["-x", "c++", "-shared", "-fPIC", "-ffp-contract=off", "-nodefaultlibs"]
        subprocess.run(["g++", *flags, "-", "-lm", "-o", path], input=text, text=True, check=True)
        launch = ctypes.CDLL(path).launch

    def call(blocks, threads, arguments):
        converted = []
        for x, (ctype, is_pointer, _) in zip(arguments, declared, strict=True):
            # CuPy would pass the bytes of any other type without a word.
            assert (x.dtype.name, isinstance(x, np.ndarray)) == (DTYPES[ctype], bool(is_pointer))
            scalar = np.ctypeslib.as_ctypes_type(x.dtype)
            converted.append(ctypes.c_void_p(x.ctypes.data) if is_pointer else scalar(x.item()))
        launch(blocks, threads, *converted)

    return call
