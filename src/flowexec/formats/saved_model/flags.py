"""Resolve the branches whose conditions are constant, such as whether the model is training."""

from __future__ import annotations

from flowexec.formats.importing.outline import ALIAS, Entry, Ref

_COPIES = "Identity", "PlaceholderWithDefault", "Squeeze", ALIAS


class Flags:
    """The constant bools of one function. Call `follow` on its entries in topological order."""

    def __init__(self) -> None:
        self._values: dict[Ref, bool] = {}
        # Keras writes `training and x` as the `All` of such a vector.
        self._vectors_with_false: set[Ref] = set()

    def follow(self, entry: Entry) -> None:
        """Record an entry's value if it is a constant bool, or turn an If on one into a call."""
        given = [self._values.get(ref) for ref in entry.inputs]
        if entry.op == "If" and given and given[0] is not None:
            _take(entry, "then_branch" if given[0] else "else_branch")
        elif entry.op == "Pack" and False in given:
            self._vectors_with_false.add(Ref(entry.name))
        elif (value := self._value(entry, given)) is not None:
            self._values.update({Ref(entry.name, slot): value for slot in range(2)})

    def _value(self, entry: Entry, given: list[bool | None]) -> bool | None:
        if entry.op == "Const" and "value" in entry.attrs:
            value = entry.attrs["value"].tensor
            is_scalar = not (value.tensor_shape.dim or value.tensor_content)
            return bool(value.bool_val[0]) if is_scalar and len(value.bool_val) == 1 else None
        if not given:
            return None
        if entry.op == "All" and entry.inputs[0] in self._vectors_with_false:
            return False
        if entry.op == "LogicalAnd" and False in given:
            return False
        if entry.op == "LogicalNot" and given[0] is not None:
            return not given[0]
        return given[0] if entry.op in _COPIES else None


def _take(entry: Entry, branch: str) -> None:
    """Rewrite an If entry in place as a call of one of its branches."""
    if branch in entry.blocks or branch in entry.attrs:
        entry.op = "PartitionedCall"
        entry.after.append(entry.inputs.pop(0).node)
        if entry.blocks:
            entry.blocks = {"f": entry.blocks[branch]}
        else:
            entry.attrs = {"f": entry.attrs[branch]}
