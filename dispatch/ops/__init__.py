"""The ops: each file holds one family's definitions and public functions, and lists those in `__all__`.

Every function also takes `post`, `dtype`, `out` and `impl`; docs/ops.md describes them.
"""

from dispatch.core.op import FUNCTIONS
from dispatch.ops import activations, binary, linear, movement, norms, reductions, unary
from dispatch.ops.activations import *  # noqa: F403
from dispatch.ops.binary import *  # noqa: F403
from dispatch.ops.linear import *  # noqa: F403
from dispatch.ops.movement import *  # noqa: F403
from dispatch.ops.norms import *  # noqa: F403
from dispatch.ops.reductions import *  # noqa: F403
from dispatch.ops.unary import *  # noqa: F403

__all__: list[str] = []
__all__ += activations.__all__
__all__ += binary.__all__
__all__ += linear.__all__
__all__ += movement.__all__
__all__ += norms.__all__
__all__ += reductions.__all__
__all__ += unary.__all__

FUNCTIONS.update({name: globals()[name] for name in __all__})
