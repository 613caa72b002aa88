"""Time flowexec beside its peers, and print a Markdown table."""

import argparse
import functools
from pathlib import Path

from batching import batching
from c_ops import c_chain, c_threads
from chains import build_and_run, large_chain, small_chains
from cluster import cluster
from drawings import drawings
from encoder import encoder, four_callers, new_process, new_shapes
from frozen_graphs import frozen_graphs
from gpu import gpu
from loops import recurrence
from machine_limits import machine_limits
from models import models
from rows import HEADER
from scaling import growth, import_time
from serving import serving
from small_models import mixed_ops, normalisations, perceptrons
from timing import empty_cache
from waiting import awaited_step, side_by_side, small_service

GROUPS = {
    group.__name__: group
    for group in [
        *(small_chains, large_chain, mixed_ops, normalisations, perceptrons, recurrence),
        *(encoder, four_callers, new_shapes, new_process, machine_limits),
        *(side_by_side, awaited_step, small_service, batching, serving),
        *(c_chain, c_threads, cluster),
        *(build_and_run, growth, import_time, drawings),
        gpu,
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[], choices=[*GROUPS, "graphs", "models"])
    parser.add_argument("--graphs", nargs="*", default=[], type=Path, help="files or folders")
    parser.add_argument("--models", nargs="*", default=[], type=Path, help="models or folders")
    options = parser.parse_args()
    if missing := [path for path in options.graphs + options.models if not path.exists()]:
        parser.error(f"there is no {missing[0]}")
    groups = GROUPS | {"graphs": functools.partial(frozen_graphs, options.graphs)}
    groups["models"] = functools.partial(models, options.models)
    print(HEADER)
    with empty_cache():
        for name in options.only or groups:
            for row in groups[name]():
                print(row, flush=True)


if __name__ == "__main__":
    main()
