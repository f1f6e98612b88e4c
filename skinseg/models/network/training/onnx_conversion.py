"""Conversion of networks to ONNX and back. The graph is the only stored copy of the weights."""

import logging
import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from skinseg._typing import Array
from skinseg.models.base import ModelData
from skinseg.models.network.export import get_float_weights
from skinseg.models.network.graph import STRIDE, get_graph
from skinseg.models.network.training.architectures import Student

# Smaller tensors are depthwise kernels and biases, which save little space and are most sensitive to rounding.
_MIN_QUANTISED_SIZE = 8192
_OUTPUT_NAMES = ("logits", "faces", "parts")


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each batch norm of `network` into the preceding convolution, in place, as in stored networks."""
    network.eval()
    convolution_name = ""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d):
            convolution_name = name
        elif isinstance(module, nn.BatchNorm2d):
            fused = nn.utils.fuse_conv_bn_eval(network.get_submodule(convolution_name), module)  # type: ignore[type-var]
            network.set_submodule(convolution_name, fused)
            # timm's batch norms include their activation.
            network.set_submodule(name, getattr(module, "act", nn.Identity()))


def convert_to_onnx(network: nn.Module, stride: int = STRIDE) -> onnx.ModelProto:
    """Return `network` as a graph whose input height and width are any multiples of `stride`.

    Large trainable weights are stored as int8 with a scale for each output channel. Inference stays in float32.
    """
    network = network.cpu().to(memory_format=torch.contiguous_format).eval()
    example_input = torch.zeros(1, 3, 4 * stride, 5 * stride)
    dynamic_dimensions = {2: stride * torch.export.Dim("rows", min=1), 3: stride * torch.export.Dim("columns", min=1)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (example_input,),
            input_names=["image"],
            output_names=_OUTPUT_NAMES[: len(network(example_input))],
            dynamic_shapes=[dynamic_dimensions],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter's metadata holds source paths.
    for item in (*graph.input, *graph.output, *graph.value_info, *graph.node):
        del item.metadata_props[:]
    for node in graph.node:
        # Every ReduceMean is over both spatial axes, for which ONNX Runtime's GlobalAveragePool is faster.
        if node.op_type == "ReduceMean":
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output))
    used_names = {name for node in graph.node for name in node.input}
    quantised_names = {name for name, tensor in network.named_parameters() if tensor.numel() >= _MIN_QUANTISED_SIZE}
    tensors, nodes = [], []
    for tensor in (tensor for tensor in graph.initializer if tensor.name in used_names):
        arrays = {tensor.name: numpy_helper.to_array(tensor)}
        if tensor.name in quantised_names:
            arrays = _quantise_weights(tensor.name, arrays[tensor.name])
            nodes.append(helper.make_node("DequantizeLinear", list(arrays), [tensor.name], axis=0))
        tensors += [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    # Knowing which tensors have the same shape lets ONNX Runtime fold sums into convolutions.
    computed_names = {name for node in graph.node for name in node.output}
    shapes = [value for value in graph.value_info if value.name in computed_names]
    compact_graph = helper.make_graph(
        [*nodes, *graph.node], "skinseg", graph.input, graph.output, tensors, value_info=shapes
    )
    return helper.make_model(compact_graph, opset_imports=model.opset_import, ir_version=9)


def _quantise_weights(name: str, weights: Array) -> dict[str, Array]:
    scale = np.maximum(np.abs(weights).reshape(len(weights), -1).max(axis=1), 1e-12) / 127
    return {f"{name}.int8": np.rint(weights.T / scale).T.astype(np.int8, order="C"), f"{name}.scale": scale}


def load_trainable_network(model_data: ModelData) -> nn.Module:
    """Return the torch module of the stored MobileNet network `model_data`, with its batch norms folded."""
    weights = get_float_weights(onnx.load_from_string(get_graph(model_data)).graph)
    tensors = {name: torch.tensor(array) for name, array in weights.items()}
    network = Student(model_data.values["encoder"], pretrained=False)
    fold_batch_norms(network)
    network.match_stored_structure(tensors)
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d):
            weight = tensors[f"{name}.weight"]
            # The exporter drops a bias that is all zeros.
            _replace_weights(layer, weight, tensors.get(f"{name}.bias", torch.zeros(len(weight))))
    return network


def _replace_weights(layer: nn.Conv2d, weight: Tensor, bias: Tensor) -> None:
    """Set the parameters of `layer`, and its channel counts too, because the networks of version 0.2 are pruned."""
    layer.groups = len(weight) if layer.groups > 1 else 1
    layer.out_channels, layer.in_channels = len(weight), weight.shape[1] * layer.groups
    layer.weight = nn.Parameter(weight)
    layer.bias = None if layer.bias is None else nn.Parameter(bias)
