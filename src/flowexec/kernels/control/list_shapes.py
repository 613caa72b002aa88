"""Infer the shapes of the TensorList ops, by following a list's length and the shape of its items.

An item that was never set reads as zeros, and a list with no items can still be stacked. Both take
the declared element shape, if that has no open axis. Otherwise they take the shape of another item,
or the run fails. So an item that is read has the shape of those that were written, unless the
declared shape differs.
"""

from __future__ import annotations

from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.facts import ListFacts
from flowexec.core.types.shapes import SCALAR, UNKNOWN, Shape, common_shape

_OPEN = -1
_Declared = tuple[Dim, ...] | int | None


def _declared(c: InferenceContext, index: int) -> _Declared:
    """Return the element shape that an input holds, in the form of `ListFacts.declared`."""
    if c.input(index).rank == 0:
        return _OPEN
    sizes = c.input_dims(index) if c.input(index).rank == 1 else None
    return None if sizes is None else tuple(map(_declared_size, sizes))


def _declared_size(size: Dim) -> Dim:
    if isinstance(size, int):
        return max(size, _OPEN)
    return size if d.never_negative(size) else None


def _as_shape(declared: _Declared) -> Shape:
    if not isinstance(declared, tuple):
        return UNKNOWN
    return Shape([None if size == _OPEN else size for size in declared])


def _leaves_open(a: _Declared, b: _Declared) -> bool:
    """Return whether the rank or some axis is sure to be open in both."""
    if a is None or b is None:
        return False
    lists = [x for x in (a, b) if isinstance(x, tuple)]
    return not lists or any(set(sizes) == {_OPEN} for sizes in zip(*lists, strict=False))


def _list(c: InferenceContext) -> ListFacts:
    """Return what is known of the list that is the node's first input."""
    return c._inputs[0].items or ListFacts()


def _item(c: InferenceContext, shape_input: int) -> Shape:
    """Return the shape of an item that the node reads.

    The kernel checks the item against the shape in `shape_input`, so that shape can be trusted.
    """
    items, given = _list(c), _declared(c, shape_input)
    shape = _as_shape(items.declared)
    if items.held is not None:
        is_open = _leaves_open(items.declared, given)
        shape = items.held if is_open else common_shape(items.held, shape)
    return _more_precise(_as_shape(given), shape)


def _more_precise(a: Shape, b: Shape) -> Shape:
    """Merge two shapes of an item. A clash is left to the run, which may never read it."""
    if not a or not b or a.rank != b.rank:
        return a or b
    return Shape(map(d.most_precise, a, b))


def _with_leading(count: Dim, item: Shape) -> Shape:
    return item if item.dims is None else Shape([count, *item.dims])


def _set_list_output(c: InferenceContext, items: ListFacts) -> None:
    """State that the node's first output is a list with the facts `items`."""
    c.set_output(0, SCALAR)
    c._lists[0] = items


def _count(c: InferenceContext, index: int) -> Dim:
    """Return the count or index that an input holds, which the kernel refuses if it is negative."""
    (count,) = (c.input(index).size == 1 and c.input_dims(index)) or [None]
    return None if isinstance(count, int) and count < 0 else d.as_size(count)


def _with_item(items: ListFacts, item: Shape, length: Dim) -> ListFacts:
    """Return the facts of a list of `length` once an item of shape `item` is written to it."""
    held = item if items.held is None else common_shape(items.held, item)
    return ListFacts(length, held, items.declared)


def reserve(c: InferenceContext) -> None:
    _set_list_output(c, ListFacts(_count(c, 1), None, _declared(c, 0)))


def empty(c: InferenceContext) -> None:
    _set_list_output(c, ListFacts(0, None, _declared(c, 0)))


def from_tensor(c: InferenceContext) -> None:
    x = c.input(0)
    _set_list_output(c, ListFacts(x[0] if x.rank else None, x[1:], x[1:].dims))


def set_item(c: InferenceContext) -> None:
    items = _list(c)
    length = items.length
    if c.get_attr("resize_if_index_out_of_bounds"):
        length = d.maximum(length, d.add(_count(c, 1), 1))
    _set_list_output(c, _with_item(items, c.input(2), length))


def push_back(c: InferenceContext) -> None:
    _set_list_output(c, _with_item(_list(c), c.input(1), d.add(_list(c).length, 1)))


def resize(c: InferenceContext) -> None:
    _set_list_output(c, _list(c)._replace(length=_count(c, 1)))


def strict(c: InferenceContext) -> None:
    _set_list_output(c, _list(c))


def _scattered(items: ListFacts, tensor: Shape) -> ListFacts:
    declared = tensor[1:].dims if items.declared == _OPEN else items.declared
    return _with_item(items._replace(declared=declared), tensor[1:], None)


def scatter(c: InferenceContext) -> None:
    _set_list_output(c, _scattered(_list(c), c.input(1)))


def scatter_anew(c: InferenceContext) -> None:
    _set_list_output(c, _scattered(ListFacts(None, None, _declared(c, 2)), c.input(0)))


def split(c: InferenceContext) -> None:
    rest = c.input(0)[1:]
    declared = None if rest.dims is None else (_OPEN, *rest.dims)
    _set_list_output(c, ListFacts(c.input(2).size, _with_leading(None, rest), declared))


def length(c: InferenceContext) -> Dim:
    return _list(c).length


def get_item(c: InferenceContext) -> None:
    c.set_output(0, _item(c, 2))


def pop_back(c: InferenceContext) -> None:
    _set_list_output(c, _list(c)._replace(length=d.maximum(d.subtract(_list(c).length, 1), 0)))
    c.set_output(1, _item(c, 1))


def stack(c: InferenceContext) -> None:
    count = c.get_attr("num_elements")
    c.set_output(0, _with_leading(_list(c).length if count < 0 else count, _item(c, 1)))


def gather(c: InferenceContext) -> None:
    c.set_output(0, _with_leading(c.input(1).with_rank(1)[0], _item(c, 2)))


def concat(c: InferenceContext) -> None:
    items, given = _list(c), _declared(c, 1)
    item = _item(c, 1)
    # The kernel checks the items against `given` on all but their first axis.
    rows = None
    if items.held and items.held.rank:
        declared = _as_shape(items.declared)
        if _leaves_open(items.declared, given) or declared[:1] == items.held[:1]:
            rows = d.multiply(items.length, items.held[0])
    rest = item[1:]
    if rest and not d.provably_differ(items.length, 0):
        # For an empty list, the kernel knows only the fixed sizes and those that were declared.
        declared = _more_precise(_as_shape(given), _as_shape(items.declared))[1:]
        rest = _more_precise(Shape(rest.as_list()), common_shape(rest, declared))
    c.set_output(0, _with_leading(rows, rest))
    c.set_output(1, [items.length])
