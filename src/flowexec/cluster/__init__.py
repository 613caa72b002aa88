"""Whole steps on the workers of a Dask cluster.

Each worker keeps a replica of the session: an ordinary one, of the nodes sent so far. Dask places
tasks, carries them and runs them again. What it leaves to us is split over three processes:

    caller                   scheduler                 worker
    executable, remote_step
    link, dispatch           depot                     host, replica
                             (shipments, tokens)

`packing` turns nodes into *shipments*, which a worker fetches when a task first needs them.
`messages` holds all else that crosses the wire. `randomness` keeps replicas from drawing the same
numbers.
"""
