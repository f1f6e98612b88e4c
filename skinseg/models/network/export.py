"""A stored network as one standalone ONNX file."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError
from skinseg.models.base import ModelData
from skinseg.models.network.graph import get_graph, get_stride
from skinseg.version import __version__

# In ONNX's text format. The stored graph takes sides that are multiples of the stride, so the input is padded.
_PADDING_NODES = """
    size = Shape<start = 2>(image)
    negated = Neg(size)
    padding = Mod(negated, stride)
    origin = Constant<value = int64[2] {0, 0}>()
    pads = Concat<axis = 0>(origin, origin, origin, padding)
    padded = Pad<mode = "edge">(image, pads)
    padded_size = Add(size, padding)
    axes = Constant<value = int64[2] {2, 3}>()
"""
_SKIN_NODES = """
    enlarged = Resize<mode = "linear", axes = [2, 3]>(logits, , , padded_size)
    shifted = Sub(enlarged, cut)
    padded_skin = Sigmoid(shifted)
    skin = Slice(padded_skin, origin, size, axes)
"""
_FACE_NODES = """
    first = Constant<value = int64[1] {0}>()
    second = Constant<value = int64[1] {1}>()
    small_face = Slice(faces, first, second, second)
    face_logits = Resize<mode = "linear", axes = [2, 3]>(small_face, , , padded_size)
    padded_face = Sigmoid(face_logits)
    face = Slice(padded_face, origin, size, axes)
"""


def get_float_weights(graph: onnx.GraphProto) -> dict[str, Array]:
    """Return the tensors of `graph` by name, with its int8 kernels converted to float32."""
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            integers, scale = map(tensors.pop, node.input)
            tensors[node.output[0]] = (integers.T * scale).T
    return tensors


def build_standalone_graph(data: ModelData) -> bytes:
    """Return the network `data` as a serialised ONNX model without quantisation operators, which some runtimes lack.

    Its input is `image`, (N, 3, h, w) RGB in [0, 255]. Its outputs are `skin` and, if the network finds faces, `face`,
    each (N, 1, h, w) in [0, 1]. Raises SkinsegError if `data` is not a network.
    """
    if data.kind != "network":
        raise SkinsegError(f"{data.name} is a {data.kind} model; only a network can be exported")
    model = onnx.load_from_string(get_graph(data))
    constants: dict[str, Array] = {
        "cut": np.array(data.values["cut"], np.float32),
        "stride": np.array([get_stride(data)], np.int64),
    }
    weights = get_float_weights(model.graph) | constants
    network_nodes = [node for node in model.graph.node if node.op_type != "DequantizeLinear"]
    for node in network_nodes:
        node.input[:] = ["padded" if name == "image" else name for name in node.input]
    outputs = {"skin": _SKIN_NODES} | ({"face": _FACE_NODES} if data.values.get("faces") else {})
    graph = helper.make_graph(
        [*_parse_nodes(_PADDING_NODES), *network_nodes, *_parse_nodes("".join(outputs.values()))],
        "skinseg",
        [_make_value_info("image", 3)],
        [_make_value_info(name, 1) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    exported = helper.make_model(
        graph,
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        producer_name="skinseg",
        producer_version=__version__,
    )
    return exported.SerializeToString()


def _parse_nodes(text: str) -> list[onnx.NodeProto]:
    return list(parser.parse_graph(f"part () => () {{{text}}}").node)


def _make_value_info(name: str, channel_count: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", channel_count, "height", "width"])
