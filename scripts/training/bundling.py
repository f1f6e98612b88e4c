"""Writes the trained network into the package."""

import os

import numpy as np
import onnx

from scripts.training.architecture import LargeNetwork
from scripts.training.config import Recipe
from scripts.training.encoder import STRIDE
from skinseg._typing import Array
from skinseg.io.artifacts import write_artifact
from skinseg.models.model_files import BUNDLED_DIRECTORY
from skinseg.models.network.graph import get_encoder_path
from skinseg.models.network.training.onnx_conversion import convert_to_onnx, fold_batch_norms

_NAME = "network-large"
_ENTRY = {
    "kind": "network",
    "cleanup": {"opening": 0.002, "closing": 0.0, "min_area": 0.0001},
    "validation_loss": None,
    "about": "slow; also finds hair, clothes and facial features",
    "credit": "Clothing Co-Parsing (Yang, Luo and Lin, 2014); FASSEG (Khan et al., 2015); HGR (Kawulok et al., 2014); "
    "PAD-UFES-20 (Pacheco et al., 2020); model-labelled photos from COCO, FairFace, Open Images, Flickr, Pexels, "
    "Pixabay and the US Government Publishing Office; DINOv2 (Oquab et al., 2023). See docs/model-card.md",
}


def bundle_network(recipe: Recipe, network: LargeNetwork) -> None:
    """Convert `network` to ONNX, and store it as the bundled `network-large` and its encoder file."""
    fold_batch_norms(network.decoder)
    model = convert_to_onnx(network, STRIDE)
    # Weights hardly compress, and decompressing them would slow every start.
    encoder_arrays = {"onnx": _serialise_model(_extract_encoder(model))}
    write_artifact(get_encoder_path(recipe.encoder), {"stage": "encoder"}, encoder_arrays, compression_level=0)
    values = {"encoder": recipe.encoder, "size": recipe.input_size, "stride": STRIDE, "cut": recipe.logit_threshold}
    values |= {"faces": True, "parts": True, "frozen_encoder": True}
    meta = {"stage": "tune", "models": {_NAME: _ENTRY | {"values": values}}}
    arrays = {f"{_NAME}/onnx": _serialise_model(model)}
    write_artifact(os.path.join(BUNDLED_DIRECTORY, f"{_NAME}.npz"), meta, arrays, compression_level=0)


def _serialise_model(model: onnx.ModelProto) -> Array:
    return np.frombuffer(model.SerializeToString(), np.uint8)


def _extract_encoder(model: onnx.ModelProto) -> onnx.ModelProto:
    """Move the encoder's tensors out of `model`. They never change, so retraining adds no copy to the git history."""
    encoder = onnx.ModelProto()
    for tensor in sorted(model.graph.initializer, key=lambda tensor: tensor.name):
        if tensor.name.startswith("encoder."):
            encoder.graph.initializer.append(tensor)
            model.graph.initializer.remove(tensor)
    return encoder
