"""Small models with the names and the clutter that exporters give them."""

import numpy as np
import onnx

import flowexec as fx
from support.graph_defs import FLOAT, const, node, placeholder, tensor, text_graph
from support.onnx_models import floats, parsed


class FrozenKeras:
    """Writes layers as a frozen Keras model has them: weights first, and plumbing everywhere."""

    CALL = "StatefulPartitionedCall"

    def __init__(self, *shape):
        self._weights, self._nodes = [], [placeholder("image", FLOAT, -1, *shape)]
        self.input = self._handed_in("image")

    def _handed_in(self, source):
        name = f"Func/{self.CALL}/input/_{len(self._nodes)}"
        self._nodes.append(node(name, "Identity", source, T=FLOAT))
        return name

    def op(self, path, op, *inputs, **attrs):
        self._nodes.append(node(name := f"{self.CALL}/net/{path}", op, *inputs, **attrs))
        return name

    def weight(self, layer, *shape):
        name = f"unknown_{len(self._weights)}"
        self._weights.append(tensor(name, "FLOAT", "float_val: 0.25", *shape))
        read = f"{layer}/Cast_{len(self._weights)}/ReadVariableOp"
        return self.op(read, "Identity", self._handed_in(name), T=FLOAT)

    def conv(self, layer, x, inward, outward, stride=1):
        attrs = {"strides": f"list {{ i: [1, {stride}, {stride}, 1] }}", "padding": 's: "SAME"'}
        filters = self.weight(layer, 3, 3, inward, outward)
        y = self.op(f"{layer}/convolution", "Conv2D", x, filters, T=FLOAT, **attrs)
        return self.op(f"{layer}/BiasAdd", "BiasAdd", y, self.weight(layer, outward), T=FLOAT)

    def block(self, name, x, width, activation="Relu"):
        y = x
        for index in 1, 2:
            y = self.conv(f"{name}_{index}_conv", y, width, width)
            y = self.op(f"{name}_{index}_act/{activation}", activation, y, T=FLOAT)
        return self.op(f"{name}_add/add", "AddV2", x, y, T=FLOAT)

    def dense(self, layer, x, inward, outward):
        """It flattens its input, with more nodes for the sizes than for the product."""
        self._nodes += [const(f"{layer}_{key}", value) for key, value in _INDEXES.items()]
        shape = self.op(f"{layer}/Tensordot/Shape", "Shape", x, T=FLOAT)
        rows = self.op(
            f"{layer}/Tensordot/GatherV2", "GatherV2", shape, f"{layer}_at", f"{layer}_0"
        )
        sizes = self.op(
            f"{layer}/Tensordot/concat", "ConcatV2", rows, f"{layer}_rest", f"{layer}_0", N="i: 2"
        )
        flat = self.op(f"{layer}/Tensordot/Reshape", "Reshape", x, sizes, T=FLOAT)
        weights = self.weight(layer, inward, outward)
        return self.op(f"{layer}/Tensordot/MatMul", "MatMul", flat, weights, T=FLOAT)

    def file(self, result, *more):
        handed_out = node(f"Func/{self.CALL}/output/_0", "Identity", result, T=FLOAT)
        last = node("Identity", "Identity", f"Func/{self.CALL}/output/_0", T=FLOAT)
        return text_graph(*self._weights, *self._nodes, handed_out, last, *more)


_INDEXES = {"at": [0], "rest": [-1], "0": 0}


def residual_net(*more, activations=("Relu",) * 4):
    """A strided convolution, four residual blocks, and a dense layer."""
    net = FrozenKeras(8, 8, 3)
    x = net.conv("stem", net.input, 3, 4, stride=2)
    for index, activation in enumerate(activations, 1):
        x = net.block(f"block{index}", x, 4, activation)
    return net.file(net.dense("head", x, 64, 10), *more)


def torch_encoder(layers=3, with_modules=False):
    """An embedding and some layers, named as PyTorch's older exporter or its newer one does.

    In each layer, one node has lost its scope, as those that an optimiser adds have.
    """
    steps = [("embed", "Embedding", "Gather(table, ids)")]
    weights = {"table": floats(50, 4), "rest": np.int64([0, 0, -1])}
    for index in range(layers):
        x, layer = f"t{len(steps) - 1}", f"encoder/layer.{index}"
        steps += [
            (f"{layer}/up", "Linear", f"MatMul({x}, up{index})"),
            ("", "", f"Relu(t{len(steps)})"),
            (f"{layer}/down", "Linear", f"MatMul(t{len(steps) + 1}, down{index})"),
            (layer, "", f"Add({x}, t{len(steps) + 2})"),
        ]
        weights |= {f"up{index}": floats(4, 6, seed=index), f"down{index}": floats(6, 4)}
    body = "\n".join(f"t{index} = {call}" for index, (_, _, call) in enumerate(steps))
    text = (
        f"g (int64[batch, seq] ids) => (hidden) {{ {body}\nhidden = Identity(t{len(steps) - 1}) }}"
    )
    model = parsed(text, **weights)
    for index, (proto, (path, kind, _)) in enumerate(zip(model.graph.node, steps, strict=False)):
        is_plain = with_modules or not path
        proto.name = f"node_{proto.op_type}_{index}" if is_plain else f"/{path}/{proto.op_type}"
        if with_modules and path:
            _note_modules(proto, path.split("/"), kind)
    return fx.load_model(model.SerializeToString())


def _note_modules(proto, modules, kind):
    paths = [".".join(modules[: end + 1]) for end in range(len(modules))]
    classes = ["Encoder", "Block"][: len(modules) - bool(kind)] + [kind] * bool(kind)
    onnx.helper.set_metadata_props(
        proto,
        {
            "pkg.torch.onnx.name_scopes": repr(["", *paths, "call"]),
            "pkg.torch.onnx.class_hierarchy": repr(["Net", *(f"nn.{x}" for x in classes), "aten"]),
        },
    )
