"""Fused tensor ops on numba and OpenCL, chosen by a cost model that is fitted to measurements."""

import importlib
from typing import TYPE_CHECKING, Any

from dispatch import ops
from dispatch.core.desc import TensorDesc
from dispatch.core.errors import AllocationError, BuildError, DeviceError, FallbackWarning, FormatError, Unimplemented
from dispatch.core.implementation import Implementation
from dispatch.core.locks import importing as _importing
from dispatch.core.problem import Problem
from dispatch.eager import observers
from dispatch.eager.cache import cache_clear, cache_info
from dispatch.eager.describing import describe
from dispatch.eager.observers import perf_log
from dispatch.eager.primitive import Descriptor, Primitive
from dispatch.eager.requests import RESULT
from dispatch.graph.compiled import Compiled, compile
from dispatch.graph.plan import Plan
from dispatch.heuristics.model.store import load_model
from dispatch.ops import *  # noqa: F403
from dispatch.selection.candidates import Candidate
from dispatch.selection.explain import list_devices
from dispatch.selection.forcing import exclude, force, precision
from dispatch.selection.registry import get_num_threads, implementations, register, set_num_threads
from dispatch.tensor import Tensor, constant, empty, to_device
from dispatch.tensor.devices import synchronize

if TYPE_CHECKING:
    from dispatch import testing
    from dispatch.heuristics.tuning.calibration import bench, calibrate, replay, warm
    from dispatch.heuristics.tuning.fitting import fit
    from dispatch.heuristics.tuning.reporting import report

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
            return getattr(importlib.import_module(f"dispatch.heuristics.tuning.{_TOOLS[name]}"), name)
    raise AttributeError(f"module 'dispatch' has no attribute {name!r}")


observers.start_from_environment()

__all__ = [
    "RESULT",
    "AllocationError",
    "BuildError",
    "Candidate",
    "Compiled",
    "Descriptor",
    "DeviceError",
    "FallbackWarning",
    "FormatError",
    "Implementation",
    "Plan",
    "Primitive",
    "Problem",
    "Tensor",
    "TensorDesc",
    "Unimplemented",
    "bench",
    "cache_clear",
    "cache_info",
    "calibrate",
    "compile",
    "constant",
    "describe",
    "empty",
    "exclude",
    "fit",
    "force",
    "get_num_threads",
    "implementations",
    "list_devices",
    "load_model",
    "perf_log",
    "precision",
    "register",
    "replay",
    "report",
    "set_num_threads",
    "synchronize",
    "testing",
    "to_device",
    "warm",
]
__all__ += ops.__all__
