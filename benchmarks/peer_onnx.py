"""The suites' problems in ONNX Runtime.

It has no strides, so a channels-last tensor goes in as it lies in memory, behind a Transpose that its optimiser is
free to push through the graph or to drop.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import dispatch as dp

_PLAIN = {"tanh": "Tanh", "exp": "Exp", "log": "Log", "sigmoid": "Sigmoid", "relu": "Relu", "gelu": "Gelu"} | {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "less": "Less",
}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.feeds: dict[str, np.ndarray] = {}

    def node(self, kind: str, *inputs: Any, **attrs: Any) -> str:
        names = [value if isinstance(value, str) else self.tensor(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attrs))
        return f"v{len(self.nodes) - 1}"

    def tensor(self, value: Any) -> str:
        if not isinstance(value, np.ndarray):
            self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
            return self.constants[-1].name
        order, name = sorted(range(value.ndim), key=lambda axis: -value.strides[axis]), f"x{len(self.feeds)}"
        if value.flags.c_contiguous:
            self.feeds[name] = value
            return name
        self.feeds[name] = value.transpose(order)
        return self.node("Transpose", name, perm=np.argsort(order).tolist())

    def step(self, op: str, like: np.ndarray, given: dict[str, Any]) -> str:
        node, x = self.node, given.get("x")
        x = self.tensor(x) if isinstance(x, np.ndarray) else x
        axes = np.atleast_1d(given.get("axis", -1)).tolist()

        def channels(values: np.ndarray) -> np.ndarray:
            return values.reshape(*values.shape, *[1] * (like.ndim - 2))

        if op in _PLAIN:
            return node(_PLAIN[op], *([x] if x else given.values()))
        if op in _REDUCTIONS:
            return node(_REDUCTIONS[op], x, axes, keepdims=0)
        if op in ("reorder", "transpose"):
            x = node("Transpose", x, perm=[axis % like.ndim for axis in given["axes"]]) if op == "transpose" else x
            return node("Cast", x, to=helper.np_dtype_to_tensor_dtype(given.get("dtype", like.dtype)))
        if op == "var":
            centred = node("Sub", x, node("ReduceMean", x, axes))
            return node("ReduceMean", node("Mul", centred, centred), axes, keepdims=0)
        if op == "argmax":
            return node("ArgMax", x if len(axes) == 1 else node("Reshape", x, [-1]), axis=axes[0], keepdims=0)
        if op == "group_norm":
            grouped = node("Reshape", node("Add", x, channels(given["add"])), [len(like), given["groups"], -1])
            ones, zeros = (dp.constant(np.full(given["groups"], value, like.dtype)) for value in (1, 0))
            y = node("Reshape", node("InstanceNormalization", grouped, ones, zeros), list(like.shape))
            return node("Add", node("Mul", y, channels(given["weight"])), channels(given["bias"]))
        if op == "conv2d":
            window = {"strides": [given["stride"]] * 2, "pads": [given["padding"]] * 4, "group": given["groups"]}
            return node("Conv", x, given["weight"], given["bias"], **window)
        if op == "matmul":
            product = node("MatMul", given["a"], given["b"])
            return node("Add", product, dp.constant(given["bias"])) if "bias" in given else product
        return {
            "silu": lambda: node("Mul", x, node("Sigmoid", x)),
            "softmax": lambda: node("Softmax", x, axis=axes[0]),
            "floor_divide": lambda: node("Floor", node("Div", given["a"], given["b"])),
            "batch_norm": lambda: node(
                "BatchNormalization", x, *(dp.constant(given[n]) for n in ("weight", "bias", "mean", "var"))
            ),
            "layer_norm": lambda: node("LayerNormalization", x, given["weight"], given["bias"]),
            "rms_norm": lambda: node("RMSNormalization", node("Add", x, given["residual"]), given["weight"]),
        }[op]()

    def session(self, output: str) -> Any:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        graph = helper.make_graph(
            self.nodes, "row", inputs, [helper.make_empty_tensor_value_info(output)], self.constants
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = dp.get_num_threads(), 3
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def function_of(op: str, arguments: dict[str, Any], result: dp.TensorDesc) -> Callable[[], np.ndarray]:
    graph, like = Graph(), next(iter(arguments.values()))
    y = graph.step(op, like, {name: value for name, value in arguments.items() if name != "post"})
    for name, fields in arguments.get("post", ()):
        y = graph.step(name, like, {"a" if fields else "x": y, **fields})
    order = result.order
    if order == sorted(order):
        session = graph.session(y)
        return lambda: session.run(None, graph.feeds)[0]
    session, back = graph.session(graph.node("Transpose", y, perm=order)), np.argsort(order).tolist()
    return lambda: session.run(None, graph.feeds)[0].transpose(back)
