"""The libraries that run a model on a GPU, each with the best ops that it has for the work.

A model is a function `model(m, weights, *inputs)`, where `m` is one of these libraries. All of them
multiply float32 matrices at full precision, and none uses TF32.
"""

import functools
import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from rows import Work

import flowexec as fx
from flowexec.devices import find_gpu

Model = Callable[..., Any]
Weights = Mapping[str, np.ndarray]
EPSILON = 1e-5


class Library:
    """These ops are written from primitives, for the libraries that have nothing better."""

    name: str
    xp: Any

    def ways(self, model: Model, weights: Weights, inputs: Sequence[np.ndarray]) -> list[Work]:
        """Return calls that take their inputs on the GPU, and wait for a result left there."""
        raise NotImplementedError

    def download(self, result: Any) -> np.ndarray:
        return find_gpu("GPU").download(result)

    def tanh(self, x: Any) -> Any:
        return self.xp.tanh(x)

    def relu(self, x: Any) -> Any:
        return self.xp.maximum(x, 0)

    def erf(self, x: Any) -> Any:
        return self.xp.erf(x)

    def gelu(self, x: Any) -> Any:
        return x * 0.5 * (1 + self.erf(x / math.sqrt(2)))

    def look_up(self, table: Any, ids: Any) -> Any:
        return table[ids]

    def dense(self, x: Any, weight: Any, bias: Any) -> Any:
        return x @ weight + bias

    def layer_norm(self, x: Any, gain: Any, bias: Any) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        return centred / self.xp.sqrt(variance + EPSILON) * gain + bias

    def softmax(self, x: Any) -> Any:
        raised = self.xp.exp(x - x.max(-1, keepdims=True))
        return raised / raised.sum(-1, keepdims=True)

    def attention(self, query: Any, key: Any, value: Any) -> Any:
        """Each has the axes batch, head, token and feature."""
        return self.softmax(query @ key.swapaxes(2, 3) / math.sqrt(key.shape[3])) @ value


class Flowexec(Library):
    name, xp = "flowexec", fx

    def ways(self, model: Model, weights: Weights, inputs: Sequence[np.ndarray]) -> list[Work]:
        with fx.Graph() as graph:
            constants = {name: fx.constant(x) for name, x in weights.items()}
            fed = [fx.placeholder(x.dtype, x.shape) for x in inputs]
            result = model(self, constants, *fed)
        function = fx.Session(graph, device="GPU").compile(result, fed, to_host=False)
        return [functools.partial(function, *map(find_gpu("GPU").upload, inputs))]

    def look_up(self, table: Any, ids: Any) -> Any:
        return fx.gather(table, ids)

    def softmax(self, x: Any) -> Any:
        return fx.softmax(x)

    def attention(self, query: Any, key: Any, value: Any) -> Any:
        return fx.softmax(fx.matmul(query, key, transpose_b=True) / math.sqrt(key.shape[3])) @ value


class Cupy(Library):
    name = "CuPy by hand"

    def __init__(self) -> None:
        self.xp = find_gpu("GPU").xp
        self._special = importlib.import_module("cupyx.scipy.special")

    def ways(self, model: Model, weights: Weights, inputs: Sequence[np.ndarray]) -> list[Work]:
        there = {name: self.xp.asarray(x) for name, x in weights.items()}
        arrays, wait = list(map(self.xp.asarray, inputs)), self.xp.cuda.Stream.null.synchronize

        def work() -> Any:
            result = model(self, there, *arrays)
            wait()
            return result

        return [work]

    def erf(self, x: Any) -> Any:
        return self._special.erf(x)


class Torch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        import torch

        torch.set_float32_matmul_precision("highest")
        self.xp, functional = torch, torch.nn.functional
        self.relu, self.gelu = functional.relu, functional.gelu
        self.attention = functional.scaled_dot_product_attention

    def ways(self, model: Model, weights: Weights, inputs: Sequence[np.ndarray]) -> list[Work]:
        torch = self.xp
        # A CUDA graph reads a parameter where it lies, but copies any other tensor in.
        there = {
            name: torch.nn.Parameter(torch.tensor(x, device="cuda"), requires_grad=False)
            for name, x in weights.items()
        }
        arrays = [torch.tensor(x, device="cuda") for x in inputs]
        wait = torch.cuda.current_stream().synchronize

        def work(function: Callable[..., Any]) -> Any:
            result = function(*arrays)
            wait()
            return result

        return [functools.partial(work, x) for x in self.forms(lambda *x: model(self, there, *x))]

    def forms(self, function: Callable[..., Any]) -> list[Callable[..., Any]]:
        return [function]

    def download(self, result: Any) -> np.ndarray:
        return result.cpu().numpy()

    def dense(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.xp.addmm(bias, x, weight)

    def layer_norm(self, x: Any, gain: Any, bias: Any) -> Any:
        return self.xp.nn.functional.layer_norm(x, gain.shape, gain, bias, EPSILON)

    def softmax(self, x: Any) -> Any:
        return x.softmax(-1)


class CompiledTorch(Torch):
    name = "`torch.compile`"

    def forms(self, function: Callable[..., Any]) -> list[Callable[..., Any]]:
        """With CUDA graphs, and without them, since copying a large input in costs more."""
        self.xp.compiler.reset()  # It stops compiling a function that it has seen too often.
        compiled = functools.partial(self.xp.compile, function, fullgraph=True, dynamic=False)
        return [compiled(mode="reduce-overhead"), compiled()]


class Jax(Library):
    name = "JAX"

    def __init__(self) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU is shared.
        import jax

        self._jax, self.xp = jax, jax.numpy
        self.softmax, self.gelu = jax.nn.softmax, functools.partial(jax.nn.gelu, approximate=False)

    def ways(self, model: Model, weights: Weights, inputs: Sequence[np.ndarray]) -> list[Work]:
        jax = self._jax
        arguments = jax.device_put((dict(weights), *inputs), jax.devices("gpu")[0])
        is_half = any(x.dtype == np.float16 for x in weights.values())
        with jax.default_matmul_precision("default" if is_half else "highest"):
            function = jax.jit(functools.partial(model, self)).lower(*arguments).compile()
        return [lambda: function(*arguments).block_until_ready()]

    def download(self, result: Any) -> np.ndarray:
        return np.asarray(result)


def installed_peers() -> list[Library]:
    modules = {Torch: "torch", CompiledTorch: "torch", Jax: "jax"}
    return [*(peer() for peer, name in modules.items() if importlib.util.find_spec(name)), Cupy()]
