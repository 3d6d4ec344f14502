"""The benchmarks, as far as they can be run without timing anything."""

import csv
import json

import pytest

from benchmarks import suites, summary, worker
from dispatch.eager import text
from dispatch.testing import filling

ROWS = [
    row.problem
    for suite in (suites.memory, suites.compute, suites.layers)
    for row in suite("", 0)
    if row.part == "listed"
]
NOT_IN_NUMPY = ("conv", "attention", "interpolate")


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("peer", ["NumPy", "PyTorch"])
def test_a_peer_computes_the_smallest_row_of_each_op(peer, request):
    """A peer that fails on a row leaves that row's ratio too high."""
    if peer == "PyTorch":
        request.getfixturevalue("torch")
    problems = [text.parse(row).describe("reference").problem for row in ROWS]
    by_size = sorted(zip(ROWS, problems, strict=True), key=lambda pair: -sum(desc.size for desc in pair[1].tensors))
    smallest = {problem.op: row for row, problem in by_size if peer != "NumPy" or not row.startswith(NOT_IN_NUMPY)}
    for row in smallest.values():
        call = text.parse(row)
        expected = worker._sample(call.bound(filling.filled(call), "reference")())
        assert worker._agrees(worker.Contender(peer, False).calls(row)[0](), expected), row


def test_the_summary_of_a_run(tmp_path, capsys):
    times = {worker.OURS: {"impl": "numba:serial", "seconds": 0.002}, "NumPy": {"seconds": 0.003}}
    row = {"part": "listed", "family": "matmul", "problem": "matmul a=f32:100x200 b=f32:200x300", "times": times}
    (tmp_path / "run.json").write_text(json.dumps({"rows": [row]}))
    summary.write(tmp_path / "run")
    assert "| matmul | 1 | 1.50x |" in capsys.readouterr().out
    assert next(csv.DictReader((tmp_path / "run.csv").read_text().splitlines()))["GFLOP/s"] == "6"
