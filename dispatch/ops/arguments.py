"""The types of the public functions' arguments."""

from typing import Any, TypeAlias

#: An array, anything that NumPy can view, a Python number or a `Tensor`.
Operand: TypeAlias = Any
#: One step, or a list of them. A step is a name, or a tuple of a name and further arguments.
Post: TypeAlias = str | tuple[Any, ...] | list[Any] | None
Axes: TypeAlias = int | tuple[int, ...] | list[int] | None
