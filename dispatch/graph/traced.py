"""What a function gets in place of a tensor while it is traced: a description, and no values."""

import inspect
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from msgspec import Struct

from dispatch.core import tracing
from dispatch.core.desc import TensorDesc
from dispatch.graph.nodes import Buffer, Ref
from dispatch.tensor import Tensor, numpy_functions

_LIBRARIES = (str(Path(__file__).parent.parent / "_")[:-1], str(Path(np.__file__).parent / "_")[:-1])


class TracingError(TypeError):
    """A function did something with a traced tensor that a plan cannot repeat."""


def refuse(what: str, advice: str) -> NoReturn:
    """Raise, and name the nearest line outside of this library and NumPy."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    assert frame is not None
    line = inspect.getframeinfo(frame)
    text = f" ({line.code_context[0].strip()})" if line.code_context else ""
    raise TracingError(f"{line.filename}, line {line.lineno}{text}: {what}. {advice}")


class Cell(Struct, tracing.Unknown, eq=False):
    """What all views of one tensor share. Writing the whole of a temporary gives it a new buffer."""

    buffer: Buffer
    tracer: object


class Traced(Tensor):
    """It has the operators, methods and views of a tensor. Its `data` is a `Cell`."""

    @property
    def ref(self) -> Ref:
        buffer = self.data.buffer
        return buffer.whole if self.desc is buffer.desc else Ref(buffer, self.desc, self.offset)

    def view_as(self, desc: TensorDesc, shift: int = 0) -> "Traced":
        whole, offset = self.data.buffer.desc, self.offset + shift if desc.size else 0
        return Traced(whole if not offset and desc == whole else desc, self.data, offset)

    def _on_host(self) -> NoReturn:
        tracing_now = tracing.recorder.get() is not None
        refuse(
            f"this asks for the values of a traced tensor of shape {self.shape}, and it has none",
            "A compiled function runs once for each signature, on descriptions. Choose by value with dispatch.where, "
            "index with dispatch.take, write to an array with out=, or return the tensor and look at it outside"
            if tracing_now
            else "It was left over from tracing a compiled function; return it from that function",
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self._on_host()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        ours = numpy_functions.our_ufunc(ufunc, inputs)
        if ours is None or method != "__call__" or options.keys() - {"out"}:
            _refuse_numpy(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}")
        return ours(*inputs, out=next(iter(options.get("out", ())), None))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return super().__array_function__(function, (Tensor,), args, options)
        if (ours := numpy_functions.our_call(function, args, options)) is None:
            _refuse_numpy(function.__name__)
        return ours()

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self.dtype}, layout={self.layout!r}, device={self.device!r})"

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()


def _refuse_numpy(name: str) -> NoReturn:
    refuse(
        f"NumPy's {name} needs the values of a traced tensor, as dispatch has no op for this call",
        "Write it with dispatch's ops, or call it outside of the compiled function",
    )
