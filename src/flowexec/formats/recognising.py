"""Recognise a file's format from its first bytes, and advise on the formats that cannot be
loaded.
"""

from __future__ import annotations

import re

HEAD_BYTES = 4096

EXPORT_CHECKPOINT = (
    "it is part of a checkpoint, which has weights but no signature; restore the model in"
    " TensorFlow, and export it with tf.saved_model.save"
)
_EXPORT_TORCH = "export the model with torch.onnx.export"
_KERAS = (
    "it is a Keras model or its weights; load it in Keras, and export it with model.export(folder)"
)
_TORCH = f"it is a PyTorch model or its weights; load it in PyTorch, and {_EXPORT_TORCH}"
_OTHER_FORMATS = {
    rb"....TFL3": "it is a TFLite model; load the SavedModel that it was converted from, or convert"
    " it to ONNX with tf2onnx",
    rb"\x89HDF": _KERAS,
    rb"PK\x03\x04.*?(?:data\.pkl|constants\.pkl|archive_format|/byteorder|/data/|/code/)": _TORCH,
    rb"PK\x03\x04.*?(?:config\.json|metadata\.json|\.weights\.h5)": _KERAS,
    rb"PK\x03\x04|\x1f\x8b": "it is an archive; unpack it, and give the model inside",
    rb"\x80\x02\x8a\x0a": _TORCH,
    rb"\x80[\x02-\x05][\x95c(}\]]": "it is a pickle, which is never opened since it could run any"
    " code; export the model to ONNX, as skl2onnx does for scikit-learn",
    rb'....\0\0\0\0\{\s*"': "it is a safetensors file, which has weights but no graph; load them"
    f" into their model, and {_EXPORT_TORCH}",
    rb"GGUF": "it is a GGUF file, which has weights but no graph; load the model's ONNX export",
    rb"\s*(?:model_checkpoint_path|meta_info_def)\b": EXPORT_CHECKPOINT,
    rb"\s*<(?:!DOCTYPE|!doctype|html)": "it is a web page; download the raw file",
}
_TEXT_SAVED_MODEL = rb"(?:\xef\xbb\xbf)?(?:\s|#.*)*+(?:saved_model_schema_version|meta_graphs)\b"


def other_format(head: bytes) -> str | None:
    """Return advice on exporting a file whose format cannot be loaded, or None for any other
    file.
    """
    return next((x for key, x in _OTHER_FORMATS.items() if re.match(key, head, re.DOTALL)), None)


def is_onnx(head: bytes) -> bool:
    """Return whether a file starts as an ONNX model does, with an IR version of 3 or more."""
    return bool(re.match(rb"\x08[\x03-\x7f]", head)) and not other_format(head)


def is_saved_model(head: bytes) -> bool:
    """Return whether a file is a SavedModel. The binary form starts with a schema version of 1."""
    return (head.startswith(b"\x08\x01") and not other_format(head)) or is_text_saved_model(head)


def is_text_saved_model(head: bytes) -> bool:
    return bool(re.match(_TEXT_SAVED_MODEL, head))
