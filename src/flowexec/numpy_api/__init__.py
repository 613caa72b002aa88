"""Turns calls of NumPy on tensors into nodes that give NumPy's dtypes and values.

`Tensor` loads this package when NumPy first hands it a call. Each NumPy function has a *rule*: a
function with the same parameters, which adds nodes. A rule asks NumPy itself for its dtype, on
small arrays that stand in for the tensors, and casts its operands before they meet in a node.

| Module | Job |
|---|---|
| `dispatch` | finds the rule for a call, checks its keywords, and words the refusals |
| `operands` | converts and promotes operands, and reads axes and sizes |
| `ufuncs` | picks the nodes for an elementwise ufunc |
| `ufunc_calls` | serves a ufunc's call, and its `reduce`, `accumulate` and `outer` |
| the others | rules, by family |
"""

from flowexec.numpy_api import (  # noqa: F401  # They add rules.
    elementwise,
    indexing,
    joining,
    padding,
    products,
    reductions,
    shapes,
    statistics,
)
from flowexec.numpy_api.dispatch import call_function
from flowexec.numpy_api.ufunc_calls import call_ufunc

__all__ = ["call_function", "call_ufunc"]
