"""Reading a problem's one-line form. Every name in it is looked up in a table, and nothing is evaluated."""

import itertools
import re
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dispatch.core.desc import HOST, LAYOUTS, TensorDesc
from dispatch.core.dtypes import real_dtype
from dispatch.core.errors import FormatError
from dispatch.core.names import unknown
from dispatch.core.notation import SHORT_NAMES
from dispatch.core.op import FUNCTIONS, OPS, Op, find_op
from dispatch.core.step import STORE
from dispatch.eager.calls import Describing
from dispatch.eager.primitive import Descriptor
from dispatch.eager.requests import RESULT, Fused, earlier
from dispatch.selection import forcing

MAX_TEXT = 1 << 18

_INTEGERS = re.compile(r"(-?[0-9]{1,19},)*(-?[0-9]{1,19})?|,")
_FLOAT = re.compile(r"-?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})(e[-+]?[0-9]{1,3})?|-?inf")
_PAIR = re.compile(r"[0-9]{1,19}\+[0-9]{1,19}")
_EARLIER = re.compile(r"result(-[1-9][0-9]{0,2})")
_INTO = re.compile(r"\sinto=(\S*)")
#: A scalar's value is no part of a problem. These stand in where the text gives only its kind.
_WORDS = {"true": True, "false": False, "bool": True, "int": 2, "float": 0.5, "result": RESULT}
_DTYPES = {short: name for name, short in SHORT_NAMES.items() if name != "float8"}


class Call(NamedTuple):
    """An op's name and keyword arguments, with a `TensorDesc` for each tensor."""

    op: str
    arguments: dict[str, Any]
    #: None where the text does not say, so that the precision in force holds.
    precision: str | None = None

    def bound(self, arguments: dict[str, Any], impl: Any) -> Callable[[], Any]:
        """The public call on these arguments, at the problem's precision. It adds next to nothing to the time."""
        # A public function may want to be told that an operand is absent.
        op = OPS[self.op]
        arguments = {name: None for name in op.operands if op.defaults.get(name, 0) is None} | arguments
        with forcing.precision(self.precision or forcing.current_precision()):
            return partial(copy_context().run, op.by_keywords or FUNCTIONS[self.op], **arguments, impl=impl)

    def describe(self, impl: str | None = None) -> Descriptor:
        descriptor: Descriptor = self.bound(self.arguments, Describing(impl))()
        return descriptor


def _dtype(word: str) -> np.dtype:
    name = _DTYPES.get(word, word)
    if name not in np.sctypeDict and word not in _DTYPES and name != "bfloat16":
        raise unknown("dtype", word, [*_DTYPES, "bool"])
    return real_dtype(name, f"{word!r}")


def _integers(word: str) -> Any:
    if not word or not _INTEGERS.fullmatch(word):
        raise ValueError(f"expected integers, got {word[:40]!r}")
    return tuple(int(part) for part in word.split(",") if part) if "," in word else int(word)


def _numbers(word: str) -> Any:
    """Integers, pairs of them such as 0+1, or floats."""
    parts = word.removesuffix(",").split(",")
    if all(map(_PAIR.fullmatch, parts)):
        return tuple([_integers(part.replace("+", ",")) for part in parts])
    if not _INTEGERS.fullmatch(word) and all(map(_FLOAT.fullmatch, parts)):
        return tuple(map(float, parts)) if "," in word else float(word)
    return _integers(word)


def _tensor(word: str) -> TensorDesc:
    word, at, device = word.partition("@")
    dtype, shape, *flags = word.split(":")
    options: dict[str, Any] = {"device": ("opencl" if device == "device" else device) if at else HOST}
    for flag in flags:
        if flag in LAYOUTS:
            options["layout"] = flag
        elif flag == "const":
            options["constant"] = True
        elif flag[:1] in ("s", "c"):
            options["strides" if flag[0] == "s" else "channel_axis"] = _integers(flag[1:])
        elif flag != "unaligned":
            raise unknown("layout", flag, LAYOUTS)
    desc = TensorDesc(() if shape == "0d" else _integers(shape.replace("x", ",")), _dtype(dtype), **options)
    return desc._replace(aligned="unaligned" not in flags)


def _value(op: Op, key: str, word: str) -> Any:
    if key == "dtype":
        return _dtype(word)
    if key == "precision":
        return forcing.checked_precision(word, key)
    if key in op.attrs:
        if "=" in word:
            return word.replace("=", "->")
        if not word[:1].isalpha():
            return _numbers(word)
        is_word = isinstance(op.defaults.get(key), str)
        return word if is_word else {"true": True, "false": False, "none": None}.get(word, word)
    if ":" in word:
        return _tensor(word)
    if word in _WORDS:
        return _WORDS[word]
    if found := _EARLIER.fullmatch(word):
        return earlier(int(found[1]))
    if not _FLOAT.fullmatch(word):
        raise ValueError(f"expected a tensor such as f32:2x3, or a number; got {word[:40]!r}")
    return int(word) if word.lstrip("-").isdecimal() else float(word)


def parts_of(text: str) -> list[str]:
    """A problem with a prologue is two, with `into=OPERAND` between them."""
    return _INTO.split(text, maxsplit=1)[::2]


def descriptor_of(text: str, impl: str | None = None) -> Descriptor:
    first, *rest = _INTO.split(text, maxsplit=1)
    if not rest:
        return parse(text).describe(impl)
    before, after = parse(first).describe(), parse(rest[1]).describe()
    producer, problem = before.problem, after.problem
    index = dict(problem.steps[0].args).get(rest[0])
    operand, made = None if index is None else problem.operands[index], producer.result
    if operand is None or (operand.size, operand.dtype, operand.dense) != (made.size, made.dtype, made.dense):
        raise FormatError(f"into={rest[0][:40]} must name a dense operand of the first problem's size and dtype")
    assert index is not None
    return Descriptor(problem.after(producer, index), impl, [*after.numbers, *before.numbers])


def parse(text: str) -> Call:
    """Check the syntax and the names. `Call.describe` validates the rest."""
    if len(text) > MAX_TEXT:
        raise FormatError(f"a problem's text has {len(text):,} characters; the limit is {MAX_TEXT:,}")
    name, *words = text.split() or [""]
    word = name
    try:
        op = main = find_op(name)
        arguments: dict[str, Any] = {}
        fields = arguments
        for word in words:
            key, equals, value = word.partition("=")
            known = (*op.operands, *op.attrs, "post", "out", "precision", "dtype" if fields is arguments else STORE)
            if not equals or key not in known:
                raise ValueError(f"{op.name} takes key=value words with the keys {', '.join(known)}")
            target = arguments if key in ("out", "precision") else fields
            if key == "post":
                op, fields = find_op(value, "post-op"), {}
                arguments.setdefault("post", Fused()).append((op.name, fields))
            elif op.role(key).is_list or (key == "out" and main.further_results):
                target.setdefault(key, []).append(_value(op, key, value))
            elif key in target:
                raise ValueError(f"{key} is given twice")
            else:
                target[key] = _value(op, key, value)
    except (TypeError, ValueError) as error:
        raise FormatError(f"cannot read {word[:80]!r} in a problem: {error}") from None
    if missing := [key for key in (*main.operands, *main.attrs) if key not in arguments and key not in main.defaults]:
        raise FormatError(f"a {main.name} problem needs {' and '.join(f'{key}=' for key in missing)}")
    own = itertools.takewhile(lambda word: not word.startswith("post="), words)
    for key in main.cases.integers.keys() & {word.removesuffix("=int") for word in own}:
        arguments[key] = main.cases.integers[key](arguments)
    precision = arguments.pop("precision", None)
    return Call(main.name, arguments, precision)
