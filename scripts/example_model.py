"""Write the small ONNX model that the manual loads, to the file named. `make docs` runs it."""

import sys

import numpy as np
import onnx

NETWORK = """<ir_version: 9, opset_import: ["": 18], doc_string: "Its weights are random.">
tiny (float[batch, 16] features) => (float[batch, 4] logits) {
    [hidden] sums = Gemm(features, weights1, bias1)
    [relu] activations = Relu(sums)
    [head] logits = Gemm(activations, weights2, bias2)
}"""
SHAPES = {"weights1": (16, 32), "bias1": (32,), "weights2": (32, 4), "bias2": (4,)}

if __name__ == "__main__":
    model = onnx.parser.parse_model(NETWORK)
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers never change.
    for name, shape in SHAPES.items():
        values = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.checker.check_model(model)
    onnx.save(model, sys.argv[1])
