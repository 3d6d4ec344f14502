"""The names that can be forced, and the pytest plugin that runs a user's test on each."""

import re

import pytest

import dispatch as dp

USERS_TESTS = """
import numpy as np, pytest, dispatch as dp

def test_unmarked(dispatch_impl):
    assert dp.describe("relu", np.ones(3, "f4")).impl == dispatch_impl

@pytest.mark.dispatch_ops("linear")
def test_marked(dispatch_impl):
    x = np.ones((3, 3), "i4")
    assert dp.describe("linear", x, x).impl == dispatch_impl and dp.describe("relu", x).impl

def test_without_the_fixture():
    dp.relu(np.ones(3), impl="numba:tiled-serial")
"""


def test_the_names_that_can_be_forced():
    assert {"reference:numpy", "numba:serial", "opencl:direct"} <= set(dp.implementations("zeros"))
    assert set(dp.implementations("relu")) < set(dp.implementations("attention")) < set(dp.implementations())
    for name in dp.implementations():
        dp.force(name)
    with pytest.raises(ValueError, match="softmax"):
        dp.implementations("sofmax")


def test_the_fixture_runs_on_each_and_skips_the_unsupported(python, tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    code = "import sys, pytest; pytest.main(['-v', '-p', 'dispatch.testing.plugin', 'test_mine.py', *sys.argv[1:]])"
    names = ("reference", "numba:tiled-serial", "numba:winograd2-serial")
    output = python(code, *(f"--dispatch-impl={name}" for name in names)).stdout
    assert dict(re.findall(r"::test_(\S+) ([A-Z]{4,})", output)) == {
        "unmarked[reference:numpy]": "PASSED",
        "unmarked[numba:tiled-serial]": "SKIPPED",
        "unmarked[numba:winograd2-serial]": "SKIPPED",
        "marked[reference:numpy]": "PASSED",
        "marked[numba:tiled-serial]": "SKIPPED",
        "without_the_fixture": "FAILED",
    }
