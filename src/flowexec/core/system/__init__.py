"""Helpers for the process and the machine: threads, forks, files, the cache and CPython itself."""
