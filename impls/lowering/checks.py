"""Checking an operand's values in a kernel, so that a schedule needs no Python for it."""

import numpy as np

from dispatch.core.desc import TensorDesc
from dispatch.core.dtypes import I64
from dispatch.core.rules import Range
from dispatch.core.schedule import FLAG
from dispatch.impls.ir.expr import cast
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.lowered import Launches, Views, memoised
from dispatch.impls.lowering.views import View, constant_view


@memoised
def _program(given: np.dtype, converted: np.dtype) -> Program:
    program = Program()
    program.stores_elements = False
    value = cast(cast(program.load(0, given), converted), I64)
    outside = (value < program.index("low", I64)) | (value > program.index("high", I64))
    program.store("flag", program.stage().fold("max", cast(outside, I64)))
    return program


def range_check(desc: TensorDesc, allowed: Range) -> Launches | None:
    """A launch that sets the flag if buffer 0 holds a value outside the range, where int64 can tell."""
    converted = desc.dtype if allowed.dtype is None else allowed.dtype
    if desc.blocking or not desc.size or not (np.can_cast(desc.dtype, I64) and np.can_cast(converted, I64)):
        return None
    launches, rank = Launches((desc,)), desc.ndim
    views: Views = {
        0: launches.operand(0),
        "low": constant_view(int(max(allowed.low, -(2**63))), rank),
        "high": constant_view(int(min(allowed.high, 2**63 - 1)), rank),
        "flag": View(FLAG, 0, (0,) * rank),
    }
    launches.launch(_program(desc.dtype, converted), desc.shape, views, range(rank))
    return launches
