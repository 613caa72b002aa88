"""What a SavedModel means: its signatures, variables, tables and initialisers."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types.ownership import frozen_owner
from flowexec.formats.graph_def.schema import message
from support.graph_defs import (
    BOOL,
    FLOAT,
    INT,
    const,
    dims,
    func,
    function,
    node,
    old_loop,
    placeholder,
    tensor,
)
from support.saved_models import (
    INT64,
    STRING,
    asset,
    call,
    embedder,
    initialiser,
    meta_graph,
    model_files,
    restoring,
    signature,
    strings,
    table,
    variable,
    write,
)

X_TO_Y = signature({"x": "x:0"}, {"y": "y:0"})
WORDS, ROWS = ["café", b"tea", "?"], [[3, 4], [1, 2], [0, 0]]


@pytest.fixture
def load(tmp_path):
    def load(*parts, variables=None, assets=None, producer=1000, **options):
        files = model_files(
            meta_graph(*parts, producer=producer), variables=variables, assets=assets
        )
        return fx.load_model(write(tmp_path, files), **options)

    return load


def plain(results):
    return {name: array.tolist() for name, array in results.items()}


@pytest.mark.parametrize(
    "form", [{}, {"as_text": True}, {"compress": True}, {"shards": 2}, {"big_endian": True}]
)
def test_each_form_of_a_model_gives_the_same_results(tmp_path, form):
    write(tmp_path, embedder(**form))
    for path in tmp_path, str(tmp_path), next(tmp_path.glob("saved_model.*")):
        assert plain(fx.load_model(path)(words=WORDS)) == {"ids": [2, 1, 0], "rows": ROWS}


def test_the_graph_has_only_what_the_outputs_need_under_the_names_in_the_file(tmp_path):
    model = fx.load_model(write(tmp_path, embedder()))
    assert str(model.outputs["rows"].shape) == "[words_0, 2]"
    assert model.graph.node("embeddings").op == "Const"
    assert model.graph.node("call/inner/layer/gather").op == "GatherV2"
    ops = {"Placeholder", "fx.ToBytes", "Const", "fx.Lookup", "GatherV2", "Identity"}
    assert {x.op for x in model.graph.nodes} == ops
    assert not any(x.control_inputs for x in model.graph.nodes)
    ids = fx.load_model(tmp_path, outputs=["ids"])
    assert "embeddings" not in [x.name for x in ids.graph.nodes]


def test_outputs_and_shapes_can_be_chosen(tmp_path):
    names = ["layer/find", "call:1", "call/inner/layer/gather:0"]
    model = fx.load_model(write(tmp_path, embedder()), outputs=names, shapes={"words": [3]})
    assert plain(model(WORDS)) == dict(zip(names, [[2, 1, 0], ROWS, ROWS], strict=True))
    assert model.outputs["call:1"].shape == (3, 2)
    with pytest.raises(fx.NotFoundError, match="no tensor 'row'; did you mean 'rows'"):
        fx.load_model(tmp_path, outputs=["row"])
    with pytest.raises(fx.NotFoundError, match="no input 'word'"):
        fx.load_model(tmp_path, shapes={"word": [3]})


def test_a_model_can_be_inlined_batched_and_saved_with_its_table(tmp_path):
    model = fx.load_model(write(tmp_path / "model", embedder()))

    @fx.function(inputs=["words: string[n]"])
    def twice(words):
        return model(words)["rows"] + fx.batched(lambda x: model(x)["rows"], [words], max_size=4)

    with twice:
        assert twice(WORDS).tolist() == (2 * np.array(ROWS)).tolist()
    assert sum(x.name.endswith("embeddings") and x.op == "Const" for x in twice.graph.nodes) == 1
    model.graph.save(tmp_path / "graph.pb")
    again = fx.load_model(tmp_path / "graph.pb")
    assert plain(again(words=WORDS)) == {"ids": [2, 1, 0], "rows": ROWS}
    reshaped = fx.load_model(tmp_path / "graph.pb", shapes={"words": [3]})
    assert plain(reshaped(words=WORDS)) == {"ids": [2, 1, 0], "rows": ROWS}


def test_weights_are_held_once_and_freed_with_the_model(tmp_path):
    weights = np.arange(2**21, dtype="float32")
    parts = variable("w", len(weights)), node("y", "ReadVariableOp", "w"), restoring("w")
    meta = meta_graph(*parts, signature({}, {"y": "y:0"}))
    fx.load_model(write(tmp_path, model_files(meta, variables={"w": weights})))
    tracemalloc.start()
    try:
        model = fx.load_model(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * weights.nbytes
    assert np.array_equal(model()["y"], weights)
    memory = weakref.ref(frozen_owner(model.graph.node("w").attrs["value"]))
    del model
    gc.collect()
    assert memory() is None


def test_both_kinds_of_variable_are_restored_and_training_does_not_matter(load):
    model = load(
        placeholder("x", FLOAT, -1),
        variable("a", op="VariableV2"),
        node("a/read", "Identity", "a"),
        variable("b"),
        node("b/read", "ReadVariableOp", "b"),
        node("product", "Mul", "x", "a/read"),
        node("y", "Add", "product", "b/read"),
        node("train", "ApplyAdam", "a", "y", "gone"),
        restoring("a", op="Assign").replace('"restore"', '"restore_a"'),
        node("read_b", "RestoreV2", "prefix", "b/name", "save/parts"),
        strings("b/name", "b"),
        node("restore", "AssignVariableOp", "b", "read_b", "^restore_a"),
        X_TO_Y,
        variables={"a": np.float32(0.5), "b": np.float32(2)},
    )
    assert plain(model([2, 4])) == {"y": [3, 4]}


def test_variables_may_be_slices_and_strings(load):
    rows = np.arange(10, dtype="float32").reshape(5, 2)
    model = load(
        variable("all", 5, 2, op="VariableV2"),
        variable("middle", 2, 1, op="VariableV2"),
        variable("part", 3, 2, op="VariableV2"),
        variable("text", 3, dtype=STRING, op="VariableV2"),
        restoring(
            *["all", "middle", "part", "text"],
            op="Assign",
            keys=["w", "w", "w", "names"],
            parts=["", "5 2 1,2:1,1", "5 2 2,3:-", ""],
        ),
        signature({}, {x: f"{x}:0" for x in ("all", "middle", "part", "text")}),
        variables={"w": [rows[:2], rows[2:]], "names": np.array([b"", b"\0", b"x" * 200], object)},
    )
    assert plain(model()) == {
        "all": rows.tolist(),
        "middle": [[3], [5]],
        "part": rows[2:].tolist(),
        "text": [b"", b"\0", b"x" * 200],
    }


@pytest.mark.parametrize(
    ("objects", "expected"), [([], [2, 2]), (["object_graph_def { }"], [1, 2])]
)
def test_a_shared_name_is_one_variable_unless_the_model_has_objects(load, objects, expected):
    variables = [node(x, "VarHandleOp", dtype=FLOAT, shared_name='s: "w"') for x in "ab"]
    reads = [node(f"{x}/read", "ReadVariableOp", x) for x in "ab"]
    parts = *variables, *reads, node("y", "Pack", "a/read", "b/read"), restoring("a", "b"), *objects
    values = {"a": np.float32(1), "b": np.float32(2)}
    assert plain(load(*parts, signature({}, {"y": "y:0"}), variables=values)()) == {"y": expected}


def test_a_function_finds_a_resource_of_the_main_graph_by_its_shared_name(load):
    handle = node("v", "VarHandleOp", dtype=FLOAT, shared_name='s: "w"')
    get = function(
        "get", "", {"y": "r:value:0"}, handle, node("r", "ReadVariableOp", "v:resource:0")
    )
    parts = handle, get, call("y", "get"), restoring("v"), "object_graph_def { }"
    model = load(*parts, signature({}, {"y": "y:0"}), variables={"v": np.float32(4)})
    assert plain(model()) == {"y": 4}


def test_a_model_with_no_saver_has_its_variables_under_their_names(load):
    parts = variable("y", op="VariableV2"), signature({}, {"y": "y:0"})
    assert plain(load(*parts, variables={"y": np.float32(3)})()) == {"y": 3}


def test_handles_are_followed_through_loops_and_branches(load):
    """The body reads `a` while `i` is 0 and `b` after that, through one function."""
    model = load(
        placeholder("x", FLOAT),
        variable("a"),
        variable("b"),
        const("zero", 0),
        node("loop", "While", "a", "zero", "b", "x", cond=func("test"), body=func("step")),
        node("last", "ReadVariableOp", "loop:2"),
        node("y", "Mul", "loop:3", "last"),
        function(
            "test",
            "aibx",
            {"go": "less:z:0"},
            const("three", 3),
            node("less", "Less", "i", "three:output:0"),
        ),
        function(
            "step",
            "aibx",
            {"a": "a", "i": "next:z:0", "b": "same:output:0", "x": "if:output:0"},
            const("one", 1),
            node("next", "AddV2", "i", "one:output:0"),
            node("same", "Identity", "b"),
            node("if", "If", *"iabx", then_branch=func("second"), else_branch=func("first")),
        ),
        function("first", "abx", {"y": "c:output:0"}, call("c", "add", "a", "x")),
        function("second", "abx", {"y": "c:y:0"}, node("c", "add", "b", "x")),
        function(
            "add",
            "vx",
            {"y": "sum:z:0"},
            node("read", "ReadVariableOp", "v"),
            node("sum", "AddV2", "x", "read:value:0"),
        ),
        restoring("a", "b"),
        X_TO_Y,
        variables={"a": np.float32(1), "b": np.float32(10)},
    )
    assert plain(model(100)) == {"y": 1210}


def test_a_loop_inside_a_function_cannot_be_picked_since_its_results_are_trimmed(load):
    parts = [
        placeholder("x", INT),
        call("y", "outer", "x"),
        function(
            "outer",
            "x",
            {"y": "loop:output:0"},
            node("loop", "While", "x", "x", cond=func("test"), body=func("step")),
        ),
        function("test", "ab", {"go": "a"}),
        function("step", "ab", dict.fromkeys("ab", "zero:y:0"), node("zero", "ZerosLike", "a")),
    ]
    with pytest.raises(fx.InvalidArgumentError, match="pick a node after it"):
        load(*parts, X_TO_Y, outputs=["loop:1"])


def test_a_handle_may_enter_an_old_loop(load):
    body = [
        const("w/limit", 50.0, "^w/0"),
        node("w/less", "Less", "w/0", "w/limit"),
        node("w/read", "ReadVariableOp", "w/const0", "^w/in0"),
        node("w/step", "Mul", "w/in0", "w/read"),
    ]
    loop = old_loop("w", ["x"], "w/less", ["w/step"], *body, constants=["v"])
    parts = placeholder("x", FLOAT), variable("v"), loop, node("y", "Identity", "w/out0")
    model = load(*parts, restoring("v"), X_TO_Y, variables={"v": np.float32(3)})
    assert plain(model(1)) == {"y": 81}


@pytest.mark.parametrize("effects", [["update"], []])
def test_a_variable_that_the_signature_writes_keeps_its_state(load, effects):
    """The write comes after the result is read, and old functions do not list their effects."""
    model = load(
        placeholder("x", FLOAT),
        variable("total"),
        call("y", "subtract", "x", "total"),
        function(
            "subtract",
            "xv",
            {"y": "read:value:0"},
            node("read", "ReadVariableOp", "v"),
            node("update", "AssignSubVariableOp", "v", "x", "^read"),
            effects=effects,
        ),
        restoring("total"),
        X_TO_Y,
        variables={"total": np.float32(10)},
    )
    assert [model(2)["y"].item() for _ in range(3)] == [10, 8, 6]
    assert model.with_options()(2)["y"] == 10


def test_a_write_is_kept_if_it_reaches_a_result_through_another_variable(load):
    model = load(
        variable("a"),
        variable("b"),
        const("one", 1.0),
        node("count", "AssignAddVariableOp", "a", "one"),
        node("read_a", "ReadVariableOp", "a", "^count"),
        node("copy", "AssignVariableOp", "b", "read_a"),
        node("y", "ReadVariableOp", "b", "^copy"),
        restoring("a", "b"),
        signature({}, {"y": "y:0"}),
        variables={"a": np.float32(0), "b": np.float32(0)},
    )
    assert [model()["y"].item() for _ in range(2)] == [1, 2]


def test_an_op_sees_the_write_to_an_old_variable_that_it_waits_for(load):
    model = load(
        placeholder("x", FLOAT),
        variable("v", op="VariableV2"),
        node("v/read", "Identity", "v"),
        node("add", "AssignAdd", "v", "x"),
        node("y", "Neg", "v/read", "^add"),
        restoring("v", op="Assign"),
        X_TO_Y,
        variables={"v": np.float32(1)},
    )
    assert [model(2)["y"].item() for _ in range(2)] == [-3, -5]


def test_writes_that_cannot_run_are_refused_in_one_error_with_all_else_that_is_missing(load):
    with pytest.raises(fx.UnimplementedError) as caught:
        load(
            placeholder("x", INT64, -1),
            variable("v", 3),
            table("t", INT64, op="MutableHashTableV2"),
            node("scatter", "ResourceScatterAdd", "v", "x", "x"),
            node("insert", "LookupTableInsertV2", "t", "x", "x"),
            node("size", "LookupTableSizeV2", "t", "^insert"),
            node("read", "ReadVariableOp", "v", "^scatter"),
            strings("name", "/etc/hostname", scalar=True),
            node("file", "ReadFile", "name"),
            node("y", "XlaCallModule", "read", "size", "file"),
            restoring("v"),
            X_TO_Y,
            variables={"v": np.zeros(3, "float32")},
        )
    for reason in "only assign", "writes to the table 't'", "may not read or write files", "JAX":
        assert reason in str(caught.value)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_branch_for_training_does_not_matter_unless_its_flag_is_an_input(load, is_old):
    functional = [
        node("y", "If", "training", "v", "x", then_branch=func("train"), else_branch=func("infer")),
        function("train", "vx", {"y": "x"}, node("fit", "ResourceApplyAdam", "v", "x")),
        function("infer", "vx", {"y": "read:value:0"}, node("read", "ReadVariableOp", "v")),
    ]
    old = [
        node("switch", "Switch", "v", "training"),
        node("fit", "ResourceApplyAdam", "switch:1", "x"),
        node("trained", "ReadVariableOp", "switch:1", "^fit"),
        node("read", "ReadVariableOp", "switch"),
        node("y", "Merge", "read", "trained"),
    ]
    parts = [
        placeholder("x", FLOAT),
        tensor("no", "BOOL", "bool_val: false"),
        node("training", "PlaceholderWithDefault", "no", dtype=BOOL, shape="shape { }"),
        variable("v"),
        *(old if is_old else functional),
        restoring("v"),
    ]
    model = load(*parts, X_TO_Y, variables={"v": np.float32(3)})
    assert plain(model(1)) == {"y": 3}
    assert not {"If", "VariableCell"} & {x.op for x in model.graph.nodes}
    with pytest.raises(fx.UnimplementedError, match="ResourceApplyAdam"):
        load(*parts, signature({"x": "x:0", "training": "training:0"}, {"y": "y:0"}))


def test_what_branches_and_loops_keep_for_gradients_does_not_matter(load):
    model = load(
        placeholder("x", INT),
        const("any", -1),
        node("kept", "EmptyTensorList", "any", "any", element_dtype="type: DT_VARIANT"),
        node("loop", "While", "kept", "x", cond=func("test"), body=func("step")),
        node("y", "Identity", "loop:1"),
        function("test", "kx", {"go": "x"}),
        function(
            "step",
            "kx",
            {"k": "push:output_handle:0", "x": "if:output:1"},
            node("if", "If", "x", "x", then_branch=func("clear"), else_branch=func("clear")),
            node("push", "TensorListPushBack", "k", "if:output:0"),
        ),
        function(
            "clear",
            "x",
            {"kept": "wrap:optional:0", "y": "zero:y:0"},
            node("wrap", "OptionalFromValue", "x"),
            node("zero", "ZerosLike", "x"),
        ),
        X_TO_Y,
    )
    assert plain(model(5)) == {"y": 0}


def test_assertions_are_kept_and_prints_are_dropped(load):
    model = load(
        placeholder("x", BOOL),
        call("y", "check", "x"),
        function(
            "check",
            "x",
            {"y": "x"},
            node("assert", "Assert", "x", "x"),
            node("text", "StringFormat", "x"),
            node("print", "PrintV2", "text:output:0"),
            effects=["assert", "print"],
        ),
        X_TO_Y,
    )
    assert plain(model(True)) == {"y": True}
    with pytest.raises(fx.InvalidArgumentError, match="y/assert"):
        model(False)


@pytest.mark.parametrize("key", ["legacy_init_op", "saved_model_main_op"])
def test_the_initialiser_runs_after_the_restore_and_may_compute(load, key):
    model = load(
        placeholder("x", INT64, -1),
        node("fill", "InitializeTableV2", "t", "keys", "names"),
        table("t", INT64, STRING),
        variable("ids", 2, dtype=INT64, op="VariableV2"),
        node("keys", "Neg", "ids"),
        strings("names", "cat", "dog"),
        strings("unknown", "?", scalar=True),
        node("y", "LookupTableFindV2", "t", "x", "unknown"),
        restoring("ids", op="Assign"),
        X_TO_Y,
        f'collection_def {{ key: "{key}" value {{ node_list {{ value: "fill" }} }} }}',
        variables={"ids": np.int64([1, 2])},
    )
    assert plain(model([-2, 1])) == {"y": [b"dog", b"?"]}


def test_a_value_that_the_loader_cannot_work_out_is_refused(load):
    ran = []
    draw = fx.op(name="Draw", outputs=["y: float32[]"])(lambda: ran.append(1) or 1.0)
    parts = variable("y", op="VariableV2"), node("r", "Draw"), node("set", "Assign", "y", "r")
    with pytest.raises(fx.UnimplementedError, match="its value comes from 'r'"):
        load(*parts, initialiser("set"), signature({}, {"y": "y:0"}))
    assert draw
    assert not ran
    with pytest.raises(fx.UnimplementedError, match="does not initialise its table 't'"):
        load(table("t"), node("y", "LookupTableSizeV2", "t"), signature({}, {"y": "y:0"}))


def test_a_mutable_table_that_is_only_read_comes_from_the_checkpoint(load):
    model = load(
        placeholder("x", INT64, -1),
        tensor("empty", "INT64", "int64_val: -1"),
        tensor("deleted", "INT64", "int64_val: -2"),
        node(
            "t", "MutableDenseHashTableV2", "empty", "deleted", key_dtype=INT64, value_dtype=FLOAT
        ),
        const("default", 9.0),
        node("y", "LookupTableFindV2", "t", "x", "default"),
        placeholder("prefix", STRING),
        strings("names", "keys", "values"),
        strings("parts", "", ""),
        node("read", "RestoreV2", "prefix", "names", "parts"),
        node("restore", "LookupTableImportV2", "t", "read", "read:1"),
        X_TO_Y,
        variables={"keys": np.int64([[-1], [5], [-2]]), "values": np.float32([[0], [1], [2]])},
    )
    assert plain(model([5, -2, 0])) == {"y": [1, 9, 9]}


def reading_columns(size=-1):
    attrs = {"key_index": "i: 1", "value_index": "i: 0", "vocab_size": f"i: {size}"}
    return [
        placeholder("x", STRING, -1),
        table("t"),
        strings("file", "/where/it/was/trained.csv", scalar=True),
        node("fill", "InitializeTableFromTextFileV2", "t", "file", delimiter='s: ","', **attrs),
        tensor("default", "INT64", "int64_val: -1"),
        node("y", "LookupTableFindV2", "t", "x", "default"),
        X_TO_Y,
        initialiser("fill"),
        asset("file", "v.csv"),
    ]


def test_a_vocabulary_may_have_columns_any_line_ends_and_spare_lines(load):
    model = load(*reading_columns(3), assets={"v.csv": b"7,a\r\n8,b\n7,a\r\n9,c"})
    assert plain(model(["a", "b", "c"])) == {"y": [7, 8, -1]}


def test_a_carriage_return_is_part_of_a_word_unless_it_ends_the_line(load):
    model = load(*reading_columns(), assets={"v.csv": b"7,a\rb\r\n8,ab\n9,\r\r\n"})
    assert plain(model(["a\rb", "ab", "\r"])) == {"y": [7, 8, 9]}


@pytest.mark.parametrize(
    ("content", "size", "complaint"),
    [
        (b"", -1, "its vocabulary 'v.csv' is empty"),
        (b"7,a\n", 2, "'v.csv' should have 2 lines, but has 1"),
        (b"7,a\n\n8,b\n", -1, "line 2 of its vocabulary 'v.csv' is empty"),
        (b"7,a\n8\n", -1, "line 2 .* in column 1"),
        (b"1_0,a\n", -1, "line 1 .* has no int64 in column 0"),
        (b"7,a\n8,a\n", -1, "two values for the key b'a'"),
    ],
)
def test_a_vocabulary_that_tensorflow_would_refuse_is_refused(load, content, size, complaint):
    with pytest.raises(fx.InvalidArgumentError, match=complaint):
        load(*reading_columns(size), assets={"v.csv": content})


def test_text_may_spell_out_its_assets_and_hold_parts_that_are_not_read(tmp_path):
    spelt = """collection_def { key: "saved_model_assets" value { any_list { value {
        [type.googleapis.com/tensorflow.AssetFileDef] {
          tensor_info { name: "file:0" } filename: "v.csv" } } } } }
      object_graph_def { nodes { user_object { metadata: "{\\"a\\": }" } } }  # }
    """
    meta = meta_graph(*reading_columns()[:-1], spelt)
    files = model_files(meta, assets={"v.csv": b"7,a\n"}, as_text=True)
    assert plain(fx.load_model(write(tmp_path, files))(["a"])) == {"y": [7]}
    write(tmp_path, model_files(meta.replace("filename", "filenme"), as_text=True))
    with pytest.raises(fx.InvalidArgumentError, match=r"as text, at .*filenme"):
        fx.load_model(tmp_path)


def test_inputs_may_have_defaults_or_be_any_tensor(load):
    stated = 'defaults { key: "b" value { dtype: DT_FLOAT float_val: 20 } }'
    middle = f'name: "queue:1" dtype: DT_FLOAT tensor_shape {{ {dims(-1)} }}'
    model = load(
        const("one", 1.0),
        node("a", "PlaceholderWithDefault", "one", dtype=FLOAT, shape="shape { }"),
        placeholder("b", FLOAT),
        node("queue", "QueueDequeueV2"),
        node("sum", "AddV2", "a", "b"),
        node("y", "AddV2", "sum", "queue:1"),
        signature({"a": "a:0", "b": "b:0", "c": middle}, {"y": "y:0"}, more=stated),
    )
    assert list(model.inputs) == ["c", "a", "b"]
    assert plain(model([300])) == {"y": [321]}
    assert plain(model([300], a=2, b=40)) == {"y": [342]}


def test_sparse_and_ragged_tensors_become_their_parts(load):
    parts = "indices", "values", "dense_shape"
    sparse = f"coo_sparse {{ {' '.join(f'{x}_tensor_name: {x!r}' for x in parts)} }}"
    ragged = 'composite_tensor { components { name: "values" } components { name: "indices" } }'
    nodes = [placeholder(x, INT, -1) for x in parts]
    model = load(*nodes, signature({"s": sparse}, {"r": ragged}))
    assert list(model.inputs) == ["s/indices", "s/values", "s/dense_shape"]
    assert plain(model([1], [2], [3])) == {"r/0": [2], "r/1": [1]}


def test_the_oldest_models_declare_an_unknown_shape_as_a_scalar(load):
    model = load(placeholder("x", FLOAT), node("y", "Neg", "x"), X_TO_Y, producer=19)
    assert plain(model([[1]])) == {"y": [[-1]]}


def giving(number, *keys, tags=("serve",)):
    signatures = [signature({}, {"y": "y:0"}, key) for key in keys]
    return meta_graph(const("y", number), *signatures, tags=tags)


def test_the_graph_for_serving_and_its_default_signature_are_chosen():
    def number(*metas, **options):
        return fx.load_model(model_files(*metas)["saved_model.pb"], **options)()["y"].item()

    training = giving(1, "train", tags=["train"])
    on_gpu = giving(2, "serving_default", tags=["serve", "gpu"])
    assert number(training, on_gpu, giving(3, "other", "serving_default")) == 3
    assert number(training, giving(4, "only")) == 4
    assert number(training, giving(4, "only"), signature="train") == 1
    assert number(giving(5), outputs=["y"]) == 5
    with pytest.raises(
        fx.NotFoundError, match=r"no signature 'c'; its signatures are \['a', 'b'\]"
    ):
        number(giving(1, "a", "b"), signature="c")
    with pytest.raises(fx.InvalidArgumentError, match=r"pick a signature from \['a', 'b'\]"):
        number(giving(1, "a", "b"))
    with pytest.raises(fx.InvalidArgumentError, match="none of its graphs is tagged 'serve'"):
        number(training, giving(2, "eval", tags=["eval"]))
    with pytest.raises(fx.NotFoundError, match="no signatures; save it again"):
        number(giving(1))


def test_a_users_op_takes_the_place_of_one_that_the_loader_handles(load):
    @fx.op(name="LookupTableSizeV2", inputs=["table: string[]"], outputs=["size: int64[]"])
    def size(table):
        return len(table)

    model = load(table("four"), node("y", "LookupTableSizeV2", "four"), signature({}, {"y": "y:0"}))
    assert plain(model()) == {"y": 4}


def test_a_tensor_picked_inside_a_call_still_sees_its_variable_change(load):
    body = (
        node("old", "ReadVariableOp", "v"),
        node("seen", "Add", "old:value:0", "x"),
        node("square", "Square", "x"),
        node("write", "AssignVariableOp", "v", "square:y:0", "^old"),
    )
    parts = (
        variable("v"),
        placeholder("x", FLOAT),
        call("y", "step", "x", "v"),
        function("step", "xv", {"y": "seen:z:0"}, *body, effects=["write"]),
        restoring("v"),
        X_TO_Y,
    )
    model = load(*parts, variables={"v": np.float32(1)}, outputs=["seen"])
    assert [model(x)["seen"].item() for x in (2, 3, 0)] == [3, 7, 9]
    model = load(*parts, variables={"v": np.float32(1)}, outputs=["square"])
    assert "VariableCell" not in [x.op for x in model.graph.nodes]


def test_outputs_that_are_no_tensors_are_refused(tmp_path):
    write(tmp_path, embedder())
    for name in "embeddings", "vocabulary:0":
        with pytest.raises(fx.InvalidArgumentError, match="only a handle"):
            fx.load_model(tmp_path, outputs=[name])
    for name in "init", "call:2":
        with pytest.raises(fx.NotFoundError, match=f"no tensor '{name}'"):
            fx.load_model(tmp_path, outputs=[name])


def test_shapes_that_do_not_fit_are_not_blamed_on_a_missing_op(load):
    parts = placeholder("x", INT, -1, 2), const("w", [1, 2]), node("y", "Add", "x", "w"), X_TO_Y
    with pytest.raises(fx.InvalidArgumentError, match=r"shapes do not fit it:\s+Add \('y'\)"):
        load(*parts, shapes={"x": [1, 3]})
    with pytest.raises(fx.UnimplementedError, match="Mystery"):
        load(parts[0], node("y", "Mystery", "x"), X_TO_Y, shapes={"x": [1, 3]})


def test_a_batch_function_is_a_call(load):
    batch = node("batch", "BatchFunction", "x", "w", f=func("scale"), max_batch_size="i: 8")
    scale = node("read", "ReadVariableOp", "w"), node("product", "Mul", "x", "read:value:0")
    model = load(
        variable("w"),
        placeholder("x", FLOAT, -1),
        call("y", "outer", "x", "w"),
        function("outer", "xw", {"y": "batch:out_tensors:0"}, batch),
        function("scale", "xw", {"y": "product:z:0"}, *scale),
        restoring("w"),
        X_TO_Y,
        variables={"w": np.float32(3)},
    )
    assert plain(model([1, 2])) == {"y": [3, 6]}


@pytest.mark.parametrize("as_text", [False, True])
def test_an_unknown_attr_is_ignored_only_if_it_has_its_stated_default(tmp_path, as_text):
    stated = 'op { name: "Neg" attr { name: "twice" type: "bool" default_value { b: false } } }'

    def load(value):
        meta = meta_graph(placeholder("x", FLOAT), node("y", "Neg", "x", twice=value), X_TO_Y)
        meta = meta.replace("meta_info_def {", f"meta_info_def {{ stripped_op_list {{ {stated} }}")
        return fx.load_model(write(tmp_path, model_files(meta, as_text=as_text)))

    assert load("b: false")(2)["y"] == -2
    with pytest.raises(fx.UnimplementedError, match="attr 'twice'"):
        load("b: true")


def test_a_model_with_no_saver_may_have_partitioned_variables(load):
    place = {"full_name": "e", "full_shape": [3, 2], "var_offset": [1, 0], "var_shape": [2, 2]}
    listed = message("Variable", variable_name="e/part_1:0", save_slice_info_def=place)
    escaped = "".join(f"\\{byte:03o}" for byte in listed.SerializeToString())
    model = load(
        variable("e/part_1", 2, 2),
        node("y", "ReadVariableOp", "e/part_1"),
        signature({}, {"y": "y:0"}),
        f'collection_def {{ key: "variables" value {{ bytes_list {{ value: "{escaped}" }} }} }}',
        variables={"e": [np.float32([[0, 1]]), np.float32([[2, 3], [4, 5]])]},
    )
    assert plain(model()) == {"y": [[2, 3], [4, 5]]}


def test_a_table_may_be_anonymous(load):
    model = load(
        table("t", values=STRING, op="AnonymousHashTable"),
        strings("keys", "a", "b"),
        strings("values", "A", "B"),
        node("fill", "LookupTableImportV2", "t", "keys", "values"),
        placeholder("x", STRING, -1),
        strings("none", "?", scalar=True),
        node("y", "LookupTableFindV2", "t", "x", "none"),
        initialiser("fill"),
        X_TO_Y,
    )
    assert plain(model(["b", "c"])) == {"y": [b"B", b"?"]}


def test_a_generator_moves_on_and_an_unsigned_variable_counts_down(load):
    model = load(
        variable("state", 3, dtype=INT64),
        variable("left", dtype="type: DT_UINT32"),
        tensor("philox", "INT32", "int_val: 1"),
        tensor("one", "UINT32", "uint32_val: 1"),
        placeholder("x", "type: DT_UINT64"),
        node("y", "RngReadAndSkip", "state", "philox", "x"),
        node("spend", "AssignSubVariableOp", "left", "one"),
        node("z", "ReadVariableOp", "left", "^spend"),
        restoring("state", "left"),
        signature({"x": "x:0"}, {"y": "y:0", "z": "z:0"}),
        variables={"state": np.int64([1, 2, 3]), "left": np.uint32(9)},
    )
    assert plain(model(2)) == {"y": [1, 2, 3], "z": 8}
    assert plain(model(1)) == {"y": [513, 2, 3], "z": 7}


@pytest.mark.parametrize("how", ["All", "LogicalAnd", "LogicalNot"])
@pytest.mark.parametrize("is_training", [False, True])
def test_a_branch_does_not_matter_if_a_constant_rules_it_out(load, how, is_training):
    flag = is_training != (how == "LogicalNot")
    operands = {"All": ["both", "axis"], "LogicalAnd": ["fits", "flag"], "LogicalNot": ["flag"]}
    parts = (
        placeholder("x", FLOAT),
        tensor("flag", "BOOL", f"bool_val: {flag}"),
        tensor("axis", "INT32", "int_val: 0"),
        node("fits", "Equal", "x", "x"),
        node("both", "Pack", "fits", "flag"),
        node("test", how, *operands[how]),
        node("y", "If", "test", "x", then_branch=func("train"), else_branch=func("serve")),
        function("train", "x", {"y": "crop:output:0"}, node("crop", "RandomCrop", "x")),
        function("serve", "x", {"y": "x"}),
        X_TO_Y,
    )
    if is_training:
        with pytest.raises(fx.UnimplementedError, match="RandomCrop"):
            load(*parts)
    else:
        assert load(*parts)(2)["y"] == 2


def test_a_users_op_takes_the_place_of_a_batch_function(load):
    @fx.op(name="BatchFunction", inputs=["x: float32[]"], outputs=["own: float32[]"])
    def double(x):
        return 2 * x

    outer = function("outer", "x", {"y": "batch:own:0"}, node("batch", "BatchFunction", "x"))
    assert load(placeholder("x", FLOAT), call("y", "outer", "x"), outer, X_TO_Y)(2)["y"] == 4


def test_a_signature_may_use_any_names_even_those_of_other_nodes(load):
    nodes = placeholder("x", FLOAT), node("y", "Neg", "x"), node("z", "Square", "y")
    model = load(*nodes, signature({"y": "x:0"}, {"z": "y:0", "x:0": "z:0", "é b": "x:0"}))
    assert plain(model(y=3)) == {"z": -3, "x:0": 9, "é b": 3}


def test_a_signature_may_read_its_assets_and_no_other_file(load, tmp_path):
    def reading(path):
        return load(
            variable("path", dtype=STRING),
            placeholder("given", STRING),
            node("init", "AssignVariableOp", "path", "given"),
            node("asset", "ReadVariableOp", "path"),
            strings("suffix", "/../../saved_model.pb", scalar=True),
            node("beside", "StringJoin", "asset", "suffix"),
            strings("outside", __file__, scalar=True),
            strings("climbing", f"{tmp_path.resolve()}/assets/../saved_model.pb", scalar=True),
            placeholder("x", STRING),
            node("y", "ReadFile", path),
            signature({}, {"y": "y:0"}),
            initialiser("init"),
            asset("given", "labels.txt"),
            assets={"labels.txt": b"cat\ndog\0"},
        )

    model = reading("asset")
    (tmp_path / "assets" / "labels.txt").unlink()
    assert plain(model()) == {"y": b"cat\ndog\0"}
    for path in "beside", "outside", "climbing", "x":
        with pytest.raises(fx.UnimplementedError, match="may not read or write files in a step"):
            reading(path)
