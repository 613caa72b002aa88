"""The test device: two GPUs' worth of CuPy 14's interface, on NumPy.

It has only the functions and keywords that were found in CuPy's source, and refuses what CuPy
refuses: NumPy's arrays as operands, implicit conversion, another device's arrays, and
object arrays. Where CuPy gives a wrong answer without a word, it does too, or fails the test. It
stores and copies bfloat16, which is all that flowexec asks of CuPy for that dtype.
"""

import math
import operator
import threading
import types

import numpy as np

from support import cuda as compilers
from support import simulated_cublas

_MEMORY = 2**34  # bytes


class Machine:
    """What a test may watch and change."""

    def __init__(self):
        self.count, self.capability = 2, 90
        self.largest_allocation = np.inf  # in bytes
        self.can_load_kernels = True
        self.pool_holds_all = False  # If so, there is no memory to load a kernel into.
        self.uploads, self.downloads, self.launches, self.events = [], [], [], []
        self.products, self.plain_products, self.waiting_threads = [], [], []
        self.history = []  # "upload", "download", "kernel", "product", "cupy" and "wait", in order
        self.on_wait = lambda: None

    def wait(self):
        self.waiting_threads.append(threading.current_thread())
        self.history.append("wait")
        self.on_wait()


class _Current(threading.local):
    device = 0
    stream = None


machine, _current = Machine(), _Current()


class OutOfMemoryError(MemoryError):
    pass


class Device:
    def __init__(self, id):
        self.id, self.compute_capability = id, str(machine.capability)

    def __enter__(self):
        self._previous, _current.device = _current.device, self.id

    def __exit__(self, *error):
        _current.device = self._previous


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self)
        self._entered = threading.local()

    def __enter__(self):
        vars(self._entered).setdefault("stack", []).append(_current.stream)
        _current.stream = self
        return self

    def __exit__(self, *error):
        _current.stream = self._entered.stack.pop()

    def synchronize(self):
        machine.wait()

    def record(self):
        return self

    def wait_event(self, event):
        machine.events.append(event)


Stream.null = Stream()
Stream.null.ptr = 0


def _device_count():
    if not machine.count:
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return machine.count


def _compile_using_nvrtc(source, options=()):
    return (source, compilers.to_ptx(source, options)), None


class Module:
    """NVRTC must accept the source, and what g++ makes of it does the arithmetic."""

    def load(self, code):
        if machine.pool_holds_all or not machine.can_load_kernels:
            raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory")
        self._source, self._ptx = code
        self._device = _current.device

    def get_function(self, name):
        def launch(grid, block, arguments):
            assert _current.device == self._device, "a kernel is launched on another device"
            machine.launches.append(self._ptx)
            assert not _current.stream or not _current.stream.ptr, "it is not on the null stream"
            machine.history.append("kernel")
            compilers.for_the_host(self._source, name)(*grid, *block, arguments)

        return launch


def _gemm(handle, *arguments):
    assert handle == _current.device + 1, "the handle is another device's"
    machine.history.append("product")
    machine.products.append(simulated_cublas.gemm_strided_batched(machine.capability, *arguments))


def _cublas_handle():
    if machine.pool_holds_all:
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
    return _current.device + 1


cuda = types.SimpleNamespace(
    cublas=types.SimpleNamespace(gemmStridedBatchedEx=_gemm),
    get_cublas_handle=_cublas_handle,
    Module=Module,
    compiler=types.SimpleNamespace(compile_using_nvrtc=_compile_using_nvrtc),
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: _current.stream or Stream.null,
    runtime=types.SimpleNamespace(getDeviceCount=_device_count, getDevice=lambda: _current.device),
)


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=lambda: setattr(machine, "pool_holds_all", False))


def _empty(shape, dtype=float):
    """Its bytes are those of a NaN, so that an element that no kernel writes shows."""
    if math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize > _MEMORY:
        raise OutOfMemoryError("Out of memory")
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0xFF)
    return array


# These launch nothing, at least for the arrays that flowexec gives them.
_FREE = {_empty, np.zeros, np.ascontiguousarray, np.ndarray.view, np.ndarray.reshape}


def _unwrap(x):
    if isinstance(x, ndarray):
        if x.device.id != _current.device:
            raise ValueError(f"an array of device {x.device.id} is used on {_current.device}")
        assert x._array.flags.aligned, "a misaligned address"
        return x._array
    if isinstance(x, np.ndarray):
        raise TypeError(f"Unsupported type {type(x)}")
    return type(x)(map(_unwrap, x)) if type(x) in (list, tuple) else x


def _wrap(x):
    if isinstance(x, np.ndarray | np.generic):
        return ndarray(np.asarray(x))
    return tuple(map(_wrap, x)) if isinstance(x, list | tuple) else x


def _lifted(fn, keywords="", waits=False):
    def lifted(*arguments, **options):
        if fn not in _FREE:
            machine.history.append("cupy")
        if stray := options.keys() - keywords.split():
            raise TypeError(f"Wrong arguments {stray}")
        if waits:  # The size of its result depends on the data.
            machine.wait()
        result = fn(*_unwrap(arguments), **{k: _unwrap(v) for k, v in options.items()})
        return options.get("out") if "out" in options else _wrap(result)

    return lifted


def _flushing(fn):
    """CuPy compiles its kernels so that float32 subnormals are read and written as zero."""

    def flushed(x):
        assert str(getattr(x, "dtype", "")) != "bfloat16", "CuPy is asked to compute in bfloat16"
        if getattr(x, "dtype", None) != np.float32:
            return x
        return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)

    def flushing(*arguments, **options):
        result = flushed(fn(*map(flushed, arguments), **options))
        if "out" in options:
            options["out"][...] = result
        return result

    return flushing


def _read(convert):
    def read(self, *arguments):
        machine.wait()
        return convert(self._array, *arguments)

    return read


def _wrapped_around(key, shape):
    """CuPy takes an array of indices modulo the size of its axis."""
    items = list(key) if isinstance(key, tuple) else [key]
    axis = 0
    for position, item in enumerate(items):
        if item is Ellipsis:
            axis = len(shape) - sum(x is not None for x in items[position + 1 :])
        elif isinstance(item, np.ndarray) and item.dtype == bool:
            machine.wait()
            axis += item.ndim
        elif item is not None:
            if isinstance(item, np.ndarray) and item.size:
                items[position] = item.astype(np.intp) % shape[axis]
            axis += 1
    return tuple(items)


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, array):
        if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
            raise ValueError(f"Unsupported dtype {array.dtype}")
        if array.base is None and array.nbytes > machine.largest_allocation:
            raise OutOfMemoryError(f"Out of memory allocating {array.nbytes:,} bytes")
        self._array, self.device = array, Device(_current.device)
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides
        self.ndim, self.size, self.itemsize = array.ndim, array.size, array.itemsize
        self.nbytes = array.nbytes
        self.flags = types.SimpleNamespace(c_contiguous=array.flags.c_contiguous)
        self.data = types.SimpleNamespace(ptr=array.ctypes.data)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack_device__(self):
        return 2, self.device.id

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        if all(type(x) in (int, slice, type(...)) for x in (key if type(key) is tuple else [key])):
            with self.device:  # A view takes no kernel, so any device may be current.
                return _wrap(self._array[key])
        return _wrap(_unwrap(self)[_wrapped_around(_unwrap(key), self.shape)])

    def __setitem__(self, key, value):
        _unwrap(self)[_wrapped_around(_unwrap(key), self.shape)] = _unwrap(value)

    def take(self, indices, axis=None):
        return _wrap(_unwrap(self).take(_unwrap(indices), axis, mode="wrap"))

    T = property(lambda self: _wrap(_unwrap(self).T))
    real = property(lambda self: _wrap(_unwrap(self).real))
    __bool__, __int__, __float__, __format__ = map(_read, (bool, int, float, format))
    item, tolist = _read(np.ndarray.item), _read(np.ndarray.tolist)


def _in_place(operation):
    def apply(self, other):
        _unwrap(self)[...] = _flushing(operation)(_unwrap(self).copy(), _unwrap(other))
        return self

    return apply


for _names, _keywords in {
    "reshape transpose swapaxes ravel squeeze view copy repeat": "",
    "clip": "",
    "max min all any argmax argmin sum mean prod": "axis keepdims",
    "cumsum": "axis dtype",
    "argsort": "axis kind",
}.items():
    for _name in _names.split():
        _method = getattr(np.ndarray, _name)
        _method = _method if _names.startswith("reshape") else _flushing(_method)
        setattr(ndarray, _name, _lifted(_method, _keywords))


def _astype(x, dtype, **options):
    convert = np.ndarray.astype if x.dtype == dtype else _flushing(np.ndarray.astype)
    return convert(x, dtype, **options)


ndarray.astype = _lifted(_astype, "order copy")
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "abs"]:
    setattr(ndarray, f"__{_name}__", _lifted(_flushing(getattr(operator, f"__{_name}__"))))
for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
]:
    _operation = getattr(operator, f"__{_name}__")
    if _name != "matmul":  # That one is cuBLAS's.
        _operation = _flushing(_operation)
    setattr(ndarray, f"__{_name}__", _lifted(_operation))
    setattr(ndarray, f"__r{_name}__", _lifted(lambda y, x, apply=_operation: apply(x, y)))
    setattr(ndarray, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))

for _names, _keywords in {
    """abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor ceil copysign cos cosh divide equal exp expm1 floor floor_divide fmax fmin greater
    greater_equal invert isfinite isinf isnan left_shift less less_equal log log1p logical_and
    logical_not logical_or maximum minimum multiply negative not_equal power reciprocal right_shift
    rint sign sin sinh sqrt square subtract tan tanh trunc""": "out dtype",
    "arange zeros ones": "dtype",
    "concatenate stack repeat": "axis",
    "ascontiguousarray broadcast_to ix_ moveaxis pad tile tri where": "",
    "clip cumprod cumsum einsum partition": "",
}.items():
    for _name in _names.split():
        _function = getattr(np, _name)
        _computes = _names.startswith(("abs", "clip"))
        globals()[_name] = _lifted(_flushing(_function) if _computes else _function, _keywords)
for _name in ("add", "multiply"):  # No other ufunc can reduce.
    globals()[_name].reduce = _lifted(_flushing(getattr(np, _name).reduce), "keepdims")

empty = _lifted(_empty, "dtype")
argwhere, flatnonzero, nonzero = (
    _lifted(_flushing(fn), waits=True) for fn in (np.argwhere, np.flatnonzero, np.nonzero)
)
lib = types.SimpleNamespace(
    stride_tricks=types.SimpleNamespace(as_strided=_lifted(np.lib.stride_tricks.as_strided))
)


def _matmul(a, b, **options):
    """Only the product of two vectors is a kernel of CuPy's. Any other is cuBLAS's."""
    is_dot = a.ndim == b.ndim == 2 and len(a) == b.shape[1] == 1
    machine.plain_products.append(a.dtype.name)
    return (_flushing(np.matmul) if is_dot else np.matmul)(a, b, **options)


matmul = _lifted(_matmul, "out")


@_lifted
def fmod(x, y):
    if x.dtype.kind == "f":
        return np.fmod(x, y)
    return np.fmod(x.astype(float), np.asarray(y, float)).astype(x.dtype)


@_lifted
def remainder(x, y):
    return x - (np.floor(x / y) if x.dtype.kind == "f" else x // y) * y


def full(shape, fill_value, dtype):
    is_host_scalar = isinstance(fill_value, np.ndarray) and fill_value.size == 1
    return _wrap(np.full(shape, fill_value if is_host_scalar else _unwrap(fill_value), dtype))


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        return _wrap(np.asarray(_unwrap(a), dtype, order))
    uploaded = _wrap(np.array(a, dtype, order=order or "K"))
    if not uploaded.ndim and uploaded._array == 0:  # CuPy clears the bytes, and so the sign.
        uploaded._array[...] = 0
    machine.uploads.append(uploaded.shape)
    machine.history.append("upload")
    return uploaded


def array(a, dtype=None):
    return asarray(a, dtype).copy()


def asnumpy(a):
    machine.wait()
    machine.downloads.append(a.shape)
    machine.history.append("download")
    return np.array(_unwrap(a), order="C")


def from_dlpack(a):
    """It stands for the protocol by handing over the array itself."""
    return a if isinstance(a, ndarray) else a.__dlpack__()
