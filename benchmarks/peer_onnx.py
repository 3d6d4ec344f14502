"""The suites' problems in ONNX Runtime and OpenVINO.

ONNX has no strides, so a channels-last tensor goes in as it lies in memory, behind a Transpose that an optimiser is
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
        outputs = [f"v{len(self.nodes)}", *["indices"] * (kind == "TopK")]
        self.nodes.append(helper.make_node(kind, names, outputs, **attrs))
        return outputs[0]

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
        if op.startswith("conv_transpose"):
            count = like.ndim - 2
            window = {"strides": [given["stride"]] * count, "pads": [given["padding"]] * 2 * count}
            extra = [given.get("output_padding", 0)] * count
            return node("ConvTranspose", x, given["weight"], given["bias"], output_padding=extra, **window)
        if op == "interpolate":
            mode = {"nearest": "nearest", "bicubic": "cubic"}.get(given["mode"], "linear")
            places = (
                "asymmetric" if mode == "nearest" else "align_corners" if given.get("align_corners") else "half_pixel"
            )
            sizes = given.get("size") or [size * given["scale_factor"] for size in like.shape[2:]]
            options = {"mode": mode, "coordinate_transformation_mode": places, "nearest_mode": "floor"}
            return node("Resize", x, "", "", [*like.shape[:2], *sizes], **options)
        if op == "rope":
            cos, sin = (np.broadcast_to(given[n], (len(like), *given[n].shape)).copy() for n in ("cos", "sin"))
            return node("RotaryEmbedding", x, cos, sin, interleaved=int(given.get("interleaved", False)))
        if op == "matmul":
            product = node("MatMul", given["a"], given["b"])
            return node("Add", product, dp.constant(given["bias"])) if "bias" in given else product
        return {
            "attention": lambda: node("Attention", *(given[n] for n in "qkv"), is_causal=int(given.get("causal", 0))),
            "pad": lambda: node("Pad", x, np.ravel(given["pad_width"], "F").tolist(), mode=given["mode"]),
            "cumsum": lambda: node("CumSum", x, axes[0]),
            "topk": lambda: node("TopK", x, [given["k"]]),
            "silu": lambda: node("Mul", x, node("Sigmoid", x)),
            "softmax": lambda: node("Softmax", x, axis=axes[0]),
            "floor_divide": lambda: node("Floor", node("Div", given["a"], given["b"])),
            "batch_norm": lambda: node(
                "BatchNormalization", x, *(dp.constant(given[n]) for n in ("weight", "bias", "mean", "var"))
            ),
            "layer_norm": lambda: node("LayerNormalization", x, given["weight"], given["bias"]),
            "rms_norm": lambda: node("RMSNormalization", node("Add", x, given["residual"]), given["weight"]),
        }[op]()

    def model(self, output: str) -> bytes:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [output, *(name for node in self.nodes for name in node.output[1:])]
        graph = helper.make_graph(
            self.nodes, "row", inputs, map(helper.make_empty_tensor_value_info, outputs), self.constants
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10).SerializeToString()


def _in_onnx_runtime(model: bytes, feeds: dict[str, np.ndarray]) -> Callable[[], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = dp.get_num_threads(), 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)[0]


def _in_openvino(model: bytes, feeds: dict[str, np.ndarray]) -> Callable[[], np.ndarray]:
    import openvino

    # It would otherwise compute in bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": dp.get_num_threads()}
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def function_of(op: str, arguments: dict[str, Any], result: dp.TensorDesc, openvino: bool) -> Callable[[], np.ndarray]:
    graph, like = Graph(), next(iter(arguments.values()))
    y = graph.step(op, like, {name: value for name, value in arguments.items() if name != "post"})
    for name, fields in arguments.get("post", ()):
        y = graph.step(name, like, {"a" if fields else "x": y, **fields})
    order, runner = result.order, _in_openvino if openvino else _in_onnx_runtime
    if order == sorted(order):
        return runner(graph.model(y), graph.feeds)
    run, back = runner(graph.model(graph.node("Transpose", y, perm=order)), graph.feeds), np.argsort(order).tolist()
    return lambda: run().transpose(back)
