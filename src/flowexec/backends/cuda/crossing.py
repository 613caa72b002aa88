"""Where values are as they enter and leave the subgraphs of an If or a While.

Any choice gives the right result, as copies are added on both sides to suit it. The aim is that a
loop copies nothing in each turn. The subgraphs of other ops take and give values on the host.
"""

from __future__ import annotations

from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.devices import CPU

_OPS = "If", "While"


def settle_holder(holder: Instruction) -> None:
    """For one whose inputs are settled, and whose subgraphs are not."""
    programs = list(holder.subprograms.values())
    if holder.node.op == "If":
        taken = [x.device for x in holder.inputs[1:]]
        _feed_on(programs, taken)
        ends = zip(*(program.fetches for program in programs), strict=True)
        given = [_any_gpu(list(map(_made_on, values))) for values in ends]
        holder.takes_on = [CPU, *taken]
        for program in programs:
            program.fetches_on = given
    elif holder.node.op == "While":
        body = holder.subprograms["body"]
        given = [_variable_device(holder, index) for index in range(len(holder.inputs))]
        _feed_on(programs, given)
        holder.takes_on = body.fetches_on = given
    else:
        return
    for value, device in zip(holder.outputs, given, strict=True):
        value.device = device


def _variable_device(loop: Instruction, index: int) -> str:
    body, first = loop.subprograms["body"], loop.inputs[index]
    if body.fetches[index] is not body.feeds[index]:
        return _made_on(body.fetches[index])
    if first.constant is not None:  # The body will see it as the constant that it is.
        return CPU
    readers = [_read_on(program, program.feeds[index]) for program in loop.subprograms.values()]
    return _any_gpu([first.device, *readers])


def _feed_on(programs: list[Program], devices: list[str]) -> None:
    for program in programs:
        for value, device in zip(program.feeds, devices, strict=True):
            value.device = device


def _made_on(value: Value) -> str:
    if (producer := value.producer) is None:
        return value.device
    if is_bookkeeping(value):
        return CPU
    if producer.node.op in _OPS:
        index = producer.outputs.index(value)
        programs = [x for attr, x in producer.subprograms.items() if attr != "cond"]
        return _any_gpu([_made_on(program.fetches[index]) for program in programs])
    return producer.output_devices()[producer.outputs.index(value)]


def _read_on(program: Program, value: Value) -> str:
    if is_bookkeeping(value):
        return CPU
    readers = [x for x in program.instructions if value in x.inputs and not x.reads_only_shapes()]
    return _any_gpu([_taken_on(x, x.inputs.index(value)) for x in readers])


def _taken_on(reader: Instruction, index: int) -> str:
    if reader.node.op not in _OPS:
        return reader.input_devices()[index]
    parameter = index - (reader.node.op == "If")  # Its condition comes first.
    programs = reader.subprograms.values() if parameter >= 0 else ()
    return _any_gpu([_read_on(program, program.feeds[parameter]) for program in programs])


def is_bookkeeping(value: Value) -> bool:
    """A counter or a flag."""
    return value.tensor.dtype.kind in "biu" and value.tensor.shape.rank == 0


def _any_gpu(devices: list[str]) -> str:
    return next((device for device in devices if device != CPU), CPU)
