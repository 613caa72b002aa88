"""Writing small SavedModels, since CI has no TensorFlow. Graphs are given as in `graph_defs`."""

import cramjam
import google_crc32c
import numpy as np
from google.protobuf import text_format

from flowexec.core.types.dtypes import as_dtype
from flowexec.formats.graph_def.schema import message
from flowexec.formats.graph_def.tensors import dtype_code
from support.graph_defs import FLOAT, dims, func, function, node, placeholder, tensor, text_graph

STRING, INT64 = "type: DT_STRING", "type: DT_INT64"


def varints(*numbers):
    encoded = bytearray()
    for number in numbers:
        while number > 127:
            encoded.append(number & 127 | 128)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def checksum(content):
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def sorted_table(pairs, compress=False):
    """Each block has two keys, and the second shares what it can of the first."""
    content = bytearray()

    def add_block(items):
        block, last = b"", b""
        for key, value in items:
            shared = next((i for i in range(len(last), 0, -1) if key[:i] == last[:i]), 0)
            block += varints(shared, len(key) - shared, len(value)) + key[shared:] + value
            last = key
        block += bytes([0, 0, 0, 0, 1, 0, 0, 0])
        block = bytes(cramjam.snappy.compress_raw(block)) + b"\1" if compress else block + b"\0"
        place = varints(len(content), len(block) - 1)
        content.extend(block + checksum(block).to_bytes(4, "little"))
        return place

    items = sorted(pairs.items())
    blocks = [items[start : start + 2] for start in range(0, len(items), 2)]
    index = [(block[-1][0], add_block(block)) for block in blocks]
    footer = (add_block([]) + add_block(index)).ljust(40, b"\0")
    return bytes(content) + footer + bytes.fromhex("57fb808b247547db")


def bundle(variables, shards=1, compress=False, big_endian=False):
    """Return the files of a checkpoint. A list of arrays is stored as slices of rows."""
    data, order = [bytearray() for _ in range(shards)], ">" if big_endian else "<"
    entries = {b"": message("BundleHeader", num_shards=shards, is_big_endian=big_endian)}

    def described(array, **fields):
        shape = {"dim": [{"size": size} for size in array.shape]}
        return message(
            "BundleEntry", dtype=dtype_code(as_dtype(array.dtype)), shape=shape, **fields
        )

    def store(key, array):
        if array.dtype.hasobject:
            lengths = np.array(list(map(len, array.flat)), f"{order}u4")
            rest = checksum(lengths.tobytes()).to_bytes(4, "little") + b"".join(array.flat)
            content, summed = varints(*lengths.tolist()) + rest, lengths.tobytes() + rest
        else:
            content = summed = (array.byteswap() if big_endian else array).tobytes()
        shard = len(entries) % shards
        place = {"shard_id": shard, "offset": len(data[shard]), "size": len(content)}
        entries[key] = described(array, crc32c=checksum(summed), **place)
        data[shard] += content

    for name, value in variables.items():
        if not isinstance(value, list):
            store(name.encode(), np.asarray(value))
            continue
        entries[name.encode()], start = described(np.concatenate(value)), 0
        for part in value:  # With fewer than 64 rows, each number in a key takes one byte.
            spans = bytes([128 + start, 128 + len(part), *[128, 127] * (part.ndim - 1)])
            store(b"\0" + name.encode() + b"\0\1\1" + bytes([part.ndim]) + spans, part)
            extents = [{"start": start, "length": len(part)}, *[{}] * (part.ndim - 1)]
            entries[name.encode()].slices.add(extent=extents)
            start += len(part)
    index = sorted_table({key: x.SerializeToString() for key, x in entries.items()}, compress)
    files = {f"variables/variables.data-{i:05}-of-{shards:05}": x for i, x in enumerate(data)}
    return {"variables/variables.index": index, **files}


def strings(name, *items, scalar=False):
    values = " ".join(f'string_val: "{item}"' for item in items)
    return tensor(name, "STRING", values, *[] if scalar else [len(items)])


def variable(name, *sizes, dtype=FLOAT, op="VarHandleOp"):
    return node(name, op, dtype=dtype, shape=f"shape {{ {dims(*sizes)} }}")


def table(name, keys=STRING, values=INT64, op="HashTableV2", **attrs):
    return node(name, op, key_dtype=keys, value_dtype=values, **attrs)


def call(name, callee, *inputs):
    return node(name, "StatefulPartitionedCall", *inputs, f=func(callee))


def restoring(*names, op="AssignVariableOp", keys=None, parts=None):
    """Return a saver's nodes, which restore each variable from the key of its own name."""
    return "".join(
        [
            placeholder("prefix", STRING),
            strings("save/names", *(keys or names)),
            strings("save/parts", *(parts or [""] * len(names))),
            node("save/read", "RestoreV2", "prefix", "save/names", "save/parts"),
            *(node(f"save/{x}", op, x, f"save/read:{i}") for i, x in enumerate(names)),
            node("restore", "NoOp", *(f"^save/{x}" for x in names)),
        ]
    )


def signature(inputs, outputs, key="serving_default", more=""):
    """A tensor is given by its name, or by the text of its TensorInfo."""
    fields = [
        f'{kind} {{ key: "{name}" value {{ {x if " " in x else f"name: {x!r}"} }} }}'
        for kind, tensors in [("inputs", inputs), ("outputs", outputs)]
        for name, x in tensors.items()
    ]
    return f'signature_def {{ key: "{key}" value {{ {" ".join(fields)} {more} }} }}\n'


def initialiser(name):
    return signature({}, {"__saved_model_init_op": name}, "__saved_model_init_op")


def asset(tensor_name, file):
    return f'asset_file_def {{ tensor_info {{ name: "{tensor_name}:0" }} filename: "{file}" }}\n'


def meta_graph(*parts, tags=("serve",), producer=1000):
    """`parts` are nodes, functions, and the text of the meta graph's other fields."""
    is_graph = [x.startswith(("node {", "function {")) for x in parts]
    graph = text_graph(*(x for x, y in zip(parts, is_graph, strict=True) if y), producer=producer)
    others = [x for x, y in zip(parts, is_graph, strict=True) if not y]
    if b'name: "restore" op:' in graph:
        others.append('saver_def { filename_tensor_name: "prefix:0" restore_op_name: "restore" }')
    info = f"meta_info_def {{ tags: {list(tags)} }}"
    return f"meta_graphs {{ {info} graph_def {{ {graph.decode()} }} {' '.join(others)} }}\n"


def model_files(*metas, variables=None, assets=None, as_text=False, **storage):
    text = "saved_model_schema_version: 1\n" + "".join(metas)
    files = {f"assets/{name}": content for name, content in (assets or {}).items()}
    if as_text:
        files["saved_model.pbtxt"] = text.encode()
    else:
        parsed = text_format.Parse(text, message("SavedModel"))
        files["saved_model.pb"] = parsed.SerializeToString(deterministic=True)
    return files | (bundle(variables, **storage) if variables else {})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


EMBEDDINGS = np.float32([[0, 0], [1, 2], [3, 4]])
KEYS = "layer/table/.ATTRIBUTES/VARIABLE_VALUE", "layer/seed/.ATTRIBUTES/VARIABLE_VALUE"

# As TensorFlow 2 writes a model: words are looked up in a vocabulary file and embedded, behind two
# calls. The signature also advances a seed that it never uses.
EMBEDDER = meta_graph(
    variable("embeddings", 3, 2),
    variable("seed", dtype=INT64),
    variable("path", dtype=STRING),
    table("vocabulary"),
    placeholder("path_initializer", STRING),
    placeholder("serving_words", STRING, -1),
    call("call", "wrapper", "serving_words", "vocabulary", "embeddings", "seed"),
    node("set_path", "AssignVariableOp", "path", "path_initializer"),
    node("get_path", "ReadVariableOp", "path", "^set_path"),
    call("fill", "from_file", "get_path", "vocabulary"),
    node("init", "NoOp", "^fill"),
    placeholder("prefix", STRING),
    call("restore", "restore_all", "prefix", "embeddings", "seed"),
    function(
        "wrapper",
        "wtes",
        {"ids": "ids:output:0", "rows": "rows:output:0"},
        call("inner", "embed", *"wtes"),
        node("done", "NoOp", "^inner"),
        node("ids", "Identity", "inner:output:0", "^done"),
        node("rows", "Identity", "inner:output:1", "^done"),
        effects=["inner"],
    ),
    function(
        "embed",
        "wtes",
        {"ids": "layer/find:values:0", "rows": "layer/gather:output:0"},
        tensor("zero", "INT64", ""),
        node("layer/find", "LookupTableFindV2", "t", "w", "zero:output:0"),
        node("layer/gather", "ResourceGather", "e", "layer/find:values:0"),
        node("old_seed", "ReadVariableOp", "s"),
        node("new_seed", "NextSeed", "old_seed:value:0"),
        node("advance", "AssignVariableOp", "s", "new_seed:seed:0", "^old_seed"),
        effects=["layer/find", "layer/gather", "old_seed", "advance"],
    ),
    function(
        "from_file",
        "pt",
        {},
        node(
            "read",
            "InitializeTableFromTextFileV2",
            *"tp",
            key_index="i: -2",
            value_index="i: -1",
            offset="i: 1",
        ),
        effects=["read"],
    ),
    function(
        "restore_all",
        "pes",
        {"done": "p"},
        strings("names", *KEYS),
        strings("parts", "", ""),
        node("read", "RestoreV2", "p", "names:output:0", "parts:output:0"),
        node("first", "AssignVariableOp", "e", "read:tensors:0"),
        node("second", "AssignVariableOp", "s", "read:tensors:1"),
        effects=["first", "second"],
    ),
    signature({"words": "serving_words:0"}, {"ids": "call:0", "rows": "call:1"}),
    initialiser("init"),
    asset("path_initializer", "words.txt"),
    "object_graph_def { }",
)


def embedder(**options):
    variables = dict(zip(KEYS, [EMBEDDINGS, np.int64(5)], strict=True))
    return model_files(
        EMBEDDER, variables=variables, assets={"words.txt": "tea\ncafé\n".encode()}, **options
    )
