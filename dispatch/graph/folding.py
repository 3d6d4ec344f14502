"""Running nodes on constants while planning. All plans share what comes of it, and none keeps the steps between."""

import contextvars
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dispatch.core import arrays, tracing
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.problem import Problem
from dispatch.eager.executor import executable
from dispatch.eager.primitive import Builder, Descriptor
from dispatch.graph.nodes import CONSTANT, Buffer, Node, Ref
from dispatch.selection import forcing
from dispatch.tensor import Tensor, constant

#: A result that is larger than this and than its operands is cheaper to compute in each call than to keep and to load.
SMALL = 1 << 16


class Recipe:
    """How a constant is made from others. It holds those that no recipe makes, and its own values only weakly."""

    def __init__(self, node: Node, sources: Sequence[Any]) -> None:
        self.sources, self.views = sources, [(ref.desc, ref.offset) for ref in node.operands]
        self.whole, result = (ref.desc._replace(device=HOST) for ref in (node.result.buffer.whole, node.result))
        self.desc = self.whole.like(self.whole.shape, self.whole.dtype, HOST)._replace(constant=True)
        operands = tuple([desc._replace(constant=False) for desc, _ in self.views])
        self.problem = Problem(node.steps, operands, result, precision=node.origin.scope[0])
        self.excluded = node.origin.policy.excluded
        #: Gives the values, or None.
        self.known: Any = lambda: None

    def run(self, values: Sequence[np.ndarray]) -> np.ndarray:
        tracing.recorder.set(None)
        with forcing.within((self.problem.precision, (), False)):
            descriptor, memory = Descriptor(self.problem), arrays.allocator(self.whole)()
            descriptor.policy = forcing.on_the_host(forcing.Policy(None, self.excluded))
            kernel = Builder(descriptor).build_first(descriptor.ranking(), executable)[1]
            kernel([*map(_view, values, self.views), arrays.shifted(memory, 0, self.problem.result)])
        self.problem.memo.clear()
        made: np.ndarray = constant(Tensor(self.whole, memory)).data
        self.known = weakref.ref(made) if made.size > 1 else lambda: made
        return made


_recipes: weakref.WeakValueDictionary[Hashable, Recipe] = weakref.WeakValueDictionary()


def _view(values: np.ndarray, view: tuple[TensorDesc, int]) -> np.ndarray:
    return arrays.shifted(values, view[1], view[0])


def can_fold(node: Node) -> bool:
    for ref in node.operands:
        if ref.buffer.kind != CONSTANT:
            return False
    size = node.result.desc.size
    is_small = size <= SMALL or size <= sum([ref.buffer.desc.size for ref in node.operands])
    return is_small and node.result.buffer.is_private and node.origin.is_free


class Folder:
    """The folds of one graph. Each is run only once its values are asked for."""

    def __init__(self) -> None:
        self.recipes: dict[Buffer, Recipe] = {}
        #: The buffers whose values no other plan had.
        self.new: set[Buffer] = set()

    def _identity(self, ref: Ref) -> Hashable:
        """Single numbers are often made anew for each plan, so their values count."""
        value, recipe = ref.buffer.value, self.recipes.get(ref.buffer)
        return ref.desc, ref.offset, recipe or (value.tobytes() if value.size == 1 else value.ctypes.data)

    def folded(self, node: Node) -> Ref:
        """What takes the place of the node's buffer."""
        whole = node.result.buffer.desc
        key = node.steps, tuple(map(self._identity, node.operands)), node.result.desc[:3], whole, node.origin.scope[0]
        if (recipe := _recipes.get(key)) is None:
            sources = [self.recipes.get(ref.buffer, ref.buffer.value) for ref in node.operands]
            recipe = _recipes.setdefault(key, Recipe(node, sources))
        return self._buffer(recipe)

    def _buffer(self, recipe: Recipe) -> Ref:
        self.recipes[buffer := Buffer(recipe.desc, CONSTANT)] = recipe
        return buffer.whole

    def remembered(self, name: Hashable, constants: Sequence[Ref], fold: Callable[[], Ref]) -> Ref:
        """What `fold` makes of these constants. A later plan finds it by its name, and need not call the op."""
        if recipe := _recipes.get(key := (name, *map(self._identity, constants))):
            return self._buffer(recipe)
        _recipes[key] = self.recipes[(ref := fold()).buffer]
        return ref

    def fill(self, buffer: Buffer) -> None:
        if buffer.value is None:
            recipe = self.recipes[buffer]
            if (values := recipe.known()) is None:
                values = contextvars.copy_context().run(_made, recipe)
                self.new.add(buffer)
            buffer.value = values

    def number_of(self, ref: Ref) -> float | None:
        """The value of a constant without axes."""
        if ref.buffer.kind != CONSTANT or ref.desc.shape:
            return None
        self.fill(ref.buffer)
        return float(_view(ref.buffer.value, (ref.desc, ref.offset)) if ref.buffer.desc.shape else ref.buffer.value)


def _made(wanted: Recipe) -> np.ndarray:
    """Without recursion, as a chain may be long. Each value on the way goes after its last use."""
    values, uses, order = dict[Recipe, Any](), Counter[Recipe](), list[Recipe]()
    stack = [(wanted, False)]
    while stack:
        recipe, is_ready = stack.pop()
        if is_ready:
            order.append(recipe)
        elif recipe not in values and values.setdefault(recipe, recipe.known()) is None:
            earlier = [own for own in recipe.sources if type(own) is Recipe]
            uses.update(earlier)
            stack += [(recipe, True), *[(own, False) for own in earlier]]
    for recipe in order:
        values[recipe] = recipe.run([values[own] if type(own) is Recipe else own for own in recipe.sources])
        for own in (own for own in recipe.sources if type(own) is Recipe):
            uses[own] -= 1
            if not uses[own]:
                del values[own]
    return values[wanted]
