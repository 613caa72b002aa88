import pytest

import flowexec as fx


async def test_a_function_that_emits_can_be_called_on_a_cluster_but_not_streamed(client):
    f = fx.function(lambda x: fx.emit({"x": x})["x"] + 1, inputs=["x: int32[]"])
    async with f.with_options(cluster=client) as remote:
        remote.warm_up()
        assert await remote.run_async(1) == 2
        with pytest.raises(fx.UnimplementedError, match="cannot come back from a cluster"):
            await anext(remote.stream_async(1))


async def test_a_wide_stream_waits_for_room_on_a_cluster(client):
    f = fx.function(lambda x: x + 1, inputs=["x: int32[]"])
    async with f.with_options(cluster=client, max_steps=1, max_queued=0) as remote:
        assert [x async for x in remote.map_async(range(5))] == [1, 2, 3, 4, 5]
