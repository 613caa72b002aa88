"""The policies of an op, at work.

A node with policies makes a `Request` for its outputs, and hands it to a line of *stages*. Each
stage answers it, or makes requests of its own to the next:

    fallback, budget -> cache -> retries -> batch -> limit -> timeout -> an attempt at the kernel

A stage never blocks, and runs on whichever thread brings news: a step's driver, a timer's loop, or
the worker of a kernel that has ended. It therefore calls no kernel itself, and has a helper go
through large inputs. An `Attempt` sends the call to where a kernel of that style belongs.

Below a cache or a batch, requests belong to a `SharedScope` rather than to a caller's step.
"""
