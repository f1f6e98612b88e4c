"""The ONNX graph of a stored network."""

import os

from skinseg.io.artifacts import Artifact
from skinseg.models.base import ModelData
from skinseg.models.model_files import BUNDLED_DIRECTORY

# Input sides are multiples of this, unless a stored network's `stride` value says otherwise.
STRIDE = 32


def get_stride(data: ModelData) -> int:
    """Return the number that the input sides of the network `data` must be multiples of."""
    return int(data.values.get("stride", STRIDE))


def get_encoder_path(encoder: str) -> str:
    """Return the path of the bundled file with the frozen weights of the timm model `encoder`."""
    return os.path.join(BUNDLED_DIRECTORY, f"{os.path.basename(encoder)}.npz")


def get_graph(data: ModelData) -> bytes:
    """Return the serialised ONNX model of `data`, with the weights of its frozen encoder if it has one."""
    graph = data.arrays["onnx"].tobytes()
    if not data.values.get("frozen_encoder"):
        return graph
    encoder = Artifact(get_encoder_path(data.values["encoder"]), "install skinseg again")
    # Concatenated protobuf messages parse as one merged message.
    return graph + encoder.read_array("onnx").tobytes()
