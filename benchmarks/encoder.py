"""MiniLM's published ONNX file: on one shape, for four callers, on new shapes, in a new process."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from huggingface_hub import hf_hub_download
from models import ONNX_PEERS, against_fastest, onnx_peers
from peers import ORT
from rows import Row, assert_agree, compare
from timing import PAUSE_SECONDS, Timer, empty_cache, seconds_to

import flowexec as fx
from sentence_model import DEFAULT_MODEL, ENCODER

Feeds = dict[str, np.ndarray]
Encoder = Callable[[Feeds], np.ndarray]

OUTPUT, QUANTISED = "last_hidden_state", "onnx/model_quantized.onnx"
NEW_SHAPES = list(itertools.product(range(1, 4), range(4, 44)))
# A session's first call has costs of its own, so it gets a shape that is not among those.
FIRST_SHAPE = 2, 3
# Enough that the end of a turn, when some callers have finished, is a small part of it.
CALLS_PER_TURN = 24

# Each program is given the model's path, and writes its first result and then its peak in KiB.
_PROGRAM = """
import sys
import numpy as np
ids = np.arange(1000, 1016)[None]
feeds = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
{}
print(result.tobytes().hex(), flush=True)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
_OUR_PROGRAM = _PROGRAM.format(
    f"import flowexec as fx\nresult = fx.load_model(sys.argv[1])(**feeds)[{OUTPUT!r}]"
)
_THEIR_PROGRAM = _PROGRAM.format(
    "import onnxruntime as ort\n"
    f"result, = ort.InferenceSession(sys.argv[1]).run([{OUTPUT!r}], feeds)"
)


@functools.cache
def _path() -> str:
    return hf_hub_download(DEFAULT_MODEL, ENCODER)


def _feeds(*shape: int) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 30_000, shape)
    mask, types = np.ones_like(ids), np.zeros_like(ids)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def _flowexec() -> Encoder:
    model = fx.load_model(_path())
    return lambda feeds: model(**feeds)[OUTPUT]


def _peer(name: str) -> Encoder:
    runtime = ONNX_PEERS[name](_path())
    return lambda feeds: runtime(feeds)()[OUTPUT]


def encoder() -> Iterator[Row]:
    model, peers = fx.load_model(_path()), onnx_peers(_path())
    for batch, length, target in [(1, 16, 1.25), (8, 128, 1.1), (1, 512, 1.1)]:
        work = f"MiniLM, {batch}×{length} tokens"
        yield against_fastest(work, model, peers, _feeds(batch, length), target)
    # One rounding that falls the other way changes all the integers after it.
    path, work = hf_hub_download(DEFAULT_MODEL, QUANTISED), "MiniLM in int8, 8×128 tokens"
    yield against_fastest(work, fx.load_model(path), onnx_peers(path), _feeds(8, 128), 1, 0.1)


def four_callers() -> Iterator[Row]:
    """Time each call of a model that four threads share, beside a thread that has it to itself."""
    model = _flowexec()

    def timer(callers: int, feeds: Feeds, count: int) -> float:
        calls = [feeds] * (CALLS_PER_TURN * count)
        with ThreadPoolExecutor(callers) as pool:
            seconds = seconds_to(lambda: [x.shape for x in pool.map(model, calls)])
        return seconds / CALLS_PER_TURN

    for shape in (1, 16), (8, 128):
        four, one = (functools.partial(timer, callers, _feeds(*shape)) for callers in (4, 1))
        work = "MiniLM, {}×{} tokens, for each of four callers' calls".format(*shape)
        yield from compare(work, four, {"one caller": [one]}, {"one caller": 1})


def new_shapes() -> Iterator[Row]:
    """Each pass over the shapes has a new session, which has seen none of them."""
    requests = [_feeds(*x) for x in np.random.default_rng(0).permutation(NEW_SHAPES)]
    peers = {name: functools.partial(_peer, name) for name in ONNX_PEERS}
    results = list(map(_flowexec(), requests))
    for name, load in peers.items():
        assert_agree(results, list(map(load(), requests)), name)

    def timer_of(load: Callable[[], Encoder]) -> Timer:
        def one_pass() -> float:
            (function := load())(_feeds(*FIRST_SHAPE))
            time.sleep(PAUSE_SECONDS)
            return seconds_to(lambda: [function(feeds).shape for feeds in requests])

        return lambda count: sum(one_pass() for _ in range(count))

    work = f"MiniLM, {len(requests)} shapes that are each seen once"
    timers = {name: [timer_of(load)] for name, load in peers.items()}
    yield from compare(work, timer_of(_flowexec), timers, dict.fromkeys(peers, 1.1), rounds=5)


def new_process() -> Iterator[Row]:
    """Time a process from before it starts until its result arrives, with bytecode cached."""
    with tempfile.TemporaryDirectory() as bytecode, empty_cache():

        def start(program: str) -> tuple[float, np.ndarray, int]:
            settings = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
            command, began = [sys.executable, "-c", program, _path()], time.perf_counter()
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, env=os.environ | settings
            ) as run:
                line, seconds = run.stdout.readline(), time.perf_counter() - began
                peak = run.stdout.readline()
            if run.returncode:
                raise subprocess.CalledProcessError(run.returncode, command)
            return (
                seconds,
                np.frombuffer(bytes.fromhex(line.decode()), np.float32),
                int(peak) * 1024,
            )

        def timer(program: str, count: int) -> float:
            return sum(start(program)[0] for _ in range(count))

        def first_ever(count: int) -> float:
            seconds = 0.0
            for _ in range(count):
                with empty_cache():
                    seconds += timer(_OUR_PROGRAM, 1)
            return seconds

        _, expected, their_peak = start(_THEIR_PROGRAM)
        for cache in ", with an empty cache", "":
            _, result, peak = start(_OUR_PROGRAM)
            assert_agree(result, expected, ORT)
            yield Row(f"MiniLM, a process's peak memory{cache}", peak, ORT, their_peak, 0.8, "B")
        ours, theirs = (functools.partial(timer, x) for x in (_OUR_PROGRAM, _THEIR_PROGRAM))
        work = "MiniLM, a new process to its first result"
        yield from compare(work, ours, {ORT: [theirs]}, {ORT: 1 / 2})
        yield from compare(
            f"{work}, with an empty cache", first_ever, {ORT: [theirs]}, {}, rounds=5
        )
