"""Real tensors of more than 2**31 elements on the CPU, checked to the last row: python -m benchmarks.large

It needs 10 GB of memory.
"""

import numpy as np

import dispatch as dp

ROWS, COLUMNS = 2**19 + 3, 4099

if __name__ == "__main__":
    x = np.empty((ROWS, COLUMNS), np.int8)
    x[:] = np.arange(COLUMNS) % 7
    x[-1, -1] = 99
    assert dp.argmax(x) == x.size - 1 > 2**31
    assert dp.sum(x) == ROWS * int(x[0].sum()) + 99 - int(x[0, -1])
    assert dp.max(x, 0)[-1] == 99
    y = dp.layer_norm(x, dtype="float16", post="relu")
    np.testing.assert_allclose(y[-2:], dp.layer_norm(x[-2:], post="relu", impl="reference"), atol=2e-2)
    np.testing.assert_array_equal(dp.transpose(x, dtype="int8")[-1, -2:], x[-2:, -1])
    print(f"right to the last of {x.size:,} elements")
