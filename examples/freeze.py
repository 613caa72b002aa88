"""Write a SavedModel as a frozen GraphDef, for `fx.import_graph_def`. This needs TensorFlow.

For a Keras model, first call `model.export(folder)`.
"""

import argparse
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def freeze(saved_model: Path, output: Path, signature: str = "serving_default") -> list[str]:
    """Gives the names of the outputs, in the order of the signature's sorted keys."""
    model = tf.saved_model.load(str(saved_model))
    frozen = convert_variables_to_constants_v2(model.signatures[signature])
    output.write_bytes(frozen.graph.as_graph_def().SerializeToString())
    return [tensor.name for tensor in frozen.outputs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved_model", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--signature", default="serving_default")
    print("outputs:", *freeze(**vars(parser.parse_args())))
