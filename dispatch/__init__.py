"""Fused tensor ops on numba and OpenCL, chosen by a cost model that is fitted to measurements."""

import importlib
from typing import TYPE_CHECKING, Any

from dispatch import observers
from dispatch.cache import cache_clear, cache_info
from dispatch.core.desc import TensorDesc
from dispatch.core.errors import AllocationError, BuildError, DeviceError, FallbackWarning, FormatError, Unimplemented
from dispatch.core.implementation import Implementation
from dispatch.core.locks import importing as _importing
from dispatch.core.problem import Problem
from dispatch.descriptor import Candidate, Descriptor
from dispatch.devices import synchronize
from dispatch.explain import describe, list_devices
from dispatch.forcing import exclude, force, precision
from dispatch.heuristics.store import load_model
from dispatch.observers import perf_log
from dispatch.ops.activations import (
    bias_add,
    clip,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    mish,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softplus,
    swish,
    tanh,
)
from dispatch.ops.binary import (
    add,
    divide,
    equal,
    floor_divide,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    not_equal,
    pow,
    remainder,
    squared_difference,
    subtract,
    where,
)
from dispatch.ops.linear import avg_pool2d, conv2d, matmul, max_pool2d
from dispatch.ops.movement import astype, concatenate, reorder, reshape, take, transpose
from dispatch.ops.norms import batch_norm, group_norm, instance_norm, layer_norm, log_softmax, rms_norm, softmax
from dispatch.ops.reductions import argmax, argmin, max, mean, min, prod, std, sum, var
from dispatch.ops.unary import (
    abs,
    ceil,
    cos,
    erf,
    exp,
    floor,
    log,
    logical_not,
    negative,
    reciprocal,
    round,
    rsqrt,
    sin,
    sqrt,
    square,
)
from dispatch.primitive import Primitive
from dispatch.registry import get_num_threads, register, set_num_threads
from dispatch.resolve import RESULT
from dispatch.tensor import Tensor, constant, empty, to_device

if TYPE_CHECKING:
    from dispatch import testing
    from dispatch.heuristics.calibration import bench, calibrate, replay, warm
    from dispatch.heuristics.fitting import fit
    from dispatch.heuristics.reporting import report

__version__ = "0.1.0"

#: The tools load SciPy and more, which a program that only calls ops has no use for.
_TOOLS = {"fit": "fitting", "report": "reporting"} | dict.fromkeys(
    ("bench", "calibrate", "replay", "warm"), "calibration"
)


def __getattr__(name: str) -> Any:
    with _importing:
        if name == "testing":
            return importlib.import_module("dispatch.testing")
        if name in _TOOLS:
            return getattr(importlib.import_module(f"dispatch.heuristics.{_TOOLS[name]}"), name)
    raise AttributeError(f"module 'dispatch' has no attribute {name!r}")


observers.start_from_environment()

__all__ = [
    "RESULT",
    "AllocationError",
    "BuildError",
    "Candidate",
    "Descriptor",
    "DeviceError",
    "FallbackWarning",
    "FormatError",
    "Implementation",
    "Primitive",
    "Problem",
    "Tensor",
    "TensorDesc",
    "Unimplemented",
    "abs",
    "add",
    "argmax",
    "argmin",
    "astype",
    "avg_pool2d",
    "batch_norm",
    "bench",
    "bias_add",
    "cache_clear",
    "cache_info",
    "calibrate",
    "ceil",
    "clip",
    "concatenate",
    "constant",
    "conv2d",
    "cos",
    "describe",
    "divide",
    "elu",
    "empty",
    "equal",
    "erf",
    "exclude",
    "exp",
    "fit",
    "floor",
    "floor_divide",
    "force",
    "gelu",
    "get_num_threads",
    "greater",
    "greater_equal",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "instance_norm",
    "layer_norm",
    "leaky_relu",
    "less",
    "less_equal",
    "list_devices",
    "load_model",
    "log",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mish",
    "multiply",
    "negative",
    "not_equal",
    "perf_log",
    "pow",
    "precision",
    "prelu",
    "prod",
    "reciprocal",
    "register",
    "relu",
    "relu6",
    "remainder",
    "reorder",
    "replay",
    "report",
    "reshape",
    "rms_norm",
    "round",
    "rsqrt",
    "set_num_threads",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "squared_difference",
    "std",
    "subtract",
    "sum",
    "swish",
    "synchronize",
    "take",
    "tanh",
    "testing",
    "to_device",
    "transpose",
    "var",
    "warm",
    "where",
]
