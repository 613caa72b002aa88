"""This module describes how calls are limited, retried, batched and cached.

The classes here are immutable settings. Each session keeps its own state for them, in
`scheduler.policies`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.functions import check_function
from flowexec.core.options import check_positive_seconds, checked_count, invalid_option, is_real
from flowexec.core.types.dims import Symbolic

ErrorTypes: TypeAlias = type[Exception] | Iterable[type[Exception]]

_PAD = 'a dict of dimension names to values, such as {"seq": 0} or {ids.shape[1]: 0}'

# Calls share a batch only if the inputs that are not joined are the same. Such an input is compared
# by content up to this size, and by address above it.
MOST_COMPARED_BYTES = 2**16


@dataclass(frozen=True, eq=False)
class Limit:
    """A limit of `size` concurrent calls per session, shared by all ops that get this object."""

    size: int

    def __post_init__(self) -> None:
        checked_count("a limit", self.size)


@dataclass(frozen=True, eq=False)
class Cache:
    """A cache of the results for the `size` inputs that were used most recently.

    If `ttl` is given, an entry expires after that many seconds. With `by_row`, each row of the
    inputs is an entry, and a call is given only the rows that are missing. With `finish_within`, a
    call has that many seconds to fill the cache, even if its callers stop waiting for it.
    """

    size: int
    ttl: float | None = None
    _: KW_ONLY
    by_row: bool = False
    finish_within: float | None = None

    def __post_init__(self) -> None:
        checked_count("a cache's size", self.size)
        if self.ttl is not None:
            check_positive_seconds("a cache's ttl", self.ttl)
        if not isinstance(self.by_row, bool | np.bool_):
            raise invalid_option("by_row", "True or False", self.by_row)
        if (seconds := self.finish_within) is not None and not (
            is_real(seconds) and 0 < seconds < math.inf
        ):
            raise invalid_option("finish_within", "a finite number of seconds, above 0", seconds)


@dataclass(frozen=True, eq=False)
class Batch:
    """A policy that joins the calls of concurrent steps along their first axis.

    A batch has up to `max_size` rows. A call waits `max_wait` seconds for others, or longer while
    the previous batch is computing. `pad` maps each dimension in which calls may differ, or its
    name, to the value to pad it with.
    """

    max_size: int = 32
    max_wait: float = 0.002
    pad: Mapping[Any, Any] | None = None

    def __post_init__(self) -> None:
        checked_count("max_size", self.max_size)
        if not is_real(self.max_wait) or not 0 <= self.max_wait < math.inf:
            raise invalid_option("max_wait", "a finite number of seconds, 0 or more", self.max_wait)
        pad = {} if self.pad is None else self.pad
        if not isinstance(pad, Mapping) or not all(map(np.isscalar, pad.values())):
            raise invalid_option("pad", _PAD, pad)
        object.__setattr__(self, "pad", {_padded(key, pad): value for key, value in pad.items()})


def _padded(key: object, pad: object) -> str | Symbolic:
    """Return the name of a dimension in `pad`, or the dimension itself if it is an expression."""
    if isinstance(key, Symbolic):
        return key.name or key
    if isinstance(key, str):
        return key
    if key is None:
        raise InvalidArgumentError(
            "pad cannot take an unknown dimension; name it in the input's spec, or with"
            " fx.ensure_shape"
        )
    raise invalid_option("pad", f"{_PAD} (a fixed size needs no padding)", pad)


@dataclass(frozen=True, eq=False)
class Policies:
    """The checked policy keywords of an op, a kernel or an `fx.guarded` node, outermost first."""

    fallback: Callable[..., Any] | None
    fallback_on: tuple[type[Exception], ...]
    budget: float | None
    reserve: float | None
    cache: Cache | None
    # Whether the cache was given as a bare size, which only a pure op allows. By passing an
    # `fx.Cache`, the user accepts stale results.
    needs_purity: bool
    retries: int
    retry_on: tuple[type[Exception], ...]
    batch: Batch | None
    limit: Limit | None
    timeout: float | None
    # Whether the user passed an `fx.Limit`, which other ops may share.
    shares_limit: bool

    @property
    def regroups_rows(self) -> bool:
        """Whether a batch or a cache by row may give the kernel other rows than the node got."""
        return self.batch is not None or (self.cache is not None and self.cache.by_row)

    @property
    def may_abandon(self) -> bool:
        """Whether a call may be abandoned, still running, while its step goes on."""
        return (self.timeout, self.budget, self.reserve) != (None, None, None)

    def or_none(self) -> Policies | None:
        """Return this object, or None if it sets no policy."""
        asks = any([self.cache, self.retries, self.batch, self.limit, self.timeout])
        return self if asks or self.fallback is not None else None


def parse_policies(
    limit: int | Limit | None = None,
    retries: int | None = None,
    retry_on: ErrorTypes | None = None,
    timeout: float | None = None,
    fallback: Callable[..., Any] | None = None,
    fallback_on: ErrorTypes | None = None,
    budget: float | None = None,
    reserve: float | None = None,
    batch: Batch | None = None,
    cache: int | Cache | None = None,
) -> Policies:
    """Check the policy keywords, and return them as one object."""
    if retries is not None:
        checked_count("retries", retries, least=0)
    elif retry_on is not None:
        raise InvalidArgumentError("retry_on does nothing without retries")
    if fallback is not None:
        check_function("fallback", fallback)
    else:
        for what, given in [("budget", budget), ("reserve", reserve), ("fallback_on", fallback_on)]:
            if given is not None:
                raise InvalidArgumentError(f"{what} does nothing without a fallback")
    for what, seconds in [("timeout", timeout), ("budget", budget), ("reserve", reserve)]:
        if seconds is not None:
            check_positive_seconds(what, seconds)
    if not isinstance(batch, Batch | None):
        raise invalid_option("batch", "an fx.Batch", batch)
    return Policies(
        fallback=fallback,
        fallback_on=_error_types("fallback_on", fallback_on),
        budget=_finite(budget),
        reserve=None if reserve is None else float(reserve),
        cache=cache if isinstance(cache, Cache | None) else Cache(cache),
        needs_purity=not isinstance(cache, Cache | None),
        retries=retries or 0,
        retry_on=_error_types("retry_on", retry_on),
        batch=batch,
        limit=limit if isinstance(limit, Limit | None) else Limit(limit),
        timeout=_finite(timeout),
        shares_limit=isinstance(limit, Limit),
    )


def _finite(seconds: float | None) -> float | None:
    return None if seconds is None or seconds == math.inf else float(seconds)


def _error_types(what: str, given: Any) -> tuple[type[Exception], ...]:
    if given is None:
        return (Exception,)
    types = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in types):
        raise invalid_option(what, "a subclass of Exception, or a tuple of them", given)
    return types
