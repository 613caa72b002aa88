"""Write every public name with its parameters, to the file named. `make docs` runs it."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import flowexec as fx
from flowexec import testing

# Users make these themselves. The constructors of the other classes are internal.
_CONSTRUCTED = {"Batch", "Cache", "Graph", "Limit", "Session", "Shape", "Trace", "Variable"}
_CONSTRUCTED |= {"AsyncOpKernel", "OpKernel", "testing.ManualKernel"}
_PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__getitem__"}


def samples() -> dict[str, object]:
    """An instance of each class that has attributes of its own, or no public name."""
    function = fx.op(inputs=["x: T"], outputs=["y: T"])(manual := testing.ManualKernel())
    with fx.Graph() as graph:
        x, variable = fx.placeholder("float32", ["n"]), fx.Variable(0)
        y = function(x)
    trace = fx.Trace()
    with fx.Session(graph) as session:
        session.run(-x, {x: [1]}, trace=trace)
        compiled = session.compile(y, [x], timeout=0.05)
        with compiled.map([[1]], return_exceptions=True) as stream:
            (error,) = stream
    return {
        "CompiledFunction": compiled,
        "Graph": graph,
        "Node": x.node,
        "OpError": error,
        "Session": session,
        "Stream": stream,
        "Trace": trace,
        "Variable": variable,
        "testing.ManualCall": manual.next_call(),
        "testing.ManualKernel": manual,
        "<a named size>": x.shape[0],
        "<from Graph.show>": graph.show(),
        "<from Graph.show, then explore>": graph.show().explore(),
        "<from Graph.summary>": graph.summary(),
        "<from explain_shape>": fx.explain_shape(x),
        "<from op>": function,
        "<in Node.source>": x.node.source,
        "<in Trace.spans>": trace.spans[0],
        "<in Trace.steps>": trace.steps[0],
    }


def parameters(fn: object) -> str:
    given = inspect.signature(fn).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in given if x.name != "self"]
    return str(inspect.Signature(plain))


def members(label: str, subject: object) -> Iterator[str]:
    kind = subject if isinstance(subject, type) else type(subject)
    ours = [cls for cls in kind.__mro__ if cls.__module__.startswith("flowexec")]
    names = {name for cls in ours for name in vars(cls)}
    if subject is not kind:
        names.update(getattr(subject, "__dict__", ()))
    if dataclasses.is_dataclass(kind):
        names.update(field.name for field in dataclasses.fields(kind))
    for name in sorted(names):
        if name in _PROTOCOLS or not name.startswith("_"):
            member = inspect.getattr_static(kind, name, None)
            if inspect.isfunction(member):
                wait = "await " * inspect.iscoroutinefunction(member)
                yield f"{wait}{label}.{name}{parameters(member)}"
            else:
                yield f"{label}.{name}"


def lines() -> Iterator[str]:
    instances = samples()
    exported = {name: getattr(fx, name) for name in fx.__all__}
    exported |= {f"testing.{name}": getattr(testing, name) for name in testing.__all__}
    for name, value in exported.items():
        if inspect.isfunction(value) or name in _CONSTRUCTED:
            yield name + parameters(value)
        elif isinstance(value, type) and issubclass(value, fx.OpError) and value is not fx.OpError:
            yield f"{name}: {value.code.name}"
            continue
        else:
            yield name
        if value is fx.Code:
            yield from (f"Code.{code.name} = {code.value}" for code in fx.Code)
        elif value is fx.Stats:
            yield from (f"Stats[{key!r}]" for key in fx.Stats.__annotations__)
        elif isinstance(value, type):
            yield from members(name, instances.pop(name, value))
    for label, instance in instances.items():
        yield from members(label, instance)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(f"{line}\n" for line in lines()), "utf-8")
