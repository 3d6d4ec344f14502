"""Looking at a call without running it."""

from typing import Any

from dispatch.core.op import FUNCTIONS, op_behind
from dispatch.eager import text
from dispatch.eager.calls import Describing
from dispatch.eager.primitive import Descriptor


def describe(op: str, /, *args: Any, impl: str | None = None, **kwargs: Any) -> Descriptor:
    """The descriptor of the call `op(*args, **kwargs)`. It compiles and runs no kernel of the op.

    A `TensorDesc` can stand for any tensor. `op` may also be a whole problem in its text form.
    """
    if isinstance(op, str) and "=" in op and not args and not kwargs:
        return text.descriptor_of(op, impl)
    op_behind(op)
    descriptor: Descriptor = FUNCTIONS[op](*args, **kwargs, impl=Describing(impl))
    return descriptor
