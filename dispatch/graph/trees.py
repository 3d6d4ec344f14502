"""Arguments and results that nest in tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from dispatch.core.desc import TensorDesc
from dispatch.tensor import Tensor
from dispatch.tensor.operands import coerce

_PLAIN = frozenset({int, bool, str, type(None)})


def is_tensor(value: Any) -> bool:
    """A NumPy scalar is not: like a Python number, it may be a size or a count."""
    return not isinstance(value, np.generic | type) and (hasattr(value, "__dlpack__") or type(value) is TensorDesc)


def is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | dict) and type(value) is not TensorDesc


def add_signature(values: Iterable[Any], key: list[Any], tensors: list[Any]) -> None:
    """Add each tensor's description and each other value to `key`, and the tensors to `tensors`."""
    for value in values:
        kind = type(value)
        if kind is ndarray:
            key += (value.shape, value.strides, value.dtype)
            tensors.append(value)
        elif kind is Tensor:
            key.append(value.desc)
            tensors.append(value)
        elif kind in _PLAIN:
            key.append((kind, value))
        elif is_container(value):
            key.append((kind, len(value)))
            add_signature((*value, *value.values()) if isinstance(value, dict) else value, key, tensors)
        elif is_tensor(value):
            tensors.append(tensor := coerce(value, "an argument of a compiled function"))
            key += (tensor.shape, tensor.strides, tensor.dtype) if type(tensor) is ndarray else [(kind, _desc(tensor))]
        else:
            # Equality takes -0.0 for 0.0, and no NaN for another.
            key.append((kind, repr(value) if isinstance(value, float | np.generic | slice) else value))


def _desc(tensor: Any) -> TensorDesc:
    return tensor if type(tensor) is TensorDesc else tensor.desc


def rebuilder(container: Any) -> Callable[[list[Any]], Any]:
    """A function that gives a container of the same kind, with other values."""
    kind = type(container)
    if kind in (tuple, list):
        return kind
    if not isinstance(container, dict):
        return getattr(kind, "_make", kind)
    keys, empty = [*container], container.copy()
    empty.clear()

    def rebuild(values: list[Any]) -> Any:
        (made := empty.copy()).update(zip(keys, values, strict=True))
        return made

    return rebuild


def children(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` of each leaf in its place."""
    return (
        rebuilder(tree)([mapped(child, function) for child in children(tree)]) if is_container(tree) else function(tree)
    )


def leaves(tree: Any) -> list[Any]:
    return [leaf for child in children(tree) for leaf in leaves(child)] if is_container(tree) else [tree]
