"""Define the records that a trace is made of."""

from __future__ import annotations

from dataclasses import dataclass, field

# Without this cap, a loop could fill the memory. A span takes about half a kilobyte.
MAX_SPANS = 200_000

# This is the `error` of a span that was cut short through no fault of its own.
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
    # This is the index in `nodes` of a fused piece's main node, such as its convolution.
    _main: int | None = field(default=None, repr=False)
    # For a span that may wait, these are the stretches in which it ran. Its subgraphs' work is not
    # among them.
    _slices: list[tuple[float, float]] | None = field(default=None, repr=False)
    # This is the length in seconds of the longest chain of dependencies before the span.
    _lead: float = field(default=0.0, repr=False)
    # These are the last span of that chain, and the last span to end in this one's subgraphs.
    _cause: Span | None = field(default=None, repr=False)
    _last_inside: Span | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """The node's name, or for a fused piece, that of its main node or else its last."""
        return self.nodes[-1 if self._main is None else self._main]

    @property
    def op(self) -> str:
        """The node's op, or for a fused loop, the ops of all its nodes."""
        return " ".join(self.ops)

    @property
    def waiting(self) -> float:
        """The seconds from `start` to `end` that were not spent running."""
        return max(self.end - self.start - self.running, 0.0)


@dataclass(eq=False)
class TracedStep:
    """One step of a trace. `error` is the text of its error, or None if it succeeded."""

    step_id: int
    start: float
    end: float
    spans: list[Span]  # They are sorted by their start.
    error: str | None
    dropped: int  # The trace had no room for this many more.
    # This is the `id` of the graph, which a trace must not keep alive. A cluster's step has none.
    _graph_id: int | None = field(default=None, repr=False)


class Recorder:
    """The scheduler's side of `fx.Trace`. A step is appended to `steps` when it has ended."""

    def __init__(self) -> None:
        self.steps: list[TracedStep] = []
        # This counts the spans that may still be kept. Any thread that records a span lowers it.
        self._room = MAX_SPANS
