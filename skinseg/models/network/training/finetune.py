"""Training a network on a subset, from an ImageNet encoder or from stored weights."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skinseg._typing import Array
from skinseg.core.geometry import limit_image_size
from skinseg.core.labels import Labels
from skinseg.core.visualisation import render_binary_mask
from skinseg.exceptions import SkinsegError, format_error
from skinseg.models.base import ModelData
from skinseg.models.fitting import Subset, TrainingContext
from skinseg.models.network.graph import get_graph
from skinseg.models.network.runtime import load_graph
from skinseg.models.network.settings import Settings
from skinseg.models.network.training.architectures import Student
from skinseg.models.network.training.augmentations import augment_images
from skinseg.models.network.training.onnx_conversion import convert_to_onnx, fold_batch_norms, load_trainable_network
from skinseg.models.network.training.sampling import CropSampler, ReplayDataset, TrainingExample
from skinseg.models.network.training.trainer import (
    capture_cuda_graphs,
    compute_mask_loss,
    predict_outputs,
    run_training_loop,
    select_device,
)

_DEFAULT_SIZE = 352
# The pretrained encoder has a lower learning rate, so that a small dataset does not degrade its features.
_ENCODER_RATE_FACTOR = 1 / 3
# In fine-tuning, a kernel with this RMS uses `learning_rate`, and other kernels use a proportional rate.
_REFERENCE_WEIGHT_RMS = 0.05
# Where an initial logit exceeds this magnitude, any logit of the same sign that also exceeds it has zero loss.
_CONFIDENT_LOGIT = 6.0

LossFunction = Callable[[Tensor, Tensor, np.random.Generator], Tensor]


def train_student(settings: Settings, training: TrainingContext) -> dict[str, Array]:
    """Train a network on `training.subset`, and return its `onnx` graph and its stored values as arrays.

    Raises SkinsegError if `settings.init`, `settings.encoder` or `settings.folder_weights` is invalid, if the subset
    has only one class and no distillation is used, or if training diverges.
    """
    torch.manual_seed(settings.seed)
    student, values = _load_initial_network(settings, training.initial_model)
    size, subset = settings.size or values["size"], training.subset
    is_fine_tuning = training.initial_model is not None

    def build_example(image: Array, labels: Labels) -> TrainingExample:
        targets = np.dstack([labels.skin_u8, render_binary_mask(labels.get_known_mask())])
        return TrainingExample(limit_image_size(image, 3 * size), limit_image_size(targets, 3 * size))

    sampler = CropSampler(subset.map(build_example), size)
    weights = sampler.compute_edge_weights() * _compute_directory_weights(settings, subset)
    if training.initial_model and settings.remember:
        compute_loss = _create_distillation_loss(student, training.initial_model, settings, size)
        forward_batch_size = 2 * settings.batch
    else:
        subset.require_both_classes(sampler.skin_fractions > 0, sampler.skin_fractions < 1)
        compute_loss = _create_supervised_loss(student)
        forward_batch_size = settings.batch

    def compute_step_loss(_step: int, rng: np.random.Generator) -> Tensor:
        images, targets = sampler.build_batch(sampler.sample_crops(weights, settings.batch, settings.crop, rng), rng)
        return compute_loss(augment_images(images, targets[:, :1], is_neutral_light=is_fine_tuning), targets, rng)

    learning_rate = settings.learning_rate / (_REFERENCE_WEIGHT_RMS if is_fine_tuning else 1)
    with capture_cuda_graphs(student, forward_batch_size, settings.crop):
        run_training_loop(
            student,
            compute_step_loss,
            steps=settings.steps,
            learning_rates={"encoder.": learning_rate * _ENCODER_RATE_FACTOR, "": learning_rate},
            is_relative_rate=is_fine_tuning,
            seed=settings.seed,
            checkpoint=training.checkpoint,
            reporter=subset.reporter,
        )
    fold_batch_norms(student)
    graph = np.frombuffer(convert_to_onnx(student).SerializeToString(), np.uint8)
    return {"onnx": graph} | {key: np.array(value) for key, value in (values | {"size": size}).items()}


def _create_supervised_loss(student: nn.Module) -> LossFunction:
    return lambda images, targets, _rng: _compute_supervised_loss(predict_outputs(student, images * 255)[0], targets)


def _compute_supervised_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return compute_mask_loss(
        functional.interpolate(logits, targets.shape[2:], mode="bilinear"), *targets.split(1, dim=1)
    )


def _create_distillation_loss(
    student: nn.Module, initial_model: ModelData, settings: Settings, size: int
) -> LossFunction:
    """Return the supervised loss plus `settings.remember` times a distillation loss toward `initial_model`.

    Skin logits are distilled on an equal number of replay images, and the other outputs on all images.
    """
    initial_network = copy.deepcopy(student).to(select_device()).eval()
    replay_dataset = ReplayDataset(load_graph(get_graph(initial_model)), size)

    def compute_loss(images: Tensor, targets: Tensor, rng: np.random.Generator) -> Tensor:
        labelled_count = len(images)
        images = torch.cat([images, replay_dataset.sample_batch(labelled_count, settings.crop, rng)]) * 255
        with torch.no_grad():
            initial_skin, *initial_extras = predict_outputs(initial_network, images)
        skin, *extras = predict_outputs(student, images)
        distillation_loss = _compute_distillation_loss(skin[labelled_count:], initial_skin[labelled_count:])
        distillation_loss = distillation_loss + sum(map(_compute_distillation_loss, extras, initial_extras))
        return _compute_supervised_loss(skin[:labelled_count], targets) + settings.remember * distillation_loss

    return compute_loss


def _compute_distillation_loss(logits: Tensor, initial_logits: Tensor) -> Tensor:
    """Return the smooth L1 loss between logits. Probabilities saturate, so they would hide changes far from 0.5."""
    is_confident = (initial_logits.abs() > _CONFIDENT_LOGIT) & (logits * initial_logits.sign() > _CONFIDENT_LOGIT)
    targets = initial_logits.clamp(-_CONFIDENT_LOGIT, _CONFIDENT_LOGIT)
    return (functional.smooth_l1_loss(logits, targets, reduction="none") * ~is_confident).mean()


def _compute_directory_weights(settings: Settings, subset: Subset) -> Array:
    weights = np.ones(len(subset.names))
    for directory, weight in settings.folder_weights.items():
        is_in_directory = np.array([name.startswith(f"{directory.rstrip('/')}/") for name in subset.names])
        if not is_in_directory.any():
            raise SkinsegError(f"folder_weights names '{directory}', which contains no training image")
        weights[is_in_directory] *= weight
    return weights


def _load_initial_network(settings: Settings, initial_model: ModelData | None) -> tuple[nn.Module, dict[str, Any]]:
    if initial_model:
        if initial_model.kind != settings.kind:
            raise SkinsegError(f"init names a {initial_model.kind} model; it must name a network, or be imagenet")
        if initial_model.values.get("frozen_encoder"):
            raise SkinsegError(f"init names {initial_model.name}, which cannot be fine-tuned; use init: network")
        values = {key: value for key, value in initial_model.values.items() if key != "cut"}
        return load_trainable_network(initial_model), values
    try:
        return Student(settings.encoder, pretrained=True), {"encoder": settings.encoder, "size": _DEFAULT_SIZE}
    except (OSError, RuntimeError, AttributeError, ValueError) as error:
        raise SkinsegError(
            f"cannot load the encoder {settings.encoder} ({format_error(error)}); it must be one of timm's MobileNets "
            "(V1 to V4), and the first use downloads it from huggingface.co"
        ) from error
