"""This package runs whole steps on the workers of a Dask cluster.

Each worker keeps a *replica* of the session, which is an ordinary session of the nodes sent so far.
Dask places tasks, carries them, and runs them again if a worker dies. The rest is split over three
kinds of process. To follow a step, read the modules in this order:

    caller      link               connects a session to a Dask client
                executable         checks and pickles a step's feeds
                remote_step        waits for the reply, and keeps the deadline
                dispatch           groups steps into Dask tasks
    scheduler   scheduler_plugin   stores the graph, and relays messages
    worker      worker_plugin      runs a task, and owns the replicas
                replica            runs the task's steps

`packing` pickles the graph in *chunks*, which a worker fetches when a task first needs them.
`messages` defines everything else that is sent, and `randomness` keeps replicas from drawing the
same numbers.

Invariants:

- Every step that is sent gets one answer, whatever becomes of its task.
- A step with effects runs at most once, unless the session has `rerun=True`.
- The scheduler never unpickles the user's graph or data.
"""
