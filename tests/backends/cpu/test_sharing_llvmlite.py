"""Other libraries in the process, such as Numba, use the same llvmlite."""

import os

import pytest

from support.processes import run_python


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_compile_after_forking_while_another_thread_is_inside_llvmlite():
    """The other thread stays inside llvmlite until the forking thread asks for its lock.

    If the fork never asks, the child inherits the lock held, and its alarm ends it.
    """
    pytest.importorskip("llvmlite", reason="compiled code needs llvmlite")
    output = run_python("""
        import os, signal, sys, threading, warnings
        from llvmlite import binding
        warnings.simplefilter("ignore", DeprecationWarning)

        def compiled(op):
            with fx.Graph() as g, fx.Session(g) as session:
                x = fx.placeholder("float32", [1])
                f = session.compile(op(x) + 1, [x])
                return "compiled call" in f.explain() and f([4])[0]

        inside, may_leave = threading.Event(), threading.Event()

        def stay_inside():
            if threading.current_thread() is other:
                inside.set()
                may_leave.wait()

        def notice_a_request_for_the_lock(frame, event, argument):
            if frame.f_locals.get("self") is binding.ffi.lib._lock:
                may_leave.set()

        print(compiled(fx.square))
        other = threading.Thread(target=binding.get_process_triple)
        binding.ffi.register_lock_callback(stay_inside, lambda: None)
        other.start()
        inside.wait()
        sys.setprofile(notice_a_request_for_the_lock)
        child = os.fork()
        sys.setprofile(None)
        if not child:
            signal.alarm(30)
            os._exit(0 if compiled(fx.sqrt) == 3 else 1)
        may_leave.set()
        other.join()
        print(os.waitpid(child, 0)[1], compiled(fx.negative))
    """)
    assert output.split() == ["17.0", "0", "-3.0"]
