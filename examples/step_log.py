"""A done-callback kernel: it logs each step to a file, from a thread of its own."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flowexec as fx

log_step = fx.register_op(
    "LogStep",
    inputs=["ids: int64[n]"],
    outputs=["logged_ids: int64[n]"],
    attrs=["path: string"],
    doc="Append the step's id and `ids` to the file at `path`, then pass `ids` on.",
)


@fx.register_kernel("LogStep")
class LogStep(fx.AsyncOpKernel):
    """Writing can block, so a step hands its line to the writer thread and is called back."""

    def __init__(self, ctx: fx.ConstructionContext) -> None:
        self._file = Path(ctx.get_attr("path")).open("a", encoding="utf-8")  # noqa: SIM115
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="step-log")

    def compute_async(self, ctx: fx.ComputeContext, done: Callable[[], None]) -> None:
        self._writer.submit(self._write, ctx, done)

    def _write(self, ctx: fx.ComputeContext, done: Callable[[], None]) -> None:
        try:
            ids = ctx.input(0)
            entry = {"step": ctx.step_id, "ids": ids.tolist()}
            print(json.dumps(entry), file=self._file, flush=True)
            ctx.set_output(0, ids)
        except Exception as error:
            ctx.fail(error)  # Raising would not reach the step from this thread.
        finally:
            done()

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()


def read_log(path: Path) -> list[tuple[int, list[int]]]:
    """Each line of a log, as a step's id and the ids that it was given."""
    entries = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [(entry["step"], entry["ids"]) for entry in entries]
