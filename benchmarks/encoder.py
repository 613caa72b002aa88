"""MiniLM's published ONNX file: on one shape, on ever new shapes, and in a new process."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from peers import OPENVINO, ORT
from rows import Row, assert_agree, compare, race
from timing import PAUSE_SECONDS, Timer, empty_cache, seconds_to

import flowexec as fx
from sentence_model import DEFAULT_MODEL, ENCODER

Feeds = dict[str, np.ndarray]
Encoder = Callable[[Feeds], np.ndarray]

OUTPUT = "last_hidden_state"
NEW_SHAPES = list(itertools.product(range(1, 4), range(4, 44)))
# A session's first call has costs of its own, so it gets a shape that is not among those.
FIRST_SHAPE = 2, 3

# Each program is given the model's path, and writes its first result.
_PROGRAM = """
import sys
import numpy as np
ids = np.arange(1000, 1016)[None]
feeds = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
{}
print(result.tobytes().hex(), flush=True)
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


def _onnx_runtime() -> Encoder:
    import onnxruntime

    session = onnxruntime.InferenceSession(_path())
    return lambda feeds: session.run([OUTPUT], feeds)[0]


def _openvino() -> Encoder:
    import openvino

    # Left to itself, it computes in 16 bits on a CPU that has them.
    model = openvino.Core().compile_model(_path(), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()
    return lambda feeds: request.infer(feeds)[OUTPUT]


def encoder() -> Iterator[Row]:
    functions = _flowexec(), _onnx_runtime()
    for batch, length in [(1, 16), (8, 128)]:
        ours, theirs = (functools.partial(x, _feeds(batch, length)) for x in functions)
        yield from race(f"MiniLM, {batch}×{length} tokens", ours, {ORT: theirs}, {ORT: 1 / 1.15})


def new_shapes() -> Iterator[Row]:
    """Each pass over the shapes has a new session, which has seen none of them."""
    requests = [_feeds(*x) for x in np.random.default_rng(0).permutation(NEW_SHAPES)]
    peers = {ORT: _onnx_runtime, OPENVINO: _openvino}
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

        def start(program: str) -> tuple[float, np.ndarray]:
            settings = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
            command, began = [sys.executable, "-c", program, _path()], time.perf_counter()
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, env=os.environ | settings
            ) as run:
                line, seconds = run.stdout.readline(), time.perf_counter() - began
            if run.returncode:
                raise subprocess.CalledProcessError(run.returncode, command)
            return seconds, np.frombuffer(bytes.fromhex(line.decode()), np.float32)

        def timer(program: str, count: int) -> float:
            return sum(start(program)[0] for _ in range(count))

        def first_ever(count: int) -> float:
            seconds = 0.0
            for _ in range(count):
                with empty_cache():
                    seconds += timer(_OUR_PROGRAM, 1)
            return seconds

        _, expected = start(_THEIR_PROGRAM)
        for _ in range(2):  # The first finds the cache empty, and the second finds it filled.
            assert_agree(start(_OUR_PROGRAM)[1], expected, ORT)
        ours, theirs = (functools.partial(timer, x) for x in (_OUR_PROGRAM, _THEIR_PROGRAM))
        work = "MiniLM, a new process to its first result"
        yield from compare(work, ours, {ORT: [theirs]}, {ORT: 1 / 2})
        yield from compare(
            f"{work}, with an empty cache", first_ever, {ORT: [theirs]}, {}, rounds=5
        )
