"""The types of the public functions' arguments."""

from typing import Any

#: An array, anything that NumPy can view, a Python number or a `Tensor`.
type Operand = Any
#: One step, or a list of them. A step is a name, or a tuple of a name and further arguments.
type Post = str | tuple[Any, ...] | list[Any] | None
type Axes = int | tuple[int, ...] | list[int] | None
