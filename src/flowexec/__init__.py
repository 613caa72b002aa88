"""Run dataflow graphs that mix array maths with waiting.

`fx.load_model` opens a model, `@fx.function` wraps models and NumPy code in one graph, and `@fx.op`
adds code of your own, which may be `async def`. `__init__.pyi` lists the whole public API.
"""

import lazy_loader

from flowexec import kernels  # noqa: F401  It tells the registry how to load the built-in ops.

# Each name is imported on first use, so a program pays only for the parts that it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
