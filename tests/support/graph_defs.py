"""Writing GraphDefs as text, briefly. An attr is given as the text of its value."""

from google.protobuf import text_format

from flowexec.formats.graph_def.schema import message

FLOAT, INT, BOOL = (f"type: DT_{name}" for name in ("FLOAT", "INT32", "BOOL"))


def node(name, op, *inputs, **attrs):
    fields = [f'name: "{name}"', f'op: "{op}"', *(f'input: "{x}"' for x in inputs)]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
    return f"node {{ {' '.join(fields)} }}\n"


def dims(*sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


def placeholder(name, dtype=FLOAT, *sizes):
    return node(name, "Placeholder", dtype=dtype, shape=f"shape {{ {dims(*sizes)} }}")


def tensor(name, dtype, values, *sizes, after=()):
    value = f"tensor {{ dtype: DT_{dtype} tensor_shape {{ {dims(*sizes)} }} {values} }}"
    return node(name, "Const", *after, dtype=f"type: DT_{dtype}", value=value)


def const(name, value, *after):
    dtype, field = ("FLOAT", "float_val") if isinstance(value, float) else ("INT32", "int_val")
    sizes = [len(value)] if isinstance(value, list) else []
    return tensor(name, dtype, f"{field}: {value}", *sizes, after=after)


def func(name, attrs=""):
    return f'func {{ name: "{name}" {attrs} }}'


def function(name, parameters, results, *nodes, effects=()):
    """`results` maps the names of its outputs to tensors."""
    arguments = [f'input_arg {{ name: "{x}" }}' for x in parameters]
    arguments += [f'output_arg {{ name: "{x}" }}' for x in results]
    body = [text.replace("node {", "node_def {", 1) for text in nodes]
    body += [f'ret {{ key: "{key}" value: "{value}" }}' for key, value in results.items()]
    body += [f'control_ret {{ key: "{x}" value: "{x}" }}' for x in effects]
    return f'function {{ signature {{ name: "{name}" {" ".join(arguments)} }} {" ".join(body)} }}\n'


def text_graph(*parts, producer=1000):
    functions = [part for part in parts if part.startswith("function")]
    nodes = [part for part in parts if not part.startswith("function")]
    library = f"library {{ {''.join(functions)} }}\n"
    return f"{''.join(nodes)}{library}versions {{ producer: {producer} }}\n".encode()


def binary(text):
    return text_format.Parse(text.decode(), message("Graph")).SerializeToString(deterministic=True)


def old_loop(name, initial, test, results, *body, constants=(), after=()):
    """A loop frame. Variable i is `name/i` in its condition, `name/in{i}` in its body, and
    `name/out{i}` after it. Constant i is `name/const{i}`."""
    frame = {"frame_name": f's: "{name}"'}
    nodes = [node(f"{name}/test", "LoopCond", test), *body]
    for i, (first, result) in enumerate(zip(initial, results, strict=True)):
        nodes += [
            node(f"{name}/enter{i}", "Enter", first, *after, **frame),
            node(f"{name}/{i}", "Merge", f"{name}/enter{i}", f"{name}/next{i}"),
            node(f"{name}/switch{i}", "Switch", f"{name}/{i}", f"{name}/test"),
            node(f"{name}/in{i}", "Identity", f"{name}/switch{i}:1"),
            node(f"{name}/next{i}", "NextIteration", result),
            node(f"{name}/out{i}", "Exit", f"{name}/switch{i}"),
        ]
    for i, value in enumerate(constants):
        nodes.append(node(f"{name}/const{i}", "Enter", value, is_constant="b: true", **frame))
    return "".join(nodes)


# Running sums of the rows of `x`, through TensorArrays, with the sign flipped if `flip`.
RUNNING_SUMS = text_graph(
    placeholder("x", FLOAT, -1, 2),
    placeholder("flip", BOOL),
    const("zero", 0),
    const("one", 1),
    tensor("start", "FLOAT", "", 2),
    node("shape", "Shape", "x"),
    node("sizes", "Unpack", "shape", num="i: 2"),
    node("indices", "Range", "zero", "sizes", "one"),
    node("rows", "TensorArrayV3", "sizes", dtype=FLOAT),
    node("filled", "TensorArrayScatterV3", "rows", "indices", "x", "rows:1"),
    node("sums", "TensorArrayV3", "sizes", dtype=FLOAT),
    old_loop(
        "w",
        ["zero", "start", "sums:1"],
        "w/less",
        ["w/step", "w/total", "w/write"],
        node("w/less", "Less", "w/0", "w/const0"),
        const("w/one", 1, "^w/in0"),
        node("w/step", "AddV2", "w/in0", "w/one"),
        node("w/row", "TensorArrayReadV3", "w/const1", "w/in0", "w/const2", dtype=FLOAT),
        node("w/if", "Switch", "w/row", "w/const4"),
        node("w/negated", "Neg", "w/if:1"),
        node("w/signed", "Merge", "w/if", "w/negated"),
        node("w/total", "AddV2", "w/in1", "w/signed", T=FLOAT),
        node("w/write", "TensorArrayWriteV3", "w/const3", "w/in0", "w/total", "w/in2"),
        constants=["sizes", "rows", "filled", "sums", "flip"],
    ),
    node("count", "TensorArraySizeV3", "sums", "w/out2"),
    node(
        "y",
        "TensorArrayGatherV3",
        "sums",
        "indices",
        "w/out2",
        dtype=FLOAT,
        element_shape=f"shape {{ {dims(2)} }}",
    ),
    node("flat", "TensorArrayConcatV3", "sums", "w/out2", dtype=FLOAT),
)

# `x` doubled `n` times, or else negated, through functions.
DOUBLING = text_graph(
    placeholder("x", FLOAT, -1),
    placeholder("n", INT),
    node("y", "StatelessIf", "n", "n", "x", then_branch=func("repeat"), else_branch=func("neg")),
    function("neg", "nx", {"y": "neg:y:0"}, node("neg", "Neg", "x")),
    function(
        "repeat",
        "nx",
        {"y": "loop:output:1"},
        node("loop", "While", "n", "x", cond=func("test"), body=func("step")),
    ),
    function("test", "nx", {"go": "n"}),
    function(
        "step",
        "nx",
        {"m": "less:z:0", "y": "call:output:0"},
        const("one", 1),
        node("less", "Sub", "n", "one:output:0"),
        node("call", "PartitionedCall", "x", f=func("twice")),
    ),
    function("twice", "x", {"y": "sum:z:0"}, node("sum", "AddV2", "x", "x")),
)
