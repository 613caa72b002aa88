"""Define the protobuf messages of a GraphDef, a SavedModel and a checkpoint's index.

Even the fields that are never read are listed. The text parser must refuse a misspelt field, so it
has to know all the real ones.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from flowexec.core.system.notation import message_classes
from flowexec.formats.graph_def import wire

# The messages are written in the notation of `core.notation`.
_MESSAGES = {
    "Graph": "Node* node=1 Library library=2 int32 version=3 Versions versions=4"
    " DebugInfo debug_info=5",
    "Versions": "int32 producer=1 int32 min_consumer=2 int32* bad_consumers=3",
    "Node": "string name=1 string op=2 string* input=3 string device=4 Attr{string} attr=5"
    " Origins experimental_debug_info=6 FullType experimental_type=7",
    "Attr": "| List list=1 bytes s=2 int64 i=3 float f=4 bool b=5 DataType type=6 Shape shape=7"
    " Tensor tensor=8 string placeholder=9 Call func=10",
    "List": "bytes* s=2 int64* i=3 float* f=4 bool* b=5 DataType* type=6 Shape* shape=7"
    " Tensor* tensor=8 Call* func=9",
    "Call": "string name=1 Attr{string} attr=2",
    "Shape": "Dim* dim=2 bool unknown_rank=3",
    "Dim": "int64 size=1 string name=2",
    "Tensor": "DataType dtype=1 Shape tensor_shape=2 int32 version_number=3 bytes tensor_content=4"
    " float* float_val=5 double* double_val=6 int32* int_val=7 bytes* string_val=8"
    " float* scomplex_val=9 int64* int64_val=10 bool* bool_val=11 double* dcomplex_val=12"
    " int32* half_val=13 Resource* resource_handle_val=14 Variant* variant_val=15"
    " uint32* uint32_val=16 uint64* uint64_val=17 bytes float8_val=18",
    "Resource": "string device=1 string container=2 string name=3 uint64 hash_code=4"
    " string maybe_type_name=5 Handle* dtypes_and_shapes=6",
    "Handle": "DataType dtype=1 Shape shape=2",
    "Variant": "string type_name=1 bytes metadata=2 Tensor* tensors=3",
    "Library": "Function* function=1 Gradient* gradient=2 OpGradient* registered_gradients=3",
    "Gradient": "string function_name=1 string gradient_func=2",
    "OpGradient": "string gradient_func=1 string registered_op_type=2",
    "Function": "Signature signature=1 Node* node_def=3 string{string} ret=4 Attr{string} attr=5"
    " string{string} control_ret=6 Attrs{uint32} arg_attr=7"
    " uint32{uint32} resource_arg_unique_id=8",
    "Attrs": "Attr{string} attr=1",
    "Signature": "string name=1 Argument* input_arg=2 Argument* output_arg=3 AttrSpec* attr=4"
    " string summary=5 string description=6 Deprecation deprecation=8 bool is_aggregate=16"
    " bool is_stateful=17 bool is_commutative=18 bool allows_uninitialized_input=19"
    " string* control_output=20 bool is_distributed_communication=21",
    "Argument": "string name=1 string description=2 DataType type=3 string type_attr=4"
    " string number_attr=5 string type_list_attr=6 Handle* handle_data=7 bool is_ref=16"
    " FullType experimental_full_type=17",
    "AttrSpec": "string name=1 string type=2 Attr default_value=3 string description=4"
    " bool has_minimum=5 int64 minimum=6 Attr allowed_values=7",
    "Deprecation": "int32 version=1 string explanation=2",
    "FullType": "FullTypeId type_id=1 FullType* args=2 | string s=3 int64 i=4",
    "Origins": "string* original_node_names=1 string* original_func_names=2",
    "DebugInfo": "string* files=1 Trace{string} traces=2 Place{fixed64} frames_by_id=4"
    " fixed64{string} name_to_trace_id=5 Trace{fixed64} traces_by_id=6",
    "Trace": "Place* file_line_cols=1 fixed64* frame_id=2",
    "Place": "int32 file_index=1 int32 line=2 int32 col=3 string func=4 string code=5",
    # A SavedModel. The fields of an Unread are taken out of a text file before it is parsed.
    "SavedModel": "int64 saved_model_schema_version=1 MetaGraph* meta_graphs=2",
    "MetaGraph": "MetaInfo meta_info_def=1 Graph graph_def=2 Saver saver_def=3"
    " Collection{string} collection_def=4 SignatureDef{string} signature_def=5"
    " Asset* asset_file_def=6 Unread object_graph_def=7",
    "Unread": "",
    "MetaInfo": "string meta_graph_version=1 OpList stripped_op_list=2 Any any_info=3"
    " string* tags=4 string tensorflow_version=5 string tensorflow_git_version=6"
    " bool stripped_default_attrs=7 string{string} function_aliases=8",
    "OpList": "Signature* op=1",
    "Saver": "string filename_tensor_name=1 string save_tensor_name=2 string restore_op_name=3"
    " int32 max_to_keep=4 bool sharded=5 float keep_checkpoint_every_n_hours=6"
    " SaverVersion version=7",
    "Collection": "| Names node_list=1 Blobs bytes_list=2 Ints int64_list=3 Floats float_list=4"
    " Anys any_list=5",
    "Names": "string* value=1",
    "Blobs": "bytes* value=1",
    "Ints": "int64* value=1",
    "Floats": "float* value=1",
    "Anys": "Any* value=1",
    # A text file may spell out the message in `value`. It is then parsed into `asset` or `unread`.
    "Any": "string type_url=1 bytes value=2 Asset asset=1000 Unread unread=1001",
    "Asset": "TensorInfo tensor_info=1 string filename=2",
    # A collection holds these serialised, even in a text file, so other fields need no listing.
    "Variable": "string variable_name=1 SliceInfo save_slice_info_def=4",
    "SliceInfo": "string full_name=1 int64* full_shape=2 int64* var_offset=3 int64* var_shape=4",
    "SignatureDef": "TensorInfo{string} inputs=1 TensorInfo{string} outputs=2 string method_name=3"
    " Tensor{string} defaults=4",
    "TensorInfo": "DataType dtype=2 Shape tensor_shape=3 | string name=1 Sparse coo_sparse=4"
    " Composite composite_tensor=5",
    "Sparse": "string values_tensor_name=1 string indices_tensor_name=2"
    " string dense_shape_tensor_name=3",
    "Composite": "Unread type_spec=1 TensorInfo* components=2",
    # The index of a checkpoint.
    "BundleHeader": "int32 num_shards=1 bool is_big_endian=2 Versions version=3",
    "BundleEntry": "DataType dtype=1 Shape shape=2 int32 shard_id=3 int64 offset=4 int64 size=5"
    " fixed32 crc32c=6 Slice* slices=7",
    "Slice": "Extent* extent=1",
    "Extent": "int64 start=1 | int64 length=2",
}

# A dtype's number is its position here. Its reference type has that number plus REFERENCE.
_DATA_TYPES = (
    "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32"
    " BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2"
    " FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2"
    " FLOAT4_E2M1FN"
)
DATA_TYPES = _DATA_TYPES.split()
REFERENCE = 100

# Full types are never read, so their numbers do not matter.
_FULL_TYPES = (
    "UNSET VAR ANY PRODUCT NAMED FOR_EACH CALLABLE TENSOR ARRAY OPTIONAL LITERAL ENCODED"
    " SHAPE_TENSOR BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 HALF FLOAT DOUBLE"
    " BFLOAT16 COMPLEX64 COMPLEX128 STRING DATASET RAGGED ITERATOR MUTEX_LOCK LEGACY_VARIANT"
)

_ENUMS = {
    "DataType": {
        f"DT_{name}{suffix}": number + offset
        for number, name in enumerate(DATA_TYPES)
        for suffix, offset in [("", 0), ("_REF", REFERENCE)]
    },
    "SaverVersion": {"LEGACY": 0, "V1": 1, "V2": 2},
    "FullTypeId": {f"TFT_{name}": number for number, name in enumerate(_FULL_TYPES.split())},
}
_CLASSES = message_classes("proto3", _MESSAGES, _ENUMS)


def message(name: str, /, **fields: Any) -> Any:
    """Return a new message of the type `name`."""
    return _CLASSES[name](**fields)


def encoded(name: str, /, **fields: Any) -> wire.Chunks:
    """Serialise some fields of a message of type `name`. This copies them, so they should be
    small.
    """
    return [message(name, **fields).SerializeToString(deterministic=True)]


def encoded_field(name: str, field: str, content: wire.Chunks) -> wire.Chunks:
    """Serialise one field of a message of type `name`, without copying `content`."""
    return wire.field(_field_number(name, field), content)


@functools.cache
def _field_number(name: str, field: str) -> int:
    return int(_CLASSES[name].DESCRIPTOR.fields_by_name[field].number)


def encoded_attrs(name: str, attrs: Mapping[str, wire.Chunks]) -> wire.Chunks:
    """Serialise the map `attr` of a Node or a Function. An entry is a key and then a value."""
    chunks: wire.Chunks = []
    for key in sorted(attrs):
        entry = wire.field(1, [key.encode()]) + wire.field(2, attrs[key])
        chunks += encoded_field(name, "attr", entry)
    return chunks
