"""What an op's rule is given, and what it gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from dispatch.core import dtypes
from dispatch.core.desc import HOST, Shape, TensorDesc, checked_axis, integers


class Role(Struct, frozen=True):
    """What an op does with one of its operands. Generic code reads this, and never the operand's name."""

    #: For an operand that takes no part in the arithmetic and keeps its own type: the type of a scalar in its place.
    own_dtype: np.dtype | None = None
    #: Whether it is a single number that never widens the result, as `eps` is.
    is_number: bool = False
    #: Whether a vector in its place runs along the op's `channel_axis`.
    per_channel: bool = False
    #: Whether an integer beyond the type's range means the end of that range.
    saturates: bool = False
    #: Whether the op writes it.
    is_output: bool = False
    #: Whether it is a list of tensors. It is then the op's only operand.
    is_list: bool = False


DATA, CONDITION, INDICES = Role(), Role(own_dtype=dtypes.BOOL), Role(own_dtype=dtypes.I64)
NUMBER, CHANNELS, BOUND = Role(is_number=True), Role(per_channel=True), Role(saturates=True)
OUTPUT, LIST = Role(is_output=True), Role(is_list=True)


class Arguments(Struct):
    """What a rule sees of one step of a call. Its methods raise errors that name the op."""

    op: str
    #: The operands that were given.
    tensors: dict[str, TensorDesc]
    attrs: dict[str, Any]
    #: The caller's `dtype=`.
    dtype: np.dtype | None
    #: In a post-op, the name of the argument that is the result so far.
    previous: str | None
    #: The role of each operand that is not plain data.
    roles: Mapping[str, Role]

    def axes(self, rank: int) -> Shape:
        given = self.attrs["axis"]
        if given is None:
            return tuple(range(rank))
        if type(given) is int and -rank <= given < rank:
            return (given % rank,)
        where = f"{self.op}: axis"
        axes = [checked_axis(axis, rank, where) for axis in integers(given, where)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"{where}={given} names an axis twice")
        return tuple(sorted(axes))

    def channel_axis(self, least_rank: int = 2) -> int:
        x = self.tensors["x"]
        if x.ndim < least_rank:
            raise ValueError(f"{self.op}: x needs rank {least_rank} or more, got shape {x.shape}")
        return checked_axis(self.attrs["channel_axis"], x.ndim, f"{self.op}: channel_axis")

    def flag(self, name: str) -> bool:
        if not isinstance(self.attrs[name], bool | np.bool_):
            raise TypeError(f"{self.op}: {name} must be True or False, got {self.attrs[name]!r}")
        return bool(self.attrs[name])

    def expect(self, names: Iterable[str], shape: Shape) -> None:
        for name in names:
            if name in self.tensors and self.tensors[name].shape != shape:
                raise ValueError(
                    f"{self.op}: {name} must have shape {shape} for x of shape {self.tensors['x'].shape}, "
                    f"got {self.tensors[name].shape}"
                )

    def promoted(self, data: Iterable[str], weights: Iterable[str] = ()) -> np.dtype:
        """The common dtype. Weights, and in a post-op all but the result so far, never widen a float."""
        tensors = self.tensors
        given = [tensors[name] for name in data if name in tensors]
        dtype = _promote([tensors[self.previous]] if self.previous else given)
        return dtype if dtypes.is_float(dtype) else _promote(given + [tensors[n] for n in weights if n in tensors])

    def float_types(self, given: np.dtype, for_integers: np.dtype = dtypes.F64) -> tuple[np.dtype, np.dtype]:
        """The types to compute in and to give, for an op whose result is a float."""
        if self.dtype is None:
            return (given, given) if dtypes.is_float(given) else (for_integers, for_integers)
        if not dtypes.is_float(self.dtype):
            raise TypeError(
                f"{self.op}: dtype must be a float type, got {self.dtype}; "
                f'post=("astype", "{self.dtype}") converts the result'
            )
        return self.types(given)

    def refuse_lossy_dtype(self, from_any_integer: bool = False) -> None:
        """Operands convert to `dtype=` before the arithmetic, where one would expect it to convert the result.

        So it has to be of their kind or a higher one, as in NumPy. Its `sum` and `prod` take integers to any type.
        """
        if self.dtype is None:
            return
        for name, tensor in self.tensors.items():
            is_weak = tensor.scalar == "int" and self.dtype != dtypes.BOOL
            is_weak = is_weak or self.roles.get(name, DATA).own_dtype is not None
            if is_weak or (from_any_integer and not dtypes.is_float(tensor.dtype)):
                continue
            if not dtypes.can_store(tensor.dtype, self.dtype):
                raise TypeError(
                    f"{self.op}: dtype={self.dtype} cannot hold {name}, which is {tensor.scalar or tensor.dtype}, and "
                    f'operands convert before the arithmetic; post=("astype", "{self.dtype}") converts the result'
                )

    def types(self, given: np.dtype, from_any_integer: bool = False) -> tuple[np.dtype, np.dtype]:
        """The types to compute in and to give. A narrower float result is rounded once, at the store."""
        if self.dtype is None:
            return given, given
        self.refuse_lossy_dtype(from_any_integer)
        both_float = dtypes.is_float(given) and dtypes.is_float(self.dtype)
        return dtypes.promote((given, self.dtype)) if both_float else self.dtype, self.dtype


def _promote(tensors: Sequence[TensorDesc]) -> np.dtype:
    if len(tensors) == 1 and not tensors[0].scalar:
        return tensors[0].dtype
    # Each kind once: `promote` remembers its arguments, and a concatenation can have thousands.
    return dtypes.promote(
        tuple({tensor.dtype: None for tensor in tensors if not tensor.scalar}),
        tuple({tensor.scalar: None for tensor in tensors if tensor.scalar}),
    )


class Outcome(Struct):
    """What a rule makes of valid arguments. See `Step` for most of the fields."""

    shape: Shape
    compute: np.dtype
    dtype: np.dtype
    #: The tensor whose layout the result takes.
    like: TensorDesc | None
    attrs: tuple[tuple[str, Any], ...] = ()
    exact: bool = False
    #: For a result of indices, the largest that can come up.
    largest: int = 0
    #: One for each of the op's `further_results`.
    further: Sequence["Outcome"] = ()
    #: Where the caller wants the result, for an op that makes a tensor.
    device: str = HOST


class Range(Struct, frozen=True):
    """The values that an operand may hold, both ends included. They are checked in every call."""

    low: float
    high: float
    #: Gives the error for a value outside.
    error: Callable[[Any], Exception]
    #: The type that the values convert to first, if they do.
    dtype: np.dtype | None = None

    def check(self, values: Any) -> None:
        extremes = [values]
        if isinstance(values, np.ndarray):
            values = values if self.dtype is None else values.astype(self.dtype, copy=False)
            extremes = [values.min().item(), values.max().item()] if values.size > 1 else values.ravel().tolist()
        for value in extremes:
            if not self.low <= value <= self.high:
                raise self.error(value)


def broadcast(first: Shape, second: Shape) -> Shape | None:
    if first == second or not second:
        return first
    if first[-len(second) :] == second:
        return first
    rank = max(len(first), len(second))
    pairs = list(zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True))
    if any([a != b and a != 1 and b != 1 for a, b in pairs]):
        return None
    return tuple([b if a == 1 else a for a, b in pairs])


def check_target(where: str, desc: TensorDesc, dtype: np.dtype) -> None:
    """Whether values of `dtype` can be stored in `desc`."""
    if desc.scalar or desc.constant:
        raise TypeError(f"{where} must be a writable array or tensor, got a {desc.scalar or 'constant'}")
    if not dtypes.can_store(dtype, desc.dtype):
        raise TypeError(f"{where} has dtype {desc.dtype}, which cannot hold a result of dtype {dtype}")
    if 0 in desc.strides and desc.size and any(n > 1 and not s for n, s in zip(desc.shape, desc.strides, strict=True)):
        raise ValueError(f"{where} is broadcast (strides {desc.strides}), so that its elements share memory")
