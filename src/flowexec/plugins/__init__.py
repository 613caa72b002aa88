"""Ops in C and C++: the headers, the runtime, and the code that builds and loads libraries."""
