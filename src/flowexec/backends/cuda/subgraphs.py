"""Choose the devices of the values that enter and leave the subgraphs of a node.

Any choice gives the right result, since copies are added on both sides to suit it. The aim is that
a value on a GPU stays there, and that nothing is copied once for each iteration, row or request.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.core.ops.policies import MOST_COMPARED_BYTES
from flowexec.devices import CPU

_GUARDS = "fx.Guarded", "Batched"


def assign_boundary_devices(parent: Instruction, program: Program, kept: Container[Value]) -> None:
    """Assign devices to the inputs and the outputs of `parent` and of its subgraphs.

    The values that `parent` reads must have their devices already, and its subgraphs must not.
    `kept` holds the fetches of `program` that need not come to the host.
    """
    op, programs = parent.node.op, parent.subprograms
    if op == "If":
        taken = [x.device for x in parent.inputs[1:]]
    else:
        choose = {"While": _variable_device, "MapRows": _mapped_device}.get(op, _guarded_device)
        taken = [choose(parent, index) for index in range(len(parent.inputs))]
    parent.assigned_input_devices = [CPU, *taken] if op == "If" else taken
    for inner in programs.values():
        for value, device in zip(inner.feeds, taken, strict=True):
            value.device = device
    given = taken if op == "While" else _output_devices(parent)
    if op in _GUARDS:
        programs["body"].is_timed = True
        # For results that go to the host, one copy of a batch is quicker than one for each request.
        wanted = [x in kept or _reading_device(program, x) != CPU for x in parent.outputs]
        given = [device if stays else CPU for device, stays in zip(given, wanted, strict=True)]
    for attr, inner in programs.items():
        inner.fetches_on = () if attr == "cond" else given
    for value, device in zip(parent.outputs, given, strict=True):
        value.device = device


def _variable_device(loop: Instruction, index: int) -> str:
    """Return the device for a variable of a While."""
    body, first = loop.subprograms["body"], loop.inputs[index]
    if (last := body.fetches[index]) is not body.feeds[index]:
        return CPU if is_counter_or_flag(last) and last.producer else _producing_device(last)
    if first.constant is not None:  # The body will see it as the constant that it is.
        return CPU
    readers = [
        _reading_device(program, program.feeds[index]) for program in loop.subprograms.values()
    ]
    return _any_gpu([first.device, *readers])


def _mapped_device(parent: Instruction, index: int) -> str:
    """Return the device for an input of a `MapRows`."""
    body, x = parent.subprograms["body"], parent.inputs[index]
    if x.constant is not None and index >= len(parent.attrs["Trows"]):
        return CPU
    return (
        _reading_device(body, body.feeds[index]) if _readers(body, body.feeds[index]) else x.device
    )


def _guarded_device(parent: Instruction, index: int) -> str:
    """Return the device for an input of a guarded or batched node."""
    x, is_batched = parent.inputs[index], parent.node.op == "Batched"
    is_own = index < len(parent.attrs["Trows" if is_batched else "Tin"])
    if _has_policy(parent, "cache") or (is_own and _has_policy(parent, "fallback")):
        return CPU
    if not is_batched or (is_own and x.shape.rank):
        return x.device
    # Calls share a batch only if their other inputs are equal, which on a GPU is judged by address.
    size = x.shape.size
    is_large = isinstance(size, int) and size * x.dtype.itemsize > MOST_COMPARED_BYTES
    return x.device if is_large or x.tensor.node.op == "VariableRead" else CPU


def _has_policy(parent: Instruction, name: str) -> bool:
    """Return whether the node has a policy. A cache and a fallback work only on host arrays."""
    return (parent.attrs["policies"] or {}).get(name) is not None


def _output_devices(parent: Instruction) -> list[str]:
    """Return the device of each output: where a subgraph makes it, if it can stay there."""
    op = parent.node.op
    if op in _GUARDS and (_has_policy(parent, "cache") or _has_policy(parent, "fallback")):
        return [CPU] * len(parent.outputs)
    programs = [x for attr, x in parent.subprograms.items() if attr != "cond"]
    devices = []
    for index, output in enumerate(parent.outputs):
        made = [
            _producing_device(_source(parent, program, program.fetches[index]))
            for program in programs
        ]
        stays_on_host = op in ("If", "While") and is_counter_or_flag(output)
        devices.append(CPU if stays_on_host else _any_gpu(made))
    return devices


def _source(parent: Instruction, program: Program, result: Value) -> Value:
    """Return the input of `parent` that a subgraph merely returns as `result`, or else `result`.

    The subgraph's own values may have no devices yet.
    """
    if result.device != CPU or result not in program.feeds:
        return result
    x = parent.inputs[program.feeds.index(result) + (parent.node.op == "If")]
    # To follow a long chain of such nodes through all their branches would take too long.
    return result if x.producer and x.producer.subprograms and x.device == CPU else x


def _producing_device(value: Value) -> str:
    """Return the device that a value is made on, even if it has not been assigned yet."""
    if (producer := value.producer) is None or value.device != CPU:
        return value.device
    devices = _output_devices(producer) if producer.subprograms else producer.output_devices()
    return devices[producer.outputs.index(value)]


def _readers(program: Program, value: Value) -> list[Instruction]:
    return [x for x in program.instructions if value in x.inputs and not x.reads_only_shapes()]


def _reading_device(program: Program, value: Value) -> str:
    """Return a GPU on which the program reads the value, or the CPU if there is none."""
    if is_counter_or_flag(value):
        return CPU
    return _any_gpu([_input_device(x, x.inputs.index(value)) for x in _readers(program, value)])


def _input_device(reader: Instruction, index: int) -> str:
    """Return the device on which `reader`, or one of its subgraphs, wants an input."""
    if not reader.subprograms:
        return reader.input_devices()[index]
    parameter = index - (reader.node.op == "If")  # Its condition comes first.
    programs = reader.subprograms.values() if parameter >= 0 else ()
    return _any_gpu([_reading_device(program, program.feeds[parameter]) for program in programs])


def is_counter_or_flag(value: Value) -> bool:
    """Return whether the value is a scalar integer or bool."""
    return value.tensor.dtype.kind in "biu" and value.tensor.shape.rank == 0


def _any_gpu(devices: Sequence[str]) -> str:
    return next((device for device in devices if device != CPU), CPU)
