"""Threads that were started before gevent patched the process, and then start others."""

from support.processes import run_python


def test_a_job_that_an_older_worker_hands_out_runs_to_its_end():
    output = run_python("""
        import time
        from flowexec.core.system.threads import new_inbox
        from flowexec.core.system.workers import Job, WorkerPool

        pool, patched = WorkerPool("worker", 2), new_inbox()

        def first():
            patched.get()
            pool.submit(Job(second))

        def second():
            first_is_idle.get()
            results.put("ended")

        pool.submit(Job(first))
        import gevent.monkey

        gevent.monkey.patch_all(ssl=False)
        gevent.get_hub()  # gevent can hang if two threads make the first hubs at once.
        first_is_idle, results = new_inbox(), new_inbox()
        patched.put(None)
        while not pool._idle:
            time.sleep(0.001)
        first_is_idle.put(None)
        print(results.get(timeout=20))
    """)
    assert output == "ended"
