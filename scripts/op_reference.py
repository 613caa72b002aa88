"""Write the reference of built-in ops, from the registry, to the file named. `make docs` runs it.

A family is a package in kernels/. The registry does not say which of them registered an op, so this
script watches flowexec being imported, and needs a process of its own.
"""

import inspect
import itertools
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

op_names: defaultdict[str, list[str]] = defaultdict(list)


def family_of(module: str) -> str:
    return ".".join(module.split(".")[:3])  # The modules of a package in kernels/ are one family.


def note_registration(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and frame.f_code.co_qualname == "Registry.add_op":
        op = frame.f_locals["op"]
        while frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if op.module is None:
            op_names[family_of(frame.f_globals["__name__"])].append(op.name)


sys.setprofile(note_registration)
try:
    import flowexec as fx
    from flowexec import kernels
    from flowexec.backends.support import LOOP_DTYPES
    from flowexec.core.ops.attrs import REQUIRED, AttrDef
    from flowexec.core.ops.kernel import KernelDef
    from flowexec.core.ops.op_def import OpDef
    from flowexec.core.ops.registry import REGISTRY
    from flowexec.core.ops.specs import ArgDef
    from flowexec.core.types import dtypes

    PUBLIC = {name: getattr(fx, name) for name in fx.__all__}
    kernels.load_all()
finally:
    sys.setprofile(None)

DTYPE_GROUPS = {
    "any": dtypes.ALL,
    "numbers": dtypes.NUMBERS,
    "reals": dtypes.REALS,
    "integers": dtypes.INTEGERS,
    "signed": dtypes.SIGNED,
    "floats": dtypes.FLOATS,
    "complex": dtypes.COMPLEX,
}

INTRODUCTION = """\
# Built-in ops

`make docs` generates this page from the registry: {builders} builders and {ops} ops.

A *builder* is a function of `flowexec` that adds nodes to a graph. Its `name=` is left out here,
and `help` has the rest of its text. `keepdims`, `seed` and `data_format` always go by keyword, and
so does an optional `dtype`, unless NumPy takes it by position. An *op* is shown in
[spec strings](writing-ops.md#spec-strings), and `g.create_node` adds one directly. An op
whose name starts with `fx.` leaves the rest of that name free for an op of your own.

- **Dtypes** are those that the op's kernel takes. `signed` is int8 to int64, and `integers` adds
  uint8 to uint64. `floats` is float16, bfloat16, float32 and float64. `reals` is integers and
  floats, `numbers` adds complex64 and complex128, and `any` adds bool and object.
- **Compiled** says whether the op, with its default attrs, can join a
  [compiled call](compiled-code.md). Those compute on
  {fusable},
  and move any dtype but complex128 and object.
"""


def page() -> str:
    builders = defaultdict(list)
    for name, value in PUBLIC.items():
        if inspect.isfunction(value) and is_family(family := family_of(value.__module__)):
            builders[family].append(builder_line(name, value))
    families = sorted({*builders, *op_names}, key=title)
    introduction = INTRODUCTION.format(
        builders=sum(map(len, builders.values())),
        ops=sum(map(len, op_names.values())),
        fusable=", ".join(sorted(LOOP_DTYPES)),
    )
    links = [f"[{name}](#{name.lower().replace(' ', '-')})" for name in map(title, families)]
    blocks = [introduction.strip(), textwrap.fill(", ".join(links), 100, break_on_hyphens=False)]
    for family in families:
        blocks += [f"## {title(family)}", "\n".join(builders[family]), op_table(op_names[family])]
    return "\n\n".join(filter(None, blocks)) + "\n"


def is_family(module: str) -> bool:
    return module in op_names or module.startswith(f"{kernels.__name__}.")


def title(module: str) -> str:
    family = module.rpartition(".")[2].replace("_", " ")
    return "Neural networks" if family == "nn" else family.capitalize()


def builder_line(name: str, builder: Callable[..., Any]) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(builder).parameters.values()
        if parameter.name != "name"
    ]
    return f"- `{name}{inspect.Signature(parameters)}`: {inspect.getdoc(builder).splitlines()[0]}"


def op_table(names: list[str]) -> str:
    header = ["Op", "Inputs", "Outputs", "Attrs", "Dtypes", "Compiled"]
    rows = [header, ["---"] * len(header), *(op_row(REGISTRY.op(name)) for name in sorted(names))]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if names else ""


def op_row(op: OpDef) -> list[str]:
    types = {name: dtypes_taken(op, name) for name in op.type_attrs}
    return [
        op.name,
        as_code(map(arg_spec, op.inputs)),
        as_code(map(arg_spec, op.outputs)),
        as_code(attr_spec(attr) for attr in op.attrs.values() if attr.name not in types),
        "; ".join(type_spec(op.attrs[name], taken) for name, taken in types.items()),
        fusion(op, types),
    ]


def as_code(specs: Iterable[str]) -> str:
    return ", ".join(f"`{spec}`" for spec in specs)


def arg_spec(arg: ArgDef) -> str:
    count = "" if arg.length_attr in (None, arg.type_attr) else f"{arg.length_attr} * "
    return f"{arg.name}: {count}{arg.type_attr or arg.dtype_name}"


def attr_spec(attr: AttrDef) -> str:
    kind = attr.kind if attr.allowed is None else dtypes.listing(frozenset(map(repr, attr.allowed)))
    spec = f"{attr.name}: list({kind})" if attr.is_list else f"{attr.name}: {kind}"
    return with_default(spec if attr.minimum is None else f"{spec} >= {attr.minimum}", attr)


def type_spec(attr: AttrDef, taken: frozenset[str]) -> str:
    return f"`{with_default(attr.name, attr)}`: {'a list of ' * attr.is_list}{in_groups(taken)}"


def with_default(spec: str, attr: AttrDef) -> str:
    if attr.default is REQUIRED:
        return spec
    return f"{spec} = {attr.default!r}" if attr.kind == "string" else f"{spec} = {attr.default}"


def kernels_of(op: OpDef) -> list[KernelDef]:
    kernels = [versions[-1][1] for versions in REGISTRY._kernels.get(op.name, {}).values()]
    return [kernel for kernel in kernels if kernel.module is None and kernel.device == "CPU"]


def dtypes_taken(op: OpDef, attr: str) -> frozenset[str]:
    served = [kernel.constraints.get(attr, dtypes.ALL) for kernel in kernels_of(op)]
    return (op.attrs[attr].allowed or dtypes.ALL) & frozenset().union(*served or [dtypes.ALL])


def in_groups(names: frozenset[str]) -> str:
    words = []
    for word, group in DTYPE_GROUPS.items():
        if group <= names:
            words.append(word)
            names -= group
    return ", ".join([*words, *sorted(names)])


def fusion(op: OpDef, types: dict[str, frozenset[str]]) -> str:
    """Yes, nothing, or the dtypes that fuse, where some that loops cover do not."""
    kernels = [kernel.implementation for kernel in kernels_of(op)]
    rules = [getattr(kernel, "fusion", None) for kernel in kernels]
    if not any(rules):
        return lowered(next(iter(kernels), None), types)
    defaults = {name: attr.default for name, attr in op.attrs.items()}
    covered = list(choices({name: taken & LOOP_DTYPES for name, taken in types.items()}))
    fused = [choice for choice in covered if any(rule(defaults | choice) for rule in rules)]
    if fused and fused == covered:
        return "yes"
    names = {str(dtype) for choice in fused for dtype in choice.values()}
    return "floats" if names == dtypes.FLOATS else ", ".join(sorted(names))


def lowered(kernel: object, types: dict[str, frozenset[str]]) -> str:
    """For an op that is not elementwise."""
    lowering = getattr(kernel, "lowering", None)
    if getattr(kernel, "row_fusion", None) or (lowering and lowering.kind == "sum"):
        return "floats" if any(taken & dtypes.FLOATS for taken in types.values()) else "yes"
    return "yes" if lowering else ""


def choices(types: dict[str, frozenset[str]]) -> Iterator[dict[str, dtypes.DType]]:
    for names in itertools.product(*types.values()):
        yield dict(zip(types, map(dtypes.as_dtype, names), strict=True))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8", newline="\n")
