import flowexec as fx


async def test_a_function_with_inlined_calls_runs_on_a_cluster(client):
    @fx.function(inputs=["x: float32[n]", "y: float32[n]"])
    def inner(x, y):
        return fx.cond(x[0] > 0, lambda: x * [1, 2] + y, lambda: x * [0, 0])

    @fx.function(inputs=["x: float32[a]", "y: float32[b]"])
    def outer(x, y=(1, 1)):
        return fx.map_fn(lambda k: inner(x * k, inner(x, y)), fx.ones([1]))

    async with outer.with_options(cluster=client) as remote:
        assert [y.tolist() async for y in remote.map_async([{"x": [1, 1]}])] == [[[3, 5]]]
        remote.warm_up(a=2)
        assert remote([1, 1], y=[0, 0]).tolist() == [[2, 4]]
