"""Parse `saved_model.pb`, and pick one of its meta graphs and a signature of that graph."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from flowexec.core.errors import DataLossError, InvalidArgumentError, NotFoundError, suggestion
from flowexec.formats import recognising
from flowexec.formats.graph_def import limits, reading
from flowexec.formats.graph_def.schema import message
from flowexec.formats.importing.op_lookup import find_op
from flowexec.formats.sources import Source, open_source

_DEFAULT = "serving_default"
_INITIALISER = "__saved_model_init_op"
_ASSET_TYPE = "tensorflow.AssetFileDef"

# A token of the text form is a string, a comment, a brace, or the start of a field whose content
# the schema leaves out.
_TOKEN = re.compile(
    r""""(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'|#.*|(?P<brace>[{}])"""
    r"|(?:\b(?P<unread>object_graph_def|type_spec)|\[[\w.]+/(?P<any>[\w.]+)\])"
    r"\s*:?\s*\{"
)


def parse(source: Source) -> reading.Parsed:
    refusal = "it is damaged or cut short: it does not parse as a SavedModel"
    with open_source(source, limits.FILE_BYTES) as file:
        if recognising.is_text_saved_model(file.read(recognising.HEAD_BYTES)):
            return reading.parse_text("SavedModel", file, refusal, _without_unread)
        if (parsed := reading.parse_binary("SavedModel", file)) is None:
            raise DataLossError(refusal)
    return parsed


def _without_unread(text: str) -> str:
    """Return `text` with the unread fields emptied, so that the schema need not define their
    messages.
    """
    kept, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        if depth:
            depth += {"{": 1, "}": -1}.get(token[0][-1], 0) if token.lastgroup else 0
            if not depth:  # Keep the line breaks, so that errors give the file's own line numbers.
                kept.append("\n" * text.count("\n", start, token.start()))
                start = token.start()
        elif token["unread"] or token["any"]:
            is_asset = token["any"] == _ASSET_TYPE
            field = token["unread"] or ("asset" if is_asset else "unread")
            kept += [text[start : token.start()], f"{field} {{"]
            start, depth = token.end(), int(not is_asset)
    return "".join([*kept, text[start:]])


def choose(model: Any, name: str | None, is_required: bool) -> tuple[Any, Any]:
    """Return a meta graph and its signature `name`, or the default signature if `name` is None.

    Unless `is_required` is set, a model that has no signatures gives an empty signature.
    """
    if not model.meta_graphs:
        raise DataLossError("it is damaged or cut short: it has no graph")
    graphs = sorted(model.meta_graphs, key=_preference)
    if name is not None:
        for meta in graphs:
            if name in _names(meta):
                return meta, meta.signature_def[name]
        names = list(dict.fromkeys(x for meta in graphs for x in _names(meta)))
        raise NotFoundError(
            f"it has no signature {name!r}; its signatures are {names}{suggestion(name, names)}"
        )
    meta, names = graphs[0], _names(graphs[0])
    if len(graphs) > 1 and _tags(meta) and "serve" not in _tags(meta):
        raise InvalidArgumentError(
            f"none of its graphs is tagged 'serve', so pick a signature: {_listing(graphs)}"
        )
    if _DEFAULT in names or len(names) == 1:
        return meta, meta.signature_def[_DEFAULT if _DEFAULT in names else names[0]]
    if names:
        raise InvalidArgumentError(f"it has no {_DEFAULT!r}, so pick a signature from {names}")
    if is_required:
        raise NotFoundError(
            "it has no signatures; save it again with tf.saved_model.save(..., signatures=...),"
            " or name its tensors with outputs="
        )
    return meta, message("SignatureDef")


def drop_unknown_defaults(meta: Any) -> None:
    """Remove each attr that flowexec's op lacks, if it has the default value that the file states.

    This is safe because TensorFlow gives a new attr a default that keeps the op's earlier meaning.
    """
    unknown = {
        (stated.name, attr.name): attr.default_value
        for stated in meta.meta_info_def.stripped_op_list.op
        if (op := find_op(stated.name))
        for attr in stated.attr
        if attr.name not in op.attrs and attr.HasField("default_value")
    }
    functions = meta.graph_def.library.function
    for node in itertools.chain(meta.graph_def.node, *(x.node_def for x in functions)):
        for key in list(node.attr):
            if (node.op, key) in unknown and node.attr[key] == unknown[node.op, key]:
                del node.attr[key]


def _tags(meta: Any) -> list[str]:
    return list(meta.meta_info_def.tags)


def _preference(meta: Any) -> tuple[bool, int]:
    """Return a sort key that puts serving graphs first, starting with the one for no special
    device.
    """
    return "serve" not in _tags(meta), len(_tags(meta))


def _names(meta: Any) -> list[str]:
    return sorted(name for name in meta.signature_def if not name.startswith("__saved_model_"))


def _listing(graphs: list[Any]) -> str:
    return ", ".join(f"{_tags(meta)} has {_names(meta)}" for meta in graphs)


def flattened(infos: Mapping[str, Any]) -> dict[str, Any]:
    """Return a signature's inputs or outputs as plain tensors, in the order of their names.

    A sparse or ragged one becomes its parts, such as `name/values` or `name/0`.
    """

    def numbers_by_value(name: str) -> list[Any]:
        return [(len(x), x) if i % 2 else x for i, x in enumerate(re.split("([0-9]+)", name))]

    names = sorted(infos, key=numbers_by_value)
    parts = [pair for name in names for pair in _parts(name, infos[name])]
    if len(flat := dict(parts)) < len(parts):
        raise InvalidArgumentError("a part of a sparse or ragged tensor has another tensor's name")
    return flat


def _parts(name: str, info: Any) -> Iterator[tuple[str, Any]]:
    if info.HasField("coo_sparse"):
        for part in ("indices", "values", "dense_shape"):
            tensor = getattr(info.coo_sparse, f"{part}_tensor_name")
            yield f"{name}/{part}", message("TensorInfo", name=tensor)
    elif info.HasField("composite_tensor"):
        for index, component in enumerate(info.composite_tensor.components):
            yield from _parts(f"{name}/{index}", component)
    else:
        yield name, info


def initialisers(meta: Any) -> list[str]:
    """Return the nodes that TensorFlow runs after it has restored the variables."""
    if _INITIALISER in meta.signature_def:
        return [info.name for info in meta.signature_def[_INITIALISER].outputs.values()]
    for key in ("saved_model_main_op", "legacy_init_op", "table_initializer"):
        if key in meta.collection_def:
            return list(meta.collection_def[key].node_list.value)
    return []


def assets(meta: Any) -> dict[str, str]:
    """Return the name of each file in `assets`, by the tensor that is fed its path."""
    found = list(meta.asset_file_def)
    if not found and "saved_model_assets" in meta.collection_def:
        for packed in meta.collection_def["saved_model_assets"].any_list.value:
            try:
                packed.asset.MergeFromString(packed.value)
            except DecodeError:
                raise DataLossError("it is damaged: its list of assets cannot be read") from None
            found.append(packed.asset)
    return {asset.tensor_info.name: asset.filename for asset in found}


class Slice(NamedTuple):
    """A tensor of the checkpoint, and a part of it in the notation of the restore op."""

    name: bytes
    part: bytes


def variable_slices(meta: Any) -> dict[str, Slice]:
    """Return where each part of a partitioned variable is stored, by the name of its node."""
    slices = {}
    listed = meta.collection_def.get("variables")
    for packed in listed.bytes_list.value if listed else ():
        try:
            (variable := message("Variable")).ParseFromString(packed)
        except DecodeError:
            raise DataLossError("it is damaged: its list of variables cannot be read") from None
        if variable.HasField("save_slice_info_def"):
            info = variable.save_slice_info_def
            spans = zip(info.var_offset, info.var_shape, strict=False)
            part = " ".join([*map(str, info.full_shape), ":".join(f"{at},{n}" for at, n in spans)])
            node = variable.variable_name.removesuffix(":0")
            slices[node] = Slice(info.full_name.encode(), part.encode())
    return slices
