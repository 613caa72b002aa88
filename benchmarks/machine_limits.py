"""Kernels beside the least time that the machine could take for their arithmetic or their reads.

The ratio of such a row is the kernel's share of the peak, or of the bandwidth.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from peers import Model, flowexec_compiled
from rows import Row, compare
from timing import Timer, repeated, seconds_to

from flowexec.core.system.cores import thread_budget


def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        source, path = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.multiply.argtypes = ctypes.c_size_t, ctypes.c_float
    library.read_all.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return library


def _on_all_cores(work: Callable[[int], object]) -> Timer:
    """Time `work(thread)`, which each thread repeats without waiting for the others."""

    def timer(count: int) -> float:
        def share(thread: int) -> float:
            return repeated(lambda: work(thread))(count)

        with ThreadPoolExecutor(threads := thread_budget()) as pool:
            return seconds_to(lambda: list(pool.map(share, range(threads))))

    return timer


def machine_limits() -> Iterator[Row]:
    library, threads, rng = _library(), thread_budget(), np.random.default_rng(0)

    def floats(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def of_peak(work: str, model: Model, data: np.ndarray, products: int) -> Iterator[Row]:
        peak = _on_all_cores(lambda _: library.multiply(products // threads, 0.5))
        for row in compare(work, repeated(flowexec_compiled(model, data)), {"": [peak]}, {}):
            yield row._replace(peer_name=f"the peak, {2e-9 * products / row.peer:.0f} GFLOP/s")

    def of_bandwidth(work: str, model: Model, data: np.ndarray, read: np.ndarray) -> Iterator[Row]:
        parts = np.array_split(read.ravel(), threads)
        limit = _on_all_cores(lambda i: library.read_all(parts[i].ctypes.data, parts[i].size))
        for row in compare(work, repeated(flowexec_compiled(model, data)), {"": [limit]}, {}):
            yield row._replace(peer_name=f"the bandwidth, {1e-9 * read.nbytes / row.peer:.0f} GB/s")

    w, filters, taps = floats(1536, 384), floats(3, 3, 128, 128), floats(5, 5, 240, 1)
    yield from of_peak(
        "product, 1024×1536 by 1536×384", lambda m, x: x @ w, floats(1024, 1536), 1024 * w.size
    )
    yield from of_peak(
        "3×3 convolution and relu, 28×28×128",
        lambda m, x: m.relu(m.conv2d(x, filters, padding="SAME")),
        floats(1, 28, 28, 128),
        28 * 28 * filters.size,
    )
    yield from of_peak(
        "5×5 depthwise convolution, 48×80×240",
        lambda m, x: m.depthwise_conv2d(x, taps, padding="SAME"),
        floats(1, 48, 80, 240),
        48 * 80 * taps.size,
    )
    yield from of_peak(
        "attention, 12 heads of 512×64",
        lambda m, x: m.softmax(m.matmul(x, x, transpose_b=True) / 64) @ x,
        floats(12, 512, 64),
        2 * 12 * 512 * 512 * 64,
    )
    large = floats(1024, 2**16)
    yield from of_bandwidth("one row times 256 MiB", lambda m, x: x @ large, floats(1, 1024), large)
    yield from of_bandwidth("row sums of 256 MiB", lambda m, x: m.sum(x, -1), large, large)
