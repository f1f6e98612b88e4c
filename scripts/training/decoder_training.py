"""Trains the decoder of `network-large` on the partial labels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scripts.training.architecture import MAX_BASE_LOGIT, LargeNetwork
from scripts.training.config import Run
from scripts.training.encoder import FrozenEncoder
from scripts.training.sampling import compute_sampling_weights, sample_crop
from skinseg.cli.console import ConsoleReporter
from skinseg.experiment.run_directory import CheckpointFile
from skinseg.models.network.training.onnx_conversion import load_trainable_network
from skinseg.models.network.training.trainer import run_training_loop, select_device

_WEAK_NEGATIVE_WEIGHT = 0.4
# Skin, then each of NON_SKIN_PARTS.
_CHANNEL_WEIGHTS = (1.0, 0.1, 0.1, 0.1, 0.1, 0.35, 0.35)
_BASE_DROPOUT_PROBABILITY = 0.35


def get_checkpoint(run: Run) -> CheckpointFile:
    """Return the decoder's checkpoint in `run`. Any change of the recipe's training keys invalidates it."""
    return CheckpointFile(
        run.directory / "checkpoint.npz", run.recipe.model_dump_json(exclude={"input_size", "logit_threshold"})
    )


def train_decoder(run: Run) -> LargeNetwork:
    """Return the trained network. Training resumes from the run's checkpoint, and is skipped if that is complete."""
    recipe, weights_by_name, device = run.recipe, compute_sampling_weights(run), select_device()
    names, weights = list(weights_by_name), torch.tensor(list(weights_by_name.values()))
    encoder = FrozenEncoder(recipe.encoder)
    torch.manual_seed(recipe.seed)
    base = load_trainable_network(run.load_released_network(recipe.base_commit).data)
    network = LargeNetwork(encoder, base).to(device)

    def compute_step_loss(step: int, _rng: np.random.Generator) -> Tensor:
        indices = torch.multinomial(weights, recipe.batch_size, replacement=True).tolist()
        hard_count = recipe.batch_size // 2 if step >= recipe.hard_crop_start_step else 0
        crops = [
            sample_crop(run, names[index], is_hard=position < hard_count) for position, index in enumerate(indices)
        ]
        images, labels = torch.stack(crops).to(device).tensor_split([3], 1)
        images = images.contiguous(memory_format=torch.channels_last)
        outputs = network.decode_logits(images, _drop_base_logits(network.run_base(images)[0]))
        logits = torch.cat([functional.interpolate(output, images.shape[2:], mode="bilinear") for output in outputs], 1)
        return _compute_loss(logits, labels, ignore_weak_positives=step > recipe.steps // 8)

    run_training_loop(
        network.decoder,
        compute_step_loss,
        steps=recipe.steps,
        learning_rates={"": recipe.learning_rate},
        seed=recipe.seed,
        checkpoint=get_checkpoint(run),
        reporter=ConsoleReporter(),
    )
    return network.eval()


def _drop_base_logits(logits: Tensor) -> Tensor:
    """Erase the skin from random regions of `logits`. Otherwise the decoder copies their false negatives."""
    field = functional.interpolate(logits.new_empty(len(logits), 1, 3, 3).normal_(), logits.shape[2:], mode="bilinear")
    is_dropped = logits.new_empty(len(logits), 1, 1, 1).uniform_() < _BASE_DROPOUT_PROBABILITY
    erased_logit = logits.new_empty(len(logits), 1, 1, 1).uniform_(-MAX_BASE_LOGIT, -2)
    return torch.lerp(logits, logits.minimum(erased_logit), (4 * field + 2).clamp(0, 1) * is_dropped)


def _compute_loss(logits: Tensor, labels: Tensor, *, ignore_weak_positives: bool) -> Tensor:
    """Return cross-entropy plus Dice of `logits` on the labelled pixels of each channel."""
    target, known, weak = labels.chunk(3, 1)
    # Once the decoder is competent, a positive on a weak negative is most often an unlabelled person.
    weight = known + _WEAK_NEGATIVE_WEIGHT * weak * ((logits.detach() < 0.5) | (not ignore_weak_positives))
    target = (target / (known + weak).clamp(min=1e-3)).clamp(max=1)
    # Parts are read only off the skin.
    weight = torch.cat([weight[:, :1], weight[:, 1:] * (1 - 0.9 * target[:, :1])], 1)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target, weight, reduction="none").mean(
        (0, 2, 3)
    )
    probability = logits.sigmoid() * weight
    overlap, total = (probability * target).sum((2, 3)), (probability + target * weight).sum((2, 3))
    is_present = (target * weight).sum((2, 3)) > 20
    dice = ((1 - (2 * overlap + 50) / (total + 50)) * is_present).sum(0) / is_present.sum(0).clamp(min=2)
    return ((4 * cross_entropy + dice) * logits.new_tensor(_CHANNEL_WEIGHTS)).sum()
