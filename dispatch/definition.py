"""What defines an op: its arguments, and a rule that validates them and gives the result's shape and dtype."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

from dispatch.core import dtypes
from dispatch.core.desc import Shape, TensorDesc, checked_axis, integers
from dispatch.core.problem import Step


class Arguments(NamedTuple):
    """What a rule sees of one step of a call. Its methods raise errors that name the op."""

    op: str
    #: The operands that were given.
    tensors: dict[str, TensorDesc]
    attrs: dict[str, Any]
    #: The caller's `dtype=`.
    dtype: np.dtype | None
    #: In a post-op, the name of the argument that is the result so far.
    previous: str | None

    def axes(self, rank: int) -> Shape:
        given = self.attrs["axis"]
        if given is None:
            return tuple(range(rank))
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

    def expect_number(self, name: str) -> None:
        if name in self.tensors and self.tensors[name].shape:
            raise TypeError(f"{self.op}: {name} must be a number, got a tensor of shape {self.tensors[name].shape}")

    def promoted(self, data: Iterable[str], weights: Iterable[str] = ()) -> np.dtype:
        """The common dtype. Weights, and in a post-op all but the result so far, never widen a float."""
        strong = [self.tensors[name] for name in ([self.previous] if self.previous else data) if name in self.tensors]
        weak = [self.tensors[name] for name in (*data, *weights) if name in self.tensors]
        dtype = _promote(strong)
        return dtype if len(strong) == len(weak) or dtypes.is_float(dtype) else _promote(weak)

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
            is_weak = (tensor.scalar == "int" and self.dtype != dtypes.BOOL) or name == "cond"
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
    # Each kind once: `promote` remembers its arguments, and a concatenation can have thousands.
    return dtypes.promote(
        tuple({tensor.dtype: None for tensor in tensors if not tensor.scalar}),
        tuple({tensor.scalar: None for tensor in tensors if tensor.scalar}),
    )


class Outcome(NamedTuple):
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


#: Raises if the value of an operand on the host is invalid. It runs in every call.
ValueCheck = Callable[[Any], None]


@dataclass(frozen=True)
class Op:
    name: str
    family: str
    #: The tensor and scalar arguments, in the order of the signature.
    operands: tuple[str, ...]
    #: The other arguments.
    attrs: tuple[str, ...]
    rule: Callable[[Arguments], Outcome]
    #: The arguments that may be left out. An operand whose default is None may be None.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fusable: bool = False
    #: The operands of which an element of the result needs no other than its own once it is stored.
    in_place: tuple[str, ...] = ()
    checks: Callable[[Step, Sequence[TensorDesc]], Mapping[str, ValueCheck]] | None = None
    #: Whether it only compares its operands, so that a Python integer of any size has a meaning.
    compares: bool = False


OPS: dict[str, Op] = {}


def define(op: Op) -> Op:
    OPS[op.name] = op
    return op


#: Other libraries' names for what is an argument here.
_ELSEWHERE = dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_tanh", "gelu_pytorch_tanh", "gelu_approximate"),
    'that is gelu with approximate="tanh", or as a post-op ("gelu", "tanh")',
)


def _is_slip(given: str, name: str) -> bool:
    """Whether `given` can be a mistyped `name`. With more or fewer letters at an end or other digits, as in "log2",
    "tan" and "conv1d", it is more likely another function.
    """
    same_digits = [*filter(str.isdigit, given)] == [*filter(str.isdigit, name)]
    return given == name or (same_digits and given not in name and name not in given)


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    names, given = sorted(known), str(name)[:64].lower()
    close = [other for other in get_close_matches(given, names, cutoff=0.88) if _is_slip(given, other)]
    close += [other for other in names if sorted(other) == sorted(given)]
    hint = f"did you mean {close[0]!r}?" if close else f"the names are {', '.join(names)}"
    return ValueError(f"unknown {kind} {name!r:.80}; {_ELSEWHERE.get(given, hint) if 'gelu' in names else hint}")


def find_op(name: object, kind: str = "op") -> Op:
    if not isinstance(name, str) or name not in OPS:
        raise unknown(kind, name, OPS)
    return OPS[name]
