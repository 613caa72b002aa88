"""Check that a kernel's policies suit its op."""

from __future__ import annotations

from collections.abc import Sequence

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.batch_axes import Declared, check_batchable
from flowexec.core.ops.functions import check_parameters
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.policies import Batch, Policies
from flowexec.core.ops.specs import ArgDef
from flowexec.core.types.dtypes import as_dtype


def check_policies_fit(policies: Policies | None, op: OpDef) -> None:
    """Raise an error if `op` cannot have the cache, the fallback or the batch in `policies`."""
    if policies is None:
        return
    try:
        if policies.needs_purity and not op.pure:
            raise InvalidArgumentError(
                "a cache skips calls, so needs pure=True; or, if results may be reused for a"
                " while, say for how long with cache=fx.Cache(size, ttl=seconds)"
            )
        if policies.fallback is not None:
            check_parameters("the fallback", policies.fallback, op, "error")
        if policies.regroups_rows:
            inputs, outputs = declared("input", op.inputs), declared("output", op.outputs)
            check_rows(policies, inputs, outputs)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"op {op.name}: {error}") from None


def check_rows(policies: Policies, inputs: Sequence[Declared], outputs: Sequence[Declared]) -> None:
    """Raise an error unless the arguments have the rows that a batch or a cache by row needs."""
    try:
        check_batchable(policies.batch or Batch(), inputs, outputs)
    except InvalidArgumentError as error:
        if policies.batch is not None:
            raise
        raise InvalidArgumentError(f"a cache by row needs what a batch does: {error}") from None


def declared(role: str, args: Sequence[ArgDef]) -> list[Declared]:
    """Describe `args` for `check_rows`. `role` is "input" or "output"."""
    return [
        Declared(
            f"{role} {arg.name!r}",
            as_dtype(arg.dtype_name) if arg.dtype_name else None,
            arg.pattern,
        )
        for arg in args
    ]
