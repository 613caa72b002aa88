"""Functions as graphs: defining one from Python, binding its inputs, and inlining it."""
