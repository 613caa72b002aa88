"""Where values are as they enter and leave the subgraphs of a node.

Any choice gives the right result, as copies are added on both sides to suit it. The aim is that a
value on a GPU stays there, and that nothing is copied once for each turn, row or request.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.core.ops.policies import MOST_COMPARED_BYTES
from flowexec.devices import CPU

_GUARDS = "fx.Guarded", "Batched"


def settle_holder(holder: Instruction, program: Program, kept: Container[Value]) -> None:
    """For one whose inputs are settled, and whose subgraphs are not.

    `kept` holds the fetches of `program` that need not come to the host.
    """
    op, programs = holder.node.op, holder.subprograms
    if op == "If":
        taken = [x.device for x in holder.inputs[1:]]
    else:
        choose = {"While": _variable_device, "MapRows": _mapped_device}.get(op, _guarded_device)
        taken = [choose(holder, index) for index in range(len(holder.inputs))]
    holder.takes_on = [CPU, *taken] if op == "If" else taken
    for inner in programs.values():
        for value, device in zip(inner.feeds, taken, strict=True):
            value.device = device
    given = taken if op == "While" else _given_on(holder)
    if op in _GUARDS:
        programs["body"].is_timed = True
        # If they are for the host, one copy of a whole batch is quicker than one for each request.
        wanted = [x in kept or _read_on(program, x) != CPU for x in holder.outputs]
        given = [device if stays else CPU for device, stays in zip(given, wanted, strict=True)]
    for attr, inner in programs.items():
        inner.fetches_on = () if attr == "cond" else given
    for value, device in zip(holder.outputs, given, strict=True):
        value.device = device


def _variable_device(loop: Instruction, index: int) -> str:
    body, first = loop.subprograms["body"], loop.inputs[index]
    if (last := body.fetches[index]) is not body.feeds[index]:
        return CPU if is_bookkeeping(last) and last.producer else _made_on(last)
    if first.constant is not None:  # The body will see it as the constant that it is.
        return CPU
    readers = [_read_on(program, program.feeds[index]) for program in loop.subprograms.values()]
    return _any_gpu([first.device, *readers])


def _mapped_device(holder: Instruction, index: int) -> str:
    body, x = holder.subprograms["body"], holder.inputs[index]
    if x.constant is not None and index >= len(holder.attrs["Trows"]):
        return CPU
    return _read_on(body, body.feeds[index]) if _readers(body, body.feeds[index]) else x.device


def _guarded_device(holder: Instruction, index: int) -> str:
    x, is_batched = holder.inputs[index], holder.node.op == "Batched"
    is_own = index < len(holder.attrs["Trows" if is_batched else "Tin"])
    if _has_policy(holder, "cache") or (is_own and _has_policy(holder, "fallback")):
        return CPU
    if not is_batched or (is_own and x.shape.rank):
        return x.device
    # Calls are joined only if they agree in the other inputs. On a GPU, that goes by address.
    size = x.shape.size
    is_large = isinstance(size, int) and size * x.dtype.itemsize > MOST_COMPARED_BYTES
    return x.device if is_large or x.tensor.node.op == "VariableRead" else CPU


def _has_policy(holder: Instruction, name: str) -> bool:
    """A cache's keys are made of the host's arrays, and a fallback takes and gives those."""
    return (holder.attrs["policies"] or {}).get(name) is not None


def _given_on(holder: Instruction) -> list[str]:
    """Return where its subgraphs make each result, if the node can pass it on from there."""
    op = holder.node.op
    if op in _GUARDS and (_has_policy(holder, "cache") or _has_policy(holder, "fallback")):
        return [CPU] * len(holder.outputs)
    programs = [x for attr, x in holder.subprograms.items() if attr != "cond"]
    devices = []
    for index, output in enumerate(holder.outputs):
        made = [_made_on(_source(holder, program, program.fetches[index])) for program in programs]
        steers = op in ("If", "While") and is_bookkeeping(output)
        devices.append(CPU if steers else _any_gpu(made))
    return devices


def _source(holder: Instruction, program: Program, result: Value) -> Value:
    """Return the holder's input if a subgraph that may be unsettled only passes that on."""
    if result.device != CPU or result not in program.feeds:
        return result
    x = holder.inputs[program.feeds.index(result) + (holder.node.op == "If")]
    # To follow a long chain of such nodes through all their branches would take too long.
    return result if x.producer and x.producer.subprograms and x.device == CPU else x


def _made_on(value: Value) -> str:
    if (producer := value.producer) is None or value.device != CPU:
        return value.device
    devices = _given_on(producer) if producer.subprograms else producer.output_devices()
    return devices[producer.outputs.index(value)]


def _readers(program: Program, value: Value) -> list[Instruction]:
    return [x for x in program.instructions if value in x.inputs and not x.reads_only_shapes()]


def _read_on(program: Program, value: Value) -> str:
    if is_bookkeeping(value):
        return CPU
    return _any_gpu([_taken_on(x, x.inputs.index(value)) for x in _readers(program, value)])


def _taken_on(reader: Instruction, index: int) -> str:
    if not reader.subprograms:
        return reader.input_devices()[index]
    parameter = index - (reader.node.op == "If")  # Its condition comes first.
    programs = reader.subprograms.values() if parameter >= 0 else ()
    return _any_gpu([_read_on(program, program.feeds[parameter]) for program in programs])


def is_bookkeeping(value: Value) -> bool:
    """A counter or a flag."""
    return value.tensor.dtype.kind in "biu" and value.tensor.shape.rank == 0


def _any_gpu(devices: Sequence[str]) -> str:
    return next((device for device in devices if device != CPU), CPU)
