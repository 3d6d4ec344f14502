"""The rewrites of a graph, in their order. Each keeps the function's answers, NaN included."""

from dispatch.graph import patterns, weights
from dispatch.graph.editor import Editor
from dispatch.graph.folding import Folder
from dispatch.graph.nodes import CONSTANT, Buffer, Graph, Node, Ref, live, with_homes

_RULES = {op: patterns.RULES.get(op, []) + weights.RULES.get(op, []) for op in patterns.RULES | weights.RULES}


def _kept(editor: Editor) -> list[Node]:
    return live([node for node in editor.nodes if node not in editor.dropped])


def rewrite(graph: Graph, constants: dict[Buffer, Ref]) -> Folder:
    """`constants` take the place of some captured arrays. Other plans share the folds while the result lives."""
    folder = Folder()
    graph.nodes = live([with_homes(node, constants) for node in graph.nodes] if constants else graph.nodes)
    editor = Editor(graph, folder, _RULES)
    for node in graph.nodes:
        editor.add(node)
    graph.nodes = _kept(editor)

    if groups := weights.sharing_a_factor(graph.nodes):
        editor = Editor(graph, folder, {})
        for node in graph.nodes:
            if node in groups:
                weights.merge(editor, groups[node])
            if node not in editor.dropped:
                editor.nodes.append(with_homes(node, editor.homes))
        graph.nodes = _kept(editor)

    needed = {ref.buffer: None for node in graph.nodes for ref in node.operands if ref.buffer.kind == CONSTANT}
    for buffer in needed:
        folder.fill(buffer)
    for buffer in folder.recipes.keys() - needed.keys():
        buffer.value = None
    return folder
