"""Random graphs of every kind of node, finished in random order, against a plain evaluation."""

import asyncio
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowexec as fx
from support.gates import STYLES, Gate, start_step


@dataclass
class Spec:
    """A node that gives one more than the sum of `inputs`; index 0 is the feed."""

    kind: str
    inputs: list[int]
    after: list[int]
    fails: bool


@st.composite
def graphs(draw):
    specs = [None]
    for index in range(1, draw(st.integers(2, 14))):
        earlier = st.integers(0, index - 1)
        kind = draw(st.sampled_from(["built-in", "inline", *STYLES]))
        fails = kind in STYLES and draw(st.integers(0, 9)) == 9
        inputs, after = (
            draw(st.lists(earlier, min_size=1, max_size=3)),
            draw(st.lists(earlier, max_size=1)),
        )
        specs.append(Spec(kind, inputs, after, fails))
    return specs, draw(st.lists(st.integers(1, len(specs) - 1), min_size=1, max_size=4))


class Scenario:
    def __init__(self, specs, fetches):
        self.specs, self.inline_calls, self.gates = specs, [], {}
        self.values, self.ancestors = [3], [set()]
        with fx.Graph() as self.graph:
            self.tensors = [fx.placeholder("int64", [])]
            for index, spec in enumerate(specs[1:], 1):
                with self.graph.control_dependencies([self.tensors[i] for i in spec.after]):
                    self.tensors.append(self._node(index, spec))
                self.values.append(sum(self.values[i] for i in spec.inputs) + 1)
                direct = set(spec.inputs + spec.after) - {0}
                self.ancestors.append(direct.union(*(self.ancestors[i] for i in direct)))
        self.needed = set(fetches).union(*(self.ancestors[i] for i in fetches))

    def _node(self, index, spec):
        first, *rest = (self.tensors[i] for i in spec.inputs)
        total = sum(rest, first)
        if spec.kind == "built-in":
            return total + 1
        if spec.kind == "inline":
            return fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"])(
                lambda x: self.inline_calls.append(index) or x + 1
            )(total)
        self.gates[index] = Gate(spec.kind)
        return self.gates[index](total, name=f"n{index}")

    def unblocked(self, finished):
        """The needed nodes that depend on no gate but those in `finished`."""
        return {i for i in self.needed if self.ancestors[i] & self.gates.keys() <= finished}


async def play(scenario, fetches, mode, optimize, random):
    gates, finished, stopped_by = scenario.gates, set(), None
    session = fx.Session(scenario.graph, optimize=optimize)
    try:
        tensors = scenario.tensors
        step = start_step(mode, session, [tensors[i] for i in fetches], {tensors[0]: 3})
        while not stopped_by and (
            due := sorted(scenario.unblocked(finished) & gates.keys() - finished)
        ):
            # Every gate that could have started does, however many others are still waiting.
            assert len(set(await asyncio.gather(*(gates[i].started for i in due)))) == 1
            if mode == "awaited" and random.random() < 0.08:
                stopped_by = "cancel"
                step.cancel()
            elif scenario.specs[index := random.choice(due)].fails:
                stopped_by = f"n{index}"
                gates[index].fail(OSError())
            else:
                finished.add(index)
                gates[index].finish()

        if stopped_by is None:
            assert await step == [scenario.values[i] for i in fetches]
            assert set(scenario.inline_calls) | finished == {
                i for i in scenario.needed if scenario.specs[i].kind != "built-in"
            }
        else:
            with pytest.raises(
                asyncio.CancelledError if stopped_by == "cancel" else fx.OpError
            ) as caught:
                await step
            assert getattr(caught.value, "node_name", "cancel") == stopped_by
            for gate in (gates[i] for i in due if f"n{i}" != stopped_by):
                assert gate.told.done()
                assert gate.ended.done() == (gate.style == "coroutine")
        for gate in gates.values():
            gate.finish()
    finally:
        await session.aclose(drain=0)  # Hypothesis may give up on an example in mid-step.

    await asyncio.gather(*(gates[i].closed for i in scenario.needed & gates.keys()))
    ran = scenario.inline_calls + [i for i, gate in gates.items() for _ in range(gate.calls)]
    assert len(ran) == len(set(ran))
    assert set(ran) <= scenario.unblocked(finished)
    assert all(gate.closes == (i in scenario.needed) for i, gate in gates.items())


@pytest.mark.parametrize("mode", ["blocking", "awaited"])
@settings(max_examples=400)
@given(graphs(), st.booleans(), st.randoms(use_true_random=False))
def test_any_order_of_events_matches_a_sequential_evaluation(mode, drawn, optimize, random):
    specs, fetches = drawn
    asyncio.run(
        asyncio.wait_for(play(Scenario(specs, fetches), fetches, mode, optimize, random), 30)
    )
