import numpy as np

import flowexec as fx


def test_emitted_values_come_to_the_host(on_gpu, cupy):
    x = fx.placeholder("float32", [3])
    with fx.device("GPU"):
        _, y = fx.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, fx.emit(y * 2)), (0, x))
        function = on_gpu.compile(y + 1, [x], to_host=False)
    for feed in (np.ones(3, np.float32), cupy.asarray(np.ones(3, np.float32))):
        values = function.stream(feed)
        assert [(type(x), x[0]) for x in values] == [
            (np.ndarray, 2),
            (np.ndarray, 4),
            (np.ndarray, 8),
        ]
        assert cupy.asnumpy(values.result).tolist() == [9, 9, 9]
        assert cupy.asnumpy(function(feed)).tolist() == [9, 9, 9]
