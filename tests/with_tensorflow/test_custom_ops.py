"""One C++ source, built for TensorFlow and for flowexec."""

import subprocess

import numpy as np
import tensorflow as tf

import flowexec as fx
from support.plugins import EXAMPLES


def test_a_saved_model_runs_its_custom_op(tmp_path):
    source, library = EXAMPLES / "my_add.cc", tmp_path / "my_add.so"
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    command = ["c++", "-shared", "-fPIC", "-DNDEBUG", "-w", source, "-o", library, *flags]
    subprocess.run(command, check=True)
    my_add = tf.load_op_library(str(library)).my_add

    module = tf.Module()
    module.bias = tf.Variable([10, 20])
    module.serve = tf.function(lambda x: {"y": 3 * my_add(x, module.bias)})
    signature = module.serve.get_concrete_function(tf.TensorSpec([2], tf.int32, "x"))
    tf.saved_model.save(module, tmp_path / "saved", signature)

    fx.load_op_library(source)
    x = np.int32([1, 2])
    np.testing.assert_array_equal(fx.load_model(tmp_path / "saved")(x)["y"], module.serve(x)["y"])
