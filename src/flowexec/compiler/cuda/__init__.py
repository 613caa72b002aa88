"""Elementwise groups as CUDA kernels, which CuPy compiles and launches."""
