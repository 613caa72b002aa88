"""This package turns NumPy calls on tensors into nodes that give NumPy's dtypes and values.

`Tensor` loads it when NumPy first dispatches a call to a tensor. Each supported NumPy function has
a *rule*, which is a function with the same parameters that adds nodes. Read the modules in this
order:

1. `dispatch` finds the rule for a call, checks its keywords, and words the errors.
2. `operands` converts and promotes operands, and reads axes and sizes.
3. `ufuncs` picks the nodes for an elementwise ufunc. `ufunc_calls` serves a ufunc's call, and its
   `reduce`, `accumulate` and `outer` methods.
4. The other modules hold the rules, by family.

These invariants hold throughout:

- NumPy decides the dtypes. A rule asks it, using small arrays that stand in for the tensors, and
  casts the operands before they meet in a node.
- An argument that would change the result is never ignored. If a rule cannot serve it, the call
  raises `Unsupported`, with advice on what to write instead.
- Other packages import only this package, and never its submodules. Threads that race to the first
  import therefore wait on one import lock, and cannot deadlock.
"""

from flowexec.numpy_api import (  # noqa: F401  # Importing these registers their rules.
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
