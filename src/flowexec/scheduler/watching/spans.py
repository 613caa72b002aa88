"""What a trace records."""

from __future__ import annotations

from dataclasses import dataclass, field

# A loop could otherwise fill the memory. A span takes about half a kilobyte.
MAX_SPANS = 200_000

# The `error` of a span that was cut short through no fault of its own.
STOPPED = "stopped with its step"

RealShape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Span:
    """One run of a node or a fused loop. Times are seconds, on `time.perf_counter`'s clock.

    It was `queued` from when its inputs existed until `start`. From then until `end` it was either
    `running`, or `waiting` for an await, a `done` or its subgraphs.
    """

    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    step_id: int
    thread: str
    start: float
    queued: float
    input_shapes: list[RealShape]
    end: float = 0.0
    running: float = 0.0
    output_shapes: list[RealShape] = field(default_factory=list)
    error: str | None = None  # An exception would keep its frames, and their arrays, alive.
    is_critical: bool = False
    # The place in `nodes` of the one that does a fused piece's work, such as its convolution.
    _main: int | None = field(default=None, repr=False)
    # Of a span that may wait: when it ran. Its subgraphs' work is not its own.
    _slices: list[tuple[float, float]] | None = field(default=None, repr=False)
    _lead: float = field(default=0.0, repr=False)  # the seconds of the longest chain before it
    # The end of that chain; and of its subgraphs' spans, the last to end.
    _cause: Span | None = field(default=None, repr=False)
    _last_inside: Span | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """Its node's name. A fused piece has that of its main node, or else of its last."""
        return self.nodes[-1 if self._main is None else self._main]

    @property
    def op(self) -> str:
        """Its node's; for a fused loop, all their ops."""
        return " ".join(self.ops)

    @property
    def waiting(self) -> float:
        """The seconds from `start` to `end` that were not spent running."""
        return max(self.end - self.start - self.running, 0.0)


@dataclass(eq=False)
class TracedStep:
    """One step of a trace. `error` is text, or None."""

    step_id: int
    start: float
    end: float
    spans: list[Span]  # by their start
    error: str | None
    dropped: int  # how many spans there was no room for
    # The `id` of its graph, which it must not keep alive. A cluster's step has none.
    _graph_id: int | None = field(default=None, repr=False)


class Recorder:
    """The scheduler's side of `fx.Trace`. A step joins `steps` when it has ended."""

    def __init__(self) -> None:
        self.steps: list[TracedStep] = []
        self._room = MAX_SPANS
