"""How calls are limited, retried, batched and cached. Plain data: sessions hold the state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.functions import check_function
from flowexec.core.options import check_positive_seconds, checked_count, is_real, refusal

ErrorTypes: TypeAlias = type[Exception] | Iterable[type[Exception]]


@dataclass(frozen=True, eq=False)
class Limit:
    """At most `size` calls at once in a session, among all the ops that are given this object."""

    size: int

    def __post_init__(self) -> None:
        checked_count("a limit", self.size)


@dataclass(frozen=True, eq=False)
class Cache:
    """Keeps the results of the `size` inputs last used, each for `ttl` seconds if that is given."""

    size: int
    ttl: float | None = None

    def __post_init__(self) -> None:
        checked_count("a cache's size", self.size)
        if self.ttl is not None:
            check_positive_seconds("a cache's ttl", self.ttl)


@dataclass(frozen=True, eq=False)
class Batch:
    """Joins the calls of concurrent steps along their first axis, up to `max_size` rows.

    A call waits `max_wait` seconds at most for others. `pad` maps the name of a dimension in
    which calls may differ to the value that fills it out.
    """

    max_size: int = 32
    max_wait: float = 0.002
    pad: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checked_count("max_size", self.max_size)
        if not is_real(self.max_wait) or not 0 <= self.max_wait < math.inf:
            raise refusal("max_wait", "a finite number of seconds, 0 or more", self.max_wait)
        pad = {} if self.pad is None else self.pad
        if not isinstance(pad, Mapping) or not all(
            isinstance(name, str) and np.isscalar(value) for name, value in pad.items()
        ):
            raise refusal("pad", 'a dict of dimension names to values, such as {"seq": 0}', pad)
        object.__setattr__(self, "pad", dict(pad))


@dataclass(frozen=True, eq=False)
class Policies:
    """The policy keywords of one `@fx.op` or `@fx.register_kernel`, from the outside in."""

    fallback: Callable[..., Any] | None
    fallback_on: tuple[type[Exception], ...]
    budget: float | None
    cache: Cache | None
    # A bare size is only for pure ops. An `fx.Cache` says that stale results are meant.
    needs_purity: bool
    retries: int
    retry_on: tuple[type[Exception], ...]
    batch: Batch | None
    limit: Limit | None
    timeout: float | None
    # Whether the limit is an `fx.Limit` of the user's, which other ops may have too.
    shares_limit: bool


def parse_policies(
    limit: int | Limit | None,
    retries: int | None,
    retry_on: ErrorTypes | None,
    timeout: float | None,
    fallback: Callable[..., Any] | None,
    fallback_on: ErrorTypes | None,
    budget: float | None,
    batch: Batch | None,
    cache: int | Cache | None,
) -> Policies | None:
    """The keywords, checked; None if they ask for nothing."""
    if retries is not None:
        checked_count("retries", retries, least=0)
    elif retry_on is not None:
        raise InvalidArgumentError("retry_on does nothing without retries")
    if fallback is not None:
        check_function("fallback", fallback)
    elif fallback_on is not None or budget is not None:
        stray = "fallback_on" if budget is None else "budget"
        raise InvalidArgumentError(f"{stray} does nothing without a fallback")
    for what, seconds in [("timeout", timeout), ("budget", budget)]:
        if seconds is not None:
            check_positive_seconds(what, seconds)
    if not isinstance(batch, Batch | None):
        raise refusal("batch", "an fx.Batch", batch)
    policies = Policies(
        fallback=fallback,
        fallback_on=_error_types("fallback_on", fallback_on),
        budget=_finite(budget),
        cache=cache if isinstance(cache, Cache | None) else Cache(cache),
        needs_purity=not isinstance(cache, Cache | None),
        retries=retries or 0,
        retry_on=_error_types("retry_on", retry_on),
        batch=batch,
        limit=limit if isinstance(limit, Limit | None) else Limit(limit),
        timeout=_finite(timeout),
        shares_limit=isinstance(limit, Limit),
    )
    asks = fallback is not None or any([cache, retries, batch, limit, policies.timeout])
    return policies if asks else None


def _finite(seconds: float | None) -> float | None:
    return None if seconds is None or seconds == math.inf else float(seconds)


def _error_types(what: str, given: Any) -> tuple[type[Exception], ...]:
    if given is None:
        return (Exception,)
    types = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in types):
        raise refusal(what, "a subclass of Exception, or a tuple of them", given)
    return types
