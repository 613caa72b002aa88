"""This package builds and loads *plugins*: libraries of ops that users write in C or C++.

`include/` has the headers, which follow TensorFlow's API. `runtime/` implements that API in C, and
every library is linked with its own copy. The C sources call this Python side the *host*.

A load registers all of a library's ops or none. A library is never unloaded, and its threads never
enter Python. Libraries that users have built depend on the structs and entry points in `bridge`, so
a change to them needs a new `ABI_VERSION`.

Start with `loading`, which uses these in turn:

1. `cache` and `toolchain` build a source, and `hints` explains a failed build.
2. `opening` and `linked` check the library and open it, and `bridge` binds its entry points.
3. `definitions` reads what it registered, and `recipes` says how to send that to a cluster.

Afterwards `shape_functions` and `hosting` call the library's shape functions and kernels.
`describing` passes a node to them, and `completions` learns when an async call has ended.
"""
