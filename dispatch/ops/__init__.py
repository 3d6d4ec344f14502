"""The ops: each file holds one family's definitions and public functions, and lists those in `__all__`.

Every function also takes `post`, `dtype`, `out` and `impl`; docs/ops.md describes them.
"""

from dispatch.core.op import FUNCTIONS
from dispatch.ops import (
    activations,
    binary,
    convolutions,
    einstein,
    indexing,
    making,
    movement,
    norms,
    order,
    pooling,
    products,
    reductions,
    resizing,
    transformers,
    unary,
    views,
)
from dispatch.ops.activations import *  # noqa: F403
from dispatch.ops.binary import *  # noqa: F403
from dispatch.ops.convolutions import *  # noqa: F403
from dispatch.ops.einstein import *  # noqa: F403
from dispatch.ops.indexing import *  # noqa: F403
from dispatch.ops.making import *  # noqa: F403
from dispatch.ops.movement import *  # noqa: F403
from dispatch.ops.norms import *  # noqa: F403
from dispatch.ops.order import *  # noqa: F403
from dispatch.ops.pooling import *  # noqa: F403
from dispatch.ops.products import *  # noqa: F403
from dispatch.ops.reductions import *  # noqa: F403
from dispatch.ops.resizing import *  # noqa: F403
from dispatch.ops.transformers import *  # noqa: F403
from dispatch.ops.unary import *  # noqa: F403
from dispatch.ops.views import *  # noqa: F403

__all__: list[str] = []
__all__ += activations.__all__
__all__ += binary.__all__
__all__ += convolutions.__all__
__all__ += einstein.__all__
__all__ += indexing.__all__
__all__ += making.__all__
__all__ += movement.__all__
__all__ += norms.__all__
__all__ += order.__all__
__all__ += pooling.__all__
__all__ += products.__all__
__all__ += reductions.__all__
__all__ += resizing.__all__
__all__ += transformers.__all__
__all__ += unary.__all__
__all__ += views.__all__

FUNCTIONS.update({name: globals()[name] for name in __all__})
