"""Run the notebooks named, and save them with their outputs. `make notebooks` runs it."""

import asyncio
import sys
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient


def execute(path: Path) -> nbformat.NotebookNode:
    """Only a cell tagged `raises-exception` may fail."""
    notebook = nbformat.read(path, as_version=4)
    # With no folders to search, "python3" can only mean this interpreter.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs)
    client = NotebookClient(
        notebook, manager, timeout=120, record_timing=False, coalesce_streams=True
    )
    asyncio.run(client.async_execute(cwd=path.parent, cleanup_kc=True))
    notebook.metadata.language_info = {"name": "python"}  # Without this machine's version.
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        nbformat.write(execute(path), path)
