"""Register a kernel, test it, calibrate it, and see it win on the shapes where it is faster."""

import tempfile
from pathlib import Path

import numba
import numpy as np

import dispatch as dp


@numba.njit(nogil=True)
def first_true(x, out):
    for row in range(len(x)):
        out[row] = 0
        for column in range(x.shape[1]):
            if x[row, column]:
                out[row] = column
                break


class EarlyExit(dp.Implementation):
    """The argmax of a mask is its first True, so a row need not be read to its end."""

    name, ops = "mine:early-exit", ("argmax",)

    def unsupported(self, problem):
        x = problem.operand("x")
        if (x.dtype, x.ndim, problem.attrs["axis"], problem.result.ndim) != (bool, 2, (1,), 1):
            return "it takes the rows of a bool matrix"

    def terms(self, problem):
        return {"calls": 1, "rows": problem.result.size}

    def build(self, problem):
        return first_true


if __name__ == "__main__":
    dp.register(EarlyExit())
    print(dp.testing.check("mine:early-exit"), "conformance cases passed")
    with tempfile.TemporaryDirectory() as folder:
        problems = [
            f"argmax x=bool:{rows}x{columns} axis=1" for rows in (3, 100, 9000) for columns in (2, 9, 100, 2000)
        ]
        dp.load_model(dp.calibrate(Path(folder, "model.json"), problems=problems, log=Path(folder, "log.jsonl")).path)
    for shape in ((500, 4000), (1, 2), (500_000, 2)):
        print(shape, dp.describe("argmax", np.ones(shape, bool), 1).impl)
