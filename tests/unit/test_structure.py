"""What holds the code's shape, besides the layers that `lint-imports` checks."""

import re
import tomllib
from importlib.metadata import version

import pytest
from conftest import ROOT
from packaging.requirements import Requirement

from dispatch.core.op import BUILT_ON, FUNCTIONS, OPS
from dispatch.impls.lowering.table import LOWERINGS
from dispatch.impls.reference import backend

SOURCES = [path for name in ("dispatch", "impls", "heuristics") for path in (ROOT / name).rglob("*.py")]


def test_every_op_has_a_function_a_reference_and_a_lowering():
    assert OPS.keys() | BUILT_ON.keys() == FUNCTIONS.keys() and set(BUILT_ON.values()) <= OPS.keys()
    assert {op.name for op in OPS.values()} == backend.FUNCTIONS.keys() == LOWERINGS.keys()


def test_private_interfaces_are_used_in_one_module_each():
    private = re.compile(r"numba\.core|pyopencl\._|\b(cl|kernel|numba)\._[a-z]")
    assert {path.relative_to(ROOT).as_posix() for path in SOURCES if private.search(path.read_text())} == {
        "impls/numba/internals.py",
        "impls/opencl/runtime/internals.py",
    }


@pytest.mark.parametrize("package", ["numba", "llvmlite", "pyopencl"])
def test_their_packages_have_a_ceiling_that_this_run_is_under(package):
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = [own.specifier for own in map(Requirement, lines) if own.name == package]
    assert any(bound.operator == "<" for bound in allowed)
    assert version(package) in allowed


def test_generic_code_names_no_op_and_no_operand():
    names = {*OPS, *(operand for op in OPS.values() for operand in op.operands)} - {
        "b"
    }  # Also NumPy's letter for bool.
    quoted = re.compile(r'(==|!=|\bin) [(\[]?"(' + "|".join(names) + ')"')
    generic = [path for path in SOURCES if path.parent.name in ("core", "eager", "selection", "testing")]
    assert generic and not [(path.name, found[0]) for path in generic if (found := quoted.search(path.read_text()))]
