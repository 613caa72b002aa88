"""Recover from a failed request, for `retries=` and `fallback=`.

Both stages keep their state in closures, one set for each request, so they share nothing between
requests.
"""

from __future__ import annotations

import functools
import math
import random
import time

from flowexec.core.errors import DeadlineExceededError, InvalidArgumentError
from flowexec.core.ops.policies import Policies
from flowexec.scheduler.counters import NodeCounts
from flowexec.scheduler.hosting.contract import is_contract_violation
from flowexec.scheduler.policies.failures import causes, is_among, is_shed
from flowexec.scheduler.policies.fallback_log import FallbackLog
from flowexec.scheduler.policies.request import Outcome, Request, Stage
from flowexec.scheduler.policies.sharing import note_fallback, wanted_until
from flowexec.scheduler.watching.numerics import is_numerics_error

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 1.0
# The jitter is not seeded, so that forked workers do not all retry at the same moments.
_jitter = random.SystemRandom()


def with_retries(policies: Policies, inner: Stage, request: Request) -> None:
    """Serve a request through `inner`, and retry failures with a jittered exponential backoff."""
    _try(policies, inner, request, policies.retries, _FIRST_PAUSE_SECONDS)


def _try(policies: Policies, inner: Stage, request: Request, left: int, longest: float) -> None:
    """Make one try, with `left` retries to come, the next after at most `longest` seconds."""

    def retry() -> None:
        _counts(request).retries += 1
        if telemetry := request.scope.runtime.telemetry:
            telemetry.note("retries", request.node, request.span)
        _try(policies, inner, request, left - 1, min(2 * longest, _LONGEST_PAUSE_SECONDS))

    def on_end(outcome: Outcome) -> None:
        if left and _is_worth_retrying(outcome, policies) and not request.scope.failures:
            pause = _jitter.uniform(longest / 2, longest)
            if request.deadline is None or time.monotonic() + pause < request.deadline:
                request.after(pause, retry)
                return
        request.settle(outcome)

    inner(request.child(on_end))


def _is_worth_retrying(outcome: Outcome, policies: Policies) -> bool:
    if (
        isinstance(outcome, InvalidArgumentError)
        or is_contract_violation(outcome)
        or is_shed(outcome)
    ):
        return False
    return isinstance(outcome, DeadlineExceededError) or is_among(outcome, policies.retry_on)


def with_fallback(
    policies: Policies, fallback: Stage, log: FallbackLog, inner: Stage, request: Request
) -> None:
    """Serve a request through `inner`, or through `fallback` if that fails or is too slow."""

    def on_fallback_end(error: BaseException, outcome: Outcome) -> None:
        # If the fallback fails too, the node fails, and that is counted instead.
        if isinstance(outcome, list):
            _counts(request).failures += 1
            if telemetry:
                telemetry.note_failure(request.node, error, request.span)
        request.settle(outcome)

    def on_end(outcome: Outcome) -> None:
        is_late = time.monotonic() >= budget_ends or (budget < math.inf and is_shed(outcome))
        is_spent = isinstance(outcome, DeadlineExceededError) and is_late
        is_from_check = request.watch is not None and is_numerics_error(outcome)
        is_wanted = not (request.scope.failures or request.is_overdue() or is_from_check)
        if is_wanted and (is_spent or is_among(outcome, policies.fallback_on)):
            assert isinstance(outcome, BaseException)
            _counts(request).fallbacks += 1
            note_fallback(request.scope)
            if telemetry:
                telemetry.note("fallbacks", request.node, request.span)
            second = request.child(functools.partial(on_fallback_end, outcome))
            second.cause = causes(outcome)[-1]
            log.note(outcome, second.cause)
            fallback(second)
        else:
            request.settle(outcome)

    telemetry, now = request.scope.runtime.telemetry, time.monotonic()
    budget = policies.budget or math.inf
    if policies.reserve is not None and (needed_by := wanted_until(request)) < math.inf:
        budget = min(budget, max(needed_by - policies.reserve - now, 0.0))
    budget_ends = now + budget
    first = request.child(on_end)
    needs_a_timer = budget < math.inf and first.shorten_deadline(budget)
    inner(first)
    # A timer that was set any sooner could fire on another thread, and overtake a cache hit.
    if needs_a_timer:
        first.expire_at_deadline("the node used up its budget")


def _counts(request: Request) -> NodeCounts:
    return request.scope.runtime.counters.of_node(request.node.name)
