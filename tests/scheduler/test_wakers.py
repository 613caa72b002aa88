"""A blocking wait ends when its time is up, whatever holds its thread up meanwhile."""

import asyncio
import signal
import threading
import time

import pytest

import flowexec as fx


def test_a_step_times_out_though_a_signal_handler_outlasts_its_wait(session):
    @fx.op(outputs=["y: int32[]"])
    async def stuck():
        await asyncio.sleep(0.01)  # The signal is meant for a caller that is waiting.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        await asyncio.Event().wait()

    f = session.compile(stuck(), [])
    before = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.15))
    try:
        with pytest.raises(fx.DeadlineExceededError):
            f(timeout=0.3)
    finally:
        session.close()
        signal.signal(signal.SIGUSR1, before)
