"""Resources and overrides."""

from unittest import mock

import numpy as np
import pytest

import flowexec as fx


@fx.op(inputs=["ids: int64[n]"], outputs=["rows: float32[n]"])
async def lookup(ids, *, scale: float = 1.0):
    return ids * scale


def table(value):
    @fx.op(outputs=["y: int32[]"])
    def read():
        return value

    return read


def sync_fake(ids, *, scale):
    return -ids * scale


async def async_fake(ids):
    return ids * -2.0


@fx.op(inputs=["ids: int64[n]"], outputs=["rows: float32[n]"])
def op_fake(ids):
    return ids * -2.0


class ClassFake(fx.OpKernel):
    def compute(self, ctx):
        ctx.set_output(0, ctx.input(0).astype("float32") * -2)


@pytest.mark.parametrize(
    "fake", [sync_fake, async_fake, op_fake, ClassFake, mock.AsyncMock(return_value=[-2, -4])]
)
@pytest.mark.parametrize("key", [lookup, lookup._def.name])
async def test_an_override_serves_its_own_session_alone(graph, session, start, key, fake):
    rows = lookup([1, 2], scale=2.0)
    with fx.Session(graph, overrides={key: fake}) as faked:
        assert (await start(faked, rows)).tolist() == [-2, -4]
    assert (await start(session, rows)).tolist() == [2, 4]


def test_an_override_reaches_into_subgraphs(graph):
    rows = fx.map_fn(lambda ids: lookup(ids), fx.constant([[1], [2]], "int64"))
    with fx.Session(graph, overrides={lookup: async_fake}) as session:
        assert session.run(rows).tolist() == [[-2], [-4]]


def test_a_built_in_op_and_one_with_no_kernel_can_be_overridden(graph):
    bare = fx.register_op("HasNoKernel", inputs=["x: float32"], outputs=["y: float32"])
    y = bare(fx.tanh(fx.constant(0.0))) + 1
    with fx.Session(graph, overrides={"Tanh": lambda x: x + 3, bare: lambda x: x * 2}) as session:
        assert session.compile(y)() == 7


def test_closures_of_one_function_are_overridden_apart(graph):
    users, items = table(1), table(2)
    fetches = [users(), items()]
    with fx.Session(graph, overrides={users: lambda: 10}) as session:
        assert session.run(fetches) == [10, 2]


def test_an_op_defined_again_overrides_the_nodes_of_the_old_one(graph):
    y = table(1)()
    with fx.Session(graph, overrides={table(2): lambda: 10}) as session:
        assert session.run(y) == 10


def test_an_override_is_held_to_the_ops_shapes(graph):
    rows = lookup([1, 2], name="rows")
    with (
        fx.Session(graph, overrides={lookup: lambda ids: np.zeros(3)}) as session,
        pytest.raises(fx.InternalError, match=r"node 'rows'.*\[3\] does not fit \[2\]"),
    ):
        session.run(rows)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([lookup], "overrides is a dict"),
        ({lookup.fn: sync_fake}, "cannot override <function"),
        ({"Tanhh": sync_fake}, "did you mean 'Tanh'"),
        ({"While": sync_fake}, "part of the engine"),
        ({lookup: 3}, "override of op .*lookup: 3 is no function"),
        ({lookup: lambda: 0}, r"cannot take the inputs \['ids'\]"),
        ({lookup: lambda ids, *, size: 0}, "no attr 'size'"),
        ({lookup: dict}, "not a subclass of fx.OpKernel"),
    ],
)
def test_a_bad_override_is_refused_where_it_is_written(graph, overrides, message):
    with pytest.raises(fx.OpError, match=message):
        fx.Session(graph, overrides=overrides)


async def test_resources_reach_kernels_and_cannot_be_changed_by_them(graph, start):
    @fx.op(outputs=["y: int32[]"])
    async def count():
        resources = fx.current_context().resources
        with pytest.raises(TypeError):
            resources["db"] = None
        return len(resources["db"])

    with fx.Session(graph, resources={"db": [1, 2]}) as session:
        assert await start(session, count()) == 2


def test_resources_must_be_a_mapping(graph):
    with pytest.raises(fx.InvalidArgumentError, match="resources is a dict"):
        fx.Session(graph, resources=["db"])
