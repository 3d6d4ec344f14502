"""The peers of the benchmarks. One that fails on a row would leave that row's ratio too high."""

import pytest

from benchmarks import suites, worker
from dispatch.eager import text
from dispatch.testing import filling

ROWS = [row.problem for suite in (suites.memory, suites.compute) for row in suite("", 0) if row.part == "listed"]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("peer", ["NumPy", "PyTorch"])
def test_a_peer_computes_the_smallest_row_of_each_op(peer, request):
    if peer == "PyTorch":
        request.getfixturevalue("torch")
    problems = [text.parse(row).describe("reference").problem for row in ROWS]
    by_size = sorted(zip(ROWS, problems, strict=True), key=lambda pair: -sum(desc.size for desc in pair[1].tensors))
    smallest = {problem.op: row for row, problem in by_size if (peer, problem.op) != ("NumPy", "conv2d")}
    for row in smallest.values():
        call = text.parse(row)
        expected = worker._sample(call.bound(filling.filled(call), "reference")())
        assert worker._agrees(worker.Contender(peer, False).calls(row)[0](), expected), row
