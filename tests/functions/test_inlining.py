"""A call with tensors adds the function's nodes to the caller's graph."""

import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.random_graphs import RandomGraph


@fx.function(inputs=["x: float32[n]", "y: float32[n]"])
def first_doubled(x, y=(1, 1)):
    return x * 2


@fx.function(inputs=["x: float32[n]"])
def positives(x):
    found = fx.argwhere(x > 0, name="found")
    kept = fx.ensure_shape(x[x > 0], ["kept"])
    _, doubled = fx.while_loop(lambda i, v: i < 2, lambda i, v: (i + 1, v * 2), (0, kept))
    return doubled, found


@fx.function(inputs=["x: float32[rows, seq]"])
def padded(x):
    return fx.batched(lambda x: x + 1, [x], max_size=2, max_wait=60, pad={"seq": 0})


@fx.op(inputs=["k: int32[]"], outputs=["ones: float32[m]"])
async def ones(k):
    return np.ones(k)


def vector(shape=(None,), name=None):
    return fx.placeholder("float32", shape, name=name)


def reloaded(graph, tmp_path):
    graph.save(tmp_path / "graph.pb")
    return fx.load(tmp_path / "graph.pb")


def test_each_call_has_a_scope_and_shapes_of_its_own(graph, session):
    f = fx.function(inputs=["x: float32[n, m]"])(lambda x: {"flat": fx.reshape(x, [-1], name="r")})
    a, b = vector([3, 2]), vector(["m", "n"])
    with fx.name_scope("outer"):
        results = [f(a)["flat"], f(x=b)["flat"]]
    assert [x.name for x in results] == ["outer/lambda/r:0", "outer/lambda_1/r:0"]
    assert [str(x.shape) for x in results] == ["[6]", "[m*n]"]
    assert "EnsureShape" not in {node.op for node in graph.nodes}
    flat = session.run(results, {a: np.ones((3, 2)), b: np.ones((5, 1))})
    assert [x.shape for x in flat] == [(6,), (5,)]
    assert f._preparation.runtime is None


@pytest.mark.filterwarnings("error")
def test_the_nodes_that_a_call_adds_can_be_fetched_by_name_with_no_warning(session):
    f = fx.function(inputs=["inputs: float32[n]", "y: float32[n]"])(
        lambda inputs, y: (fx.identity(inputs + y, name="result"), inputs - y)
    )
    x, y = vector(), vector()
    names = [result.name for result in f(x, y)]
    assert session.run([*names, "lambda/result"], {x: [3], y: [1]}) == [[4], [2], [4]]
    assert session.run("lambda/inputs", {x: [3], y: [1]}) == [3]


def test_plain_values_lists_of_tensors_and_defaults_mix():
    @fx.function(inputs=["a: int64[2, 2]", "b: int64[]", "c: int64[]", "tag: string[]"])
    def f(a, b, c=100, tag="tea"):
        return a * b + c, tag, None

    with fx.Graph() as graph:
        t = fx.constant(3, "int64")
    results = [
        f([[1, t], [2, 2]], 2),
        f(np.eye(2, dtype=int), b=t, c=0, tag="x"),
    ]  # Outside `with`.
    assert [x[2] for x in results] == [None, None]
    values = fx.Session(graph).run([x[:2] for x in results])
    assert [[x.tolist() for x in pair] for pair in values] == [
        [[[102, 106], [104, 104]], "tea"],
        [[[3, 0], [0, 3]], "x"],
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (lambda: [fx.ones([2], "float64")], r"'x' must be float32\[n\], but is float64\[2\]"),
        (lambda: [vector([2, 2])], r"'x' must be float32\[n\], but is float32\[2, 2\]"),
        (lambda: [vector([3])], r"'y' must be float32\[n\], but is float32\[2\], where n is 3"),
        (lambda: [vector(["a"]), vector(["a+1"])], "where n is a"),
        (lambda: [vector(), "text"], "input 'y': expected float32"),
        (lambda: [vector(), 1, 2], "by position"),
    ],
)
def test_arguments_that_cannot_fit_are_refused_and_add_nothing(graph, arguments, complaint):
    given = arguments()
    before = graph.nodes
    with pytest.raises(fx.InvalidArgumentError, match=complaint) as caught:
        first_doubled(*given)
    assert "first_doubled(*given)" in str(caught.value)
    assert graph.nodes == before


def test_a_named_size_may_be_an_argument(session):
    head = fx.function(inputs=["x: float32[n, 2]", "k: int32[]"])(lambda x, k: x[:k])
    zeros = fx.function(inputs=["shape: int64[2]"])(lambda shape: fx.zeros(shape))
    half = fx.function(inputs=["k: float32[]"])(lambda k: k / 2)
    x = vector(["a", 2])
    a = x.shape[0]
    results = [head(x, a // 2), zeros(x.shape), zeros(shape=[3, a + 1]), half(a)]
    assert [str(y.shape) for y in results] == ["[a//2, 2]", "[a, 2]", "[3, a+1]", "[]"]
    values = session.run(results, {x: np.ones((5, 2))})
    assert ([y.shape for y in values], values[-1]) == ([(2, 2), (5, 2), (3, 6), ()], 2.5)


def test_a_tensor_of_another_graph_is_refused(graph):
    with fx.Graph():
        other = vector()
    with pytest.raises(fx.InvalidArgumentError, match=r"input 'y'.*another graph"):
        first_doubled(vector(), other)


@pytest.mark.parametrize("shapes", [(["a"], ["b"]), ([None], [None]), (None, [None]), ([2], None)])
def test_equal_names_are_enforced_in_the_run_even_for_an_unused_input(session, shapes):
    x, y = map(vector, shapes)
    result = first_doubled(x, y)
    assert session.run(result, {x: [1, 2], y: [0, 0]}).tolist() == [2, 4]
    with pytest.raises(
        fx.InvalidArgumentError, match=r"node 'first_doubled/y'.* \[1\] do(es)? not"
    ):
        session.run(result, {x: [1, 2], y: [0]})


@pytest.mark.parametrize(
    ("own", "given", "fits", "breaks"),
    [("2*n", "a", 4, 3), ("n+1", "a", 1, 0), ("min(n, 3)", "a", 3, 4), ("2*n+1", "4*a+3", 7, 5)],
)
def test_a_spec_with_an_expression_keeps_the_callers_size(session, own, given, fits, breaks):
    f = fx.function(inputs=[f"x: float32[{own}, n2]"])(lambda x: x * 2)
    x = vector([given, None])
    result = f(x)
    assert str(result.shape[0]) == given
    assert session.run(result, {x: np.ones((fits, 1))}).tolist() == [[2]] * fits
    with pytest.raises(fx.InvalidArgumentError):
        session.run(result, {x: np.ones((breaks, 1))})


def test_expressions_in_one_name_are_held_to_each_other_at_once(graph):
    f = fx.function(inputs=["x: float32[2*n]", "y: float32[n+1]"])(lambda x, y: y)
    f(vector(["2*a"]), vector(["a+1"]))
    assert "EnsureShape" not in {node.op for node in graph.nodes}
    with pytest.raises(fx.InvalidArgumentError, match=r"input 'y'.* where n\+1 is 3"):
        f(vector([4]), vector([4]))


def test_sizes_that_depend_on_data_are_enforced_too(session):
    x, k = vector(), fx.placeholder("int32", [])
    result = first_doubled(ones(k), x[x > 0]), first_doubled(x[x > 0], x[x > 1])
    assert session.run(result, {x: [2, 0], k: 1}) == ([2], [4])
    for fetch in result:
        with pytest.raises(fx.InvalidArgumentError, match="does not fit"):
            session.run(fetch, {x: [2, 1], k: 1})


def test_nothing_has_an_effect_unless_all_the_inputs_fit(session):
    f = fx.function(inputs=["x: float32[n]", "y: float32[n]"])(
        lambda x, y: fx.Variable(0.0).assign_add(1)
    )
    x, k = vector(), fx.placeholder("int32", [])
    count = f(x, ones(k))
    with pytest.raises(fx.InvalidArgumentError):
        session.run(count, {x: [1], k: 2})
    assert session.run(count, {x: [1], k: 1}) == 1


def test_the_functions_names_are_local_to_each_call(graph, tmp_path):
    taken = vector(["n"], "n"), vector(["kept"], "kept")
    x, y = vector(name="x"), vector(name="y")
    results = [positives(x), positives(y)]
    assert [str(found.shape) for _, found in results] == [
        "[positives/found.n, 1]",
        "[positives_1/found.n, 1]",
    ]
    loaded = reloaded(graph, tmp_path)
    with loaded:
        names = [x.name for x, _ in [*results, positives(loaded.tensor("n"))]]
    feeds = {"x": [1, -1], "y": [1, 2, 3], taken[0].name: [1] * 4, taken[1].name: [1] * 5}
    values = fx.Session(loaded).run(names, feeds)
    assert [x.tolist() for x in values] == [[4], [4, 8, 12], [4] * 4]


def test_it_works_in_every_kind_of_body(session):
    x = vector(["n", 2])

    def total(row):
        return fx.sum(positives(row)[0])

    def grow(i, v):
        return i + 1, fx.concat([v, positives(v)[0]], 0)

    results = [
        fx.map_fn(total, x),
        fx.cond(x[0, 0] > 0, lambda: total(x[1]), lambda: 0.0),
        fx.while_loop(lambda i, v: i < 2, grow, (0, x[0]), [[], [None]])[1],
        fx.batched(lambda x: first_doubled(x[:, 0], x[:, 1]), [x], max_wait=0),
    ]
    values = session.run(results, {x: [[1, -1], [2, 3]]})
    assert [x.tolist() for x in values] == [[4, 20], 20, [1, -1, 4, 4, 16], [2, 4]]


def test_a_loop_keeps_its_invariants(session):
    @fx.function(inputs=["x: float32[n]", "times: int32[]"])
    def repeated(x, times):
        def body(i, v, same):
            return i + 1, fx.concat([v, x], 0), same + 1

        return fx.while_loop(lambda i, *_: i < times, body, (0, x, x), [[], ["k"], ["n"]])[1:]

    short, long = repeated(fx.ones([2]), 1), repeated(fx.ones([3]), 2)
    assert [str(x.shape) for x in (*short, *long)] == [
        "[repeated/k]",
        "[2]",
        "[repeated_1/k]",
        "[3]",
    ]
    assert [len(x) for x in session.run([*short, *long])] == [4, 2, 9, 3]


def test_a_branch_that_is_meant_for_other_sizes_fails_only_if_it_runs(session):
    @fx.function(inputs=["x: float32[n]", "square: bool[]"])
    def f(x, square):
        return fx.cond(square, lambda: fx.sum(fx.reshape(x, [2, 2]), 0)[0], lambda: fx.sum(x))

    square = fx.placeholder("bool", [])
    result = f(fx.ones([3]), square)
    assert session.run(result, {square: False}) == 3
    with pytest.raises(fx.InvalidArgumentError, match="f/If/then/Reshape"):
        session.run(result, {square: True})


def test_so_does_control_flow_inside_such_a_branch(session):
    @fx.function(inputs=["x: float32[n]", "y: float32[m]", "paired: bool[]"])
    def f(x, y, paired):
        return fx.cond(paired, lambda: fx.map_fn(fx.add, (x, y)).sum(), lambda: x.sum())

    paired = fx.placeholder("bool", [])
    result = f(fx.ones([3]), fx.ones([2]), paired)
    assert session.run(result, {paired: False}) == 3
    with pytest.raises(fx.InvalidArgumentError, match="f/If/then/MapRows"):
        session.run(result, {paired: True})


@pytest.mark.parametrize("shape", [["a", "b"], [None, None], ["a", "2*b"], [1, "seq"], None])
async def test_a_padded_batch_still_joins_calls(graph, tmp_path, shape):
    x = vector(shape, "x")
    name = padded(x).name
    for each in (graph, reloaded(graph, tmp_path)):
        async with fx.Session(each) as s:
            steps = [s.run_async(name, {"x": np.zeros((1, length))}) for length in (2, 4)]
            assert [x.tolist() for x in await asyncio.gather(*steps)] == [[[1] * 2], [[1] * 4]]
            assert s.stats()["batch_sizes"] == {2: 1}


@pytest.mark.parametrize("shape", [["a", "a"], [2, 2]])
def test_a_batch_takes_sizes_that_the_caller_has_made_equal_or_fixed(session, shape):
    x = vector(shape)
    result = padded(x)
    assert result.shape == shape
    assert session.run(result, {x: np.eye(2)}).tolist() == [[2, 1], [1, 2]]


@pytest.mark.parametrize("rows", ["?", "n", "n//2"])
def test_a_batch_may_be_given_one_tensor_both_to_join_and_to_use_whole(session, rows):
    @fx.function(inputs=[f"x: float32[{rows}, 2]", "table: float32[?, 2]"])
    def f(x, table):
        return fx.batched(lambda x: x + table.sum(axis=0), [x], max_wait=0)

    x = vector(["a", 2])
    assert session.run(f(x, x), {x: np.eye(2)}).tolist() == [[2, 1], [1, 2]]


def test_calls_share_weights_in_memory_and_in_a_file(graph, tmp_path):
    weights = np.eye(200, dtype="float32")

    @fx.function(inputs=["x: float32[n, 200]"])
    def layer(x):
        return fx.cond(x[0, 0] > 0, lambda: x @ weights, lambda: x)

    twice = fx.function(inputs=["x: float32[n, 200]"])(lambda x: layer(layer(x)))
    x = vector([1, 200], "x")
    y = fx.while_loop(lambda v: v[0, 0] < 3, lambda v: twice(v) + 1, layer(x))
    y = fx.identity(twice(y), name="y")
    (kept,) = [
        node for node in graph.nodes if node.op == "Const" and node.outputs[0].shape.rank == 2
    ]
    (original,) = [x for x in layer.graph.node("If").attrs["then_branch"].nodes if x.op == "Const"]
    assert np.shares_memory(kept.attrs["value"], original.attrs["value"])
    assert fx.Session(reloaded(graph, tmp_path)).run("y", {"x": np.ones((1, 200))})[0, 0] == 3
    assert (tmp_path / "graph.pb").stat().st_size < 1.5 * weights.nbytes


def counter():
    @fx.function(inputs=["x: int32[]"])
    def count(x):
        return fx.Variable(0, name="total").assign_add(x)

    return count


def test_calls_share_a_variable_and_other_functions_keep_theirs(session, tmp_path):
    a, b, one = counter(), counter(), fx.constant(1)
    inside = fx.cond(one > 0, lambda: a(one), lambda: 0)
    nested = fx.function(inputs=["x: int32[]"])(lambda x: a.with_options()(x))
    assert [session.run(x) for x in (inside, a(one), b(one), nested(one))] == [1, 2, 1, 3]
    assert a(5) == 5
    session.save_variables(tmp_path / "state.zip")


def test_a_function_from_compile_is_cut_at_its_inputs_and_uses_its_graphs_variables(session):
    total, x = fx.Variable(0.0), vector(["a", "b"])
    flat = fx.reshape(x, [-1])
    f = session.compile([flat + 1, total.assign_add(fx.sum(flat)).node], [flat])
    f([1, 2])
    y, node = f(fx.ones([4]))
    assert (y.shape, type(node)) == ([4], fx.Node)
    assert session.run(y).tolist() == [2] * 4
    assert session.run(total.read()) == 7


def test_a_failure_deep_inside_names_both_lines_and_adds_nothing(graph, session):
    @fx.function(inputs=["x: float32[n]"])
    def f(x):
        scaled = x * fx.Variable(2.0).read()
        return fx.reshape(scaled, [2, 2], name="square")

    good, bad = fx.ones([4]), fx.ones([3])

    def branch():
        before = graph.nodes
        with pytest.raises(fx.InvalidArgumentError, match="If/then/f/square") as caught:
            f(bad)
        assert "return fx.reshape(scaled" in str(caught.value)
        assert str(caught.value).endswith("f(bad)")
        assert graph.nodes == before
        return f(good)

    result = fx.cond(True, branch, lambda: fx.zeros([2, 2]))
    assert session.run(result).tolist() == [[2, 2], [2, 2]]
    x = vector()
    with pytest.raises(fx.InvalidArgumentError, match=r"return fx\.reshape\(scaled"):
        session.run(f(x), {x: [1]})


def test_nodes_keep_their_devices_and_take_the_callers_blocks(graph, session):
    @fx.function(inputs=["x: float32[n]"])
    def f(x):
        with fx.device("CPU"):
            pinned = -x
        return pinned, x + 1, x

    x, seen = fx.ones([2]), fx.Variable(0)
    with fx.device("GPU"):
        assert [y.node.device for y in f(x)[:2]] == ["CPU", "GPU"]
    with graph.control_dependencies([seen.assign_add(1)]):
        results = f(x)
    for result in results:
        session.run(result)
    assert session.run(seen.read()) == 3


def test_its_ops_use_the_callers_resources_and_keep_their_policies(graph):
    outages = [ConnectionError()]

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"], retries=1)
    async def add_resource(x):
        if outages:
            raise outages.pop()
        return x + fx.current_context().resources["k"]

    f = fx.function(inputs=["x: int32[]"])(lambda x: add_resource(x))
    with fx.Session(graph, resources={"k": 10}) as s:
        assert s.run(f.with_options(resources={"k": 1})(fx.constant(1))) == 11


@pytest.mark.parametrize("seed", range(25))
def test_a_random_graph_gives_the_same_results_when_it_is_inlined(seed):
    rng = np.random.default_rng(seed)
    made = RandomGraph(rng, 15)
    inputs, values, fetches = list(made._fed), list(made._fed.values()), list(made.samples)
    f = fx.Session(made.graph, optimize=False).compile(fetches, inputs)
    with fx.Graph() as graph:
        calls, feeds = [], {}
        for describe in (list, lambda shape: [f"d{n}" for n in shape], lambda shape: None):
            arguments = [fx.placeholder(x.dtype, describe(x.shape)) for x in values]
            feeds.update(zip(arguments, values, strict=True))
            calls.append(f(*arguments))
    for tensors, results in zip(calls, fx.Session(graph).run(calls, feeds), strict=True):
        for tensor, result, expected in zip(tensors, results, f(*values), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
            tensor.shape.merge(result.shape)
