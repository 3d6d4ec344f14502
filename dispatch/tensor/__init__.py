"""`Tensor`: blocked, on a device, or constant."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from dispatch.core import arrays, dlpack, tracing
from dispatch.core.desc import HOST, Shape, TensorDesc, integer, layout_order
from dispatch.core.device import Stored
from dispatch.core.dtypes import real_dtype
from dispatch.core.errors import IndexOutOfRange
from dispatch.core.op import FUNCTIONS
from dispatch.impls.backends import BACKENDS
from dispatch.tensor import devices, numpy_functions, transfers
from dispatch.tensor.operands import coerce, desc_of

#: The widest access of a kernel on a device.
ALIGNMENT = 16


def _overrides_ufuncs(value: Any) -> bool:
    """Whether it is of another library's array type, which knows better what an op on it means."""
    usual = np.ndarray.__array_ufunc__
    return not isinstance(value, Tensor) and getattr(type(value), "__array_ufunc__", usual) is not usual


def _operator(op: str, reflected: bool = False, in_place: bool = False) -> Callable[..., Any]:
    def method(self: "Tensor", other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        if type(other) in (type(self), float, int) or not _overrides_ufuncs(other):
            return FUNCTIONS[op](*operands, out=self if in_place else None)
        # As an array's operators do (NEP 13).
        if other.__array_ufunc__ is None and not in_place:
            return NotImplemented
        return getattr(np, op)(*operands, **{"out": (self,)} if in_place else {})

    return method


def _operators(op: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """The forward, reflected and in-place methods of a binary operator."""
    return _operator(op), _operator(op, reflected=True), _operator(op, in_place=True)


def _logical(op: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(map(_overrides_ufuncs, operands)):
            return NotImplemented
        if any(desc_of(coerce(value, op), op).dtype != np.bool_ for value in operands):
            raise TypeError(f"the operators &, |, ^ and ~ take only bool tensors; call dispatch.{op} for truth values")
        return FUNCTIONS[op](*operands)

    return method


def _method(op: str) -> Callable[..., Any]:
    def method(self: "Tensor", *args: Any, **options: Any) -> Any:
        return FUNCTIONS[op](self, *args, **options)

    method.__name__, method.__doc__ = op, f"`dispatch.{op}` of this tensor."
    return method


class Tensor(Stored):
    """What an array cannot be: blocked, on a device, or constant. `np.asarray` gives its logical values.

    Tensors come from `reorder`, `to_device`, `empty`, `constant` and `Tensor.from_physical`, and from ops on tensors.
    """

    @property
    def shape(self) -> Shape:
        return self.desc.shape

    @property
    def dtype(self) -> np.dtype:
        return self.desc.dtype

    @property
    def layout(self) -> str:
        return self.desc.layout

    @property
    def device(self) -> str:
        """ "cpu", or the name of an OpenCL device such as "cl0"."""
        return self.desc.device

    @property
    def ndim(self) -> int:
        return self.desc.ndim

    @property
    def size(self) -> int:
        return self.desc.size

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, pad lanes included."""
        return self.desc.nbytes

    @property
    def T(self) -> Any:
        return FUNCTIONS["transpose"](self)

    def reshape(self, *shape: Any) -> Any:
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: Any) -> Any:
        return FUNCTIONS["astype"](self, dtype)

    def copy(self) -> Any:
        """The same values in new memory that can be written, in the same layout and on the same device."""
        return self.astype(self.dtype)

    def to(self, device: Any = None, dtype: Any = None) -> Any:
        """On that device and in that type, as `to_device` and `astype` give it. A type or a tensor may come alone."""
        if isinstance(device, Tensor):
            device, dtype = device.device, device.dtype
        elif dtype is None and _names_a_dtype(device):
            device, dtype = None, device
        is_same = dtype is None or real_dtype(dtype, "to: dtype") == self.dtype
        converted = self if is_same else self.astype(dtype)
        return converted if device is None else to_device(converted, device)

    def numpy(self) -> np.ndarray:
        """A copy of its logical values, as an array."""
        return dlpack.exportable(self.__array__(copy=True))

    def tolist(self) -> Any:
        return self._values().tolist()

    sum, prod, mean, var, std, cumsum = map(_method, ("sum", "prod", "mean", "var", "std", "cumsum"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))

    def view_as(self, desc: TensorDesc, shift: int = 0) -> "Tensor":
        """The same memory under another description, starting `shift` elements further on."""
        size = desc.dtype.itemsize
        shift = shift if desc.size else 0
        if desc.device != HOST:
            offset = self.offset + shift
            return Tensor(desc._replace(aligned=offset * size % ALIGNMENT == 0), self.data, offset)
        return Tensor(desc, arrays.shifted(self.data, shift, desc))

    def _on_host(self) -> tuple[np.ndarray, TensorDesc]:
        if self.device == HOST:
            return self.data, self.desc
        source = (
            self
            if self.desc.dense
            else FUNCTIONS["astype"](self, self.dtype, impl=devices.find(self.device).facts.backend)
        )
        desc = source.desc._replace(device=HOST, aligned=True)
        data = arrays.allocator(desc)()
        transfers.copier(source.desc, desc)(source, data)
        return data, desc

    def _values(self) -> np.ndarray:
        """The logical values, for us to read. They may be the tensor's own memory."""
        return arrays.unpack(*self._on_host())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        desc = self.desc
        if copy is False and (desc.device != HOST or desc.blocking):
            raise ValueError(f"a tensor in layout {self.layout} on {self.device} becomes an array only by a copy")
        if desc.constant and copy is None and not desc.blocking:
            # PyTorch writes to read-only arrays, and the constant's packed copies would not follow.
            return np.asarray(arrays.frozen_copy(self.data, desc.like(desc.shape, desc.dtype, HOST)), dtype)
        # A blocked tensor could be viewed for some shapes only, and writing to the array must not depend on that.
        return np.array(self._values(), dtype, copy=copy is not False if desc.device == HOST else None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        if any(map(_overrides_ufuncs, (*inputs, *outputs))):
            return NotImplemented
        device, is_operator = (
            numpy_functions.device_of((*inputs, *outputs)),
            ufunc.__name__ in numpy_functions.OPERATORS,
        )
        is_plain = method == "__call__" and options.keys() <= {"out"}
        if is_plain and (device != HOST or is_operator) and (ours := numpy_functions.our_ufunc(ufunc, inputs)):
            with suppress(*() if is_operator or outputs else numpy_functions.REFUSALS):
                return ours(*inputs, out=next(iter(outputs), None))
        if any(isinstance(value, Tensor) for value in (*outputs, *inputs[: method == "at"])):
            return NotImplemented
        return numpy_functions.through_the_host(getattr(ufunc, method), inputs, options, partial(_placed, device))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
            return NotImplemented
        if function in (np.shape, np.ndim, np.size):
            return function(
                np.broadcast_to(False, self.shape), *args[1:], **{k: v for k, v in options.items() if k != "a"}
            )
        device = numpy_functions.device_of((*args, *options.values()))
        if (device != HOST or function is np.transpose) and (ours := numpy_functions.our_call(function, args, options)):
            writes = function is np.put_along_axis or isinstance(ours.keywords.get("out"), Tensor)
            with suppress(*() if writes else numpy_functions.REFUSALS):
                result = ours()
                # A reduction to one number gives a scalar, as in NumPy.
                is_number = isinstance(result, Tensor) and not result.shape and not writes
                return result._values()[()] if is_number else result
        # An array's own method runs NumPy's code, without asking any tensor that is left in another kind of sequence.
        plain = partial(np.empty(0).__array_function__, function, (np.ndarray,))
        return numpy_functions.through_the_host(lambda *a, **k: plain(a, k), args, options, partial(_placed, device))

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Always a copy on the host. Consumers may write even to memory that is marked read-only, as a constant's."""
        if copy is False:
            kind = "constant" if self.desc.constant else f"tensor in layout {self.layout} on {self.device}"
            raise BufferError(f"a {kind} is exported only by a copy")
        return dlpack.capsule_of(self.__array__(copy=True), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def physical(self) -> np.ndarray:
        """The buffer with its axes in memory order, pad lanes included: a view on the host, a copy from a device
        or of a constant.
        """
        data, desc = self._on_host()
        data = data.copy(order="K") if desc.constant else data
        if not desc.blocking:
            return dlpack.exportable(data.transpose(desc.order))
        axis = desc.channel_axis
        order = [place + (place > axis) for place in layout_order(desc.blocking, desc.ndim, axis)]
        return dlpack.exportable(data.transpose(*order, axis + 1).reshape(physical_shape(desc)))

    @staticmethod
    def from_physical(buffer: Any, layout: str, shape: Sequence[int], *, channel_axis: int = 1) -> Any:
        """Wrap a contiguous array or `pyopencl.array.Array` that holds `shape` in `layout`, without a copy."""
        owner = next((backend for backend in BACKENDS if backend.owns(buffer)), None)
        if owner is None:
            # Calls may write to the tensor, so it has to be the very memory.
            buffer = np.asarray(coerce(buffer, "from_physical: buffer", written=True))
        desc = TensorDesc(shape, buffer.dtype, layout, channel_axis=channel_axis)
        expected = (
            physical_shape(desc)
            if desc.blocking
            else tuple(desc.shape[axis] for axis in layout_order(layout, desc.ndim, channel_axis % max(desc.ndim, 1)))
        )
        if tuple(buffer.shape) not in (expected, (desc.padded().size,)):
            raise ValueError(
                f"from_physical: shape {desc.shape} in layout {layout} needs a buffer of shape {expected}, "
                f"or flat; got {buffer.shape}"
            )
        if not buffer.flags.c_contiguous or not buffer.dtype.isnative:
            raise ValueError("from_physical: buffer must be C-contiguous and in native byte order")
        if owner is None:
            return _for_caller(arrays.shifted(buffer, 0, desc), desc)
        device, memory, offset = owner.adopt(buffer)
        desc = desc._replace(device=device.name)
        return Tensor(desc, memory).view_as(desc, offset)

    def __getitem__(self, key: Any) -> "Tensor":
        desc = self.desc
        items = list(key) if type(key) is tuple else [key]
        spare = desc.ndim - sum([item is not None and item is not Ellipsis for item in items])
        dots = [place for place, item in enumerate(items) if item is Ellipsis]
        if spare < 0 or len(dots) > 1:
            raise IndexError(f"{key!r} has too many indices for a tensor of shape {desc.shape}")
        at = dots[0] if dots else len(items)
        items[at : at + 1] = [slice(None)] * spare
        shape, strides, shift, axis = [], [], 0, 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            size, stride = desc.shape[axis], desc.strides[axis]
            if type(item) is slice:
                picked = range(size)[item]
                shape.append(len(picked))
                strides.append(stride * picked.step)
                shift += stride * picked.start
            else:
                item = int(item) if isinstance(item, Tensor) and not item.shape and item.dtype.kind in "iu" else item
                index = integer(item, "a tensor's index, if not a slice (dispatch.take takes arrays),")
                if not -size <= index < size:
                    raise IndexOutOfRange(f"index {index} is out of range for axis {axis} of size {size}")
                shift += stride * (index % size)
            axis += 1
        if desc.blocking:
            whole = range(desc.shape[desc.channel_axis])
            if any(type(item) is not slice for item in items) or whole[items[desc.channel_axis]] != whole:
                raise IndexError(f"a view of a tensor in layout {desc.blocking} keeps every axis, and all channels")
        return self.view_as(desc.viewed(tuple(shape), tuple(strides)), shift)

    def __setitem__(self, key: Any, value: Any) -> None:
        FUNCTIONS["astype"](value, self.dtype, out=self[key])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def item(self) -> Any:
        return self._values().item()

    def __bool__(self) -> bool:
        return bool(self._values())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(
                f"only a 0-d tensor of integers is an index, not one of {self.dtype} and shape {self.shape}"
            )
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.shape else super().__format__(spec)

    def __repr__(self) -> str:
        kind = ", constant" if self.desc.constant else ""
        head = f"Tensor(shape={self.shape}, dtype={self.dtype}, layout={self.layout!r}, device={self.device!r}{kind}"
        # Showing a large device tensor would download all of it.
        if self.device != HOST and self.size > np.get_printoptions()["threshold"]:
            return f"{head})"
        return f"{head},\n{np.array2string(self._values(), separator=', ')})"

    def __copy__(self) -> Any:
        return _restore(self._values(), self.desc)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._values(), self.desc)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __lt__, __gt__, _ = _operators("less")
    __le__, __ge__, _ = _operators("less_equal")
    __eq__ = _operators("equal")[0]
    __ne__ = _operators("not_equal")[0]
    __hash__ = None  # type: ignore[assignment]
    __and__ = __rand__ = _logical("logical_and")
    __or__ = __ror__ = _logical("logical_or")
    __xor__ = __rxor__ = _logical("logical_xor")
    __invert__ = _logical("logical_not")

    def __neg__(self) -> Any:
        return FUNCTIONS["negative"](self)

    def __pos__(self) -> Any:
        return FUNCTIONS["astype"](self, self.dtype)

    def __abs__(self) -> Any:
        return FUNCTIONS["abs"](self)


def _placed(device: str, array: np.ndarray) -> Any:
    return to_device(array, device) if device != HOST else array if array.flags.writeable else array.copy()


def _names_a_dtype(value: Any) -> bool:
    """A device is None, a number, a pyopencl object or a name, which a short one such as "b" could be a part of."""
    if isinstance(value, str):
        return value in np.sctypeDict or bool(re.fullmatch(r"bfloat16|[<>=]?[fiu][1248]", value))
    return isinstance(value, np.dtype | type) or type(value).__name__ == "dtype"


def _for_caller(data: np.ndarray, desc: TensorDesc) -> Any:
    """Host memory as an array, if one can stand for it."""
    return Tensor(desc, data) if desc.blocking else dlpack.exportable(data)


def physical_shape(desc: TensorDesc) -> Shape:
    axis, block = desc.channel_axis, desc.block
    blocks = -(-desc.shape[axis] // block)
    sizes = [blocks if place == axis else desc.shape[place] for place in layout_order(desc.blocking, desc.ndim, axis)]
    return (*sizes[:-1], blocks * block) if desc.blocking == "nhwc4" else (*sizes, block)


def _restore(values: np.ndarray, desc: TensorDesc) -> Any:
    """In the same layout. A tensor from a device goes to the default one."""
    dense = desc.like(desc.shape, desc.dtype, HOST)
    tensor = Tensor(dense, arrays.allocator(dense)())
    arrays.pack(values, tensor.data, dense)
    return constant(tensor) if desc.constant else tensor if desc.device == HOST else to_device(tensor)


def _host_values(x: Any, where: str) -> tuple[np.ndarray, TensorDesc]:
    if isinstance(x, Tensor):
        return x._on_host()
    if isinstance(x, TensorDesc):
        raise TypeError(f"{where} is a TensorDesc, which has no values")
    array = np.asarray(coerce(x, where))
    desc = desc_of(array, where)
    return array.astype(desc.dtype, copy=False), desc


def empty(
    shape: int | Sequence[int],
    dtype: Any = "float32",
    device: Any = None,
    *,
    layout: str = "nchw",
    channel_axis: int = 1,
) -> Any:
    """An uninitialised tensor on a device (default: the best one). On "cpu", a plain layout gives an array."""
    name = HOST if device == HOST else devices.find(device).name
    desc = TensorDesc(shape, dtype, layout, name, channel_axis=channel_axis)
    recorder = tracing.recorder.get()
    tensor = transfers.result_allocator(desc, Tensor)() if recorder is None else recorder.empty(desc)
    return FUNCTIONS["astype"](0, desc.dtype, out=tensor) if desc.blocking else tensor


def to_device(x: Any, device: Any = None) -> Any:
    """`x` on a device (default: the one that it is on, or else the best one), in the same layout. "cpu" is the host."""
    if device is None and isinstance(x, Tensor) and x.device != HOST:
        return x
    name = HOST if device == HOST else devices.find(device).name
    if (recorder := tracing.recorder.get()) is not None:
        return recorder.placed(x, name)
    if isinstance(x, Tensor) and x.device == name:
        return x
    data, desc = _host_values(x, "to_device: x")
    if name == HOST:
        return _for_caller(data, desc)
    target = desc.like(desc.shape, desc.dtype, name)
    tensor = transfers.allocator(target, Tensor)()
    transfers.copier(desc, target)(data, tensor)
    return tensor


def constant(w: Any) -> Tensor:
    """An immutable copy of `w`, which keeps its packed and uploaded copies for every primitive that uses it."""
    if isinstance(w, Tensor) and w.desc.constant:
        return w
    data, given = _host_values(w, "constant: w")
    desc = given.like(given.shape, given.dtype, HOST)._replace(constant=True)
    return Tensor(desc, arrays.frozen_copy(arrays.unpack(data, given), desc))
