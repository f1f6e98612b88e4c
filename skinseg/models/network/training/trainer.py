"""The optimisation loop. Each step has its own random seed, so a resumed run matches an uninterrupted one."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError
from skinseg.reporter import Reporter

if TYPE_CHECKING:
    from skinseg.models.fitting import Checkpoint

_CHECKPOINT_INTERVAL_SECONDS = 60
_WARM_UP_FRACTION = 0.04


def select_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def autocast_on_gpu(images: Tensor) -> torch.autocast:
    """Return a bfloat16 autocast context, which is enabled only if `images` is on a GPU that supports bfloat16."""
    is_supported = images.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(images.device.type, torch.bfloat16, enabled=is_supported, cache_enabled=False)


def predict_outputs(network: Callable[[Tensor], tuple[Tensor, ...]], images: Tensor) -> list[Tensor]:
    """Return the outputs of `network` for `images` as float32. They are computed under `autocast_on_gpu`."""
    with autocast_on_gpu(images):
        return [output.float() for output in network(images.contiguous(memory_format=torch.channels_last))]


@contextmanager
def capture_cuda_graphs(network: nn.Module, batch_size: int, crop_size: int) -> Iterator[None]:
    """On a GPU, run `network` as CUDA graphs within the context, for `batch_size` square crops of `crop_size`.

    Without graphs, kernel launch overhead dominates the step time of a small network.
    """
    if select_device().type == "cuda":
        sample = torch.rand(batch_size, 3, crop_size, crop_size, device="cuda").contiguous(
            memory_format=torch.channels_last
        )
        with autocast_on_gpu(sample), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            torch.cuda.make_graphed_callables(_prepare_for_training(network), (sample * 255,))
    yield
    vars(network).pop("forward", None)


def _prepare_for_training(network: nn.Module) -> nn.Module:
    return network.to(select_device(), memory_format=torch.channels_last).train()  # type: ignore[call-overload]


def compute_mask_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return cross-entropy plus batch Dice loss between `logits` and `target`, with the per-pixel `weight`."""
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target, weight)
    predicted, expected = logits.sigmoid() * weight, target * weight
    # With squares in the denominator, the Dice loss is minimal where the prediction equals a soft label.
    dice = (2 * (predicted * expected).sum() + 1) / (predicted.square().sum() + expected.square().sum() + 1)
    return cross_entropy + 1 - dice


def run_training_loop(
    network: nn.Module,
    compute_step_loss: Callable[[int, np.random.Generator], Tensor],
    *,
    steps: int,
    learning_rates: Mapping[str, float],
    is_relative_rate: bool = False,
    seed: int,
    checkpoint: "Checkpoint",
    reporter: Reporter,
) -> None:
    """Train `network` with AdamW, warm-up and cosine decay, resuming from `checkpoint`.

    `compute_step_loss(step, rng)` returns the loss of each of the `steps`, with `rng` derived from `seed`.
    A parameter's peak learning rate is that of the first key of `learning_rates` that is a prefix of its name.
    `is_relative_rate` multiplies it by the parameter's magnitude. A network with folded batch norms needs that, because
    its kernels differ in magnitude by a factor of hundreds.

    Raises SkinsegError if the loss diverges.
    """
    _prepare_for_training(network)
    groups = defaultdict(list)
    for name, parameter in network.named_parameters():
        peak_rate = next(rate for prefix, rate in learning_rates.items() if name.startswith(prefix))
        groups[peak_rate * _compute_weight_scale(parameter) if is_relative_rate else peak_rate].append(parameter)
    optimiser = torch.optim.AdamW(
        [{"params": parameters, "peak": peak_rate} for peak_rate, parameters in groups.items()],
        weight_decay=0.02,
        fused=True,
    )
    first_step = _restore_checkpoint(network, optimiser, checkpoint.load_arrays())
    if first_step:
        reporter.report_warning(f"resuming from step {first_step} of {steps}")
    saved_at = time.monotonic()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for step in reporter.track_progress(range(first_step, steps), steps - first_step, "training steps"):
            rng = np.random.default_rng([seed, step])
            torch.manual_seed(int(rng.integers(1 << 62)))
            factor = min(1, (step + 1) / (_WARM_UP_FRACTION * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * factor
            optimiser.zero_grad()
            loss = compute_step_loss(step, rng)
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 2.0)
            optimiser.step()
            if step + 1 == steps or time.monotonic() - saved_at > _CHECKPOINT_INTERVAL_SECONDS:
                if not loss.isfinite():
                    raise SkinsegError(f"training diverged by step {step + 1}; lower learning_rate")
                checkpoint.save_arrays(_build_checkpoint(network, optimiser, step + 1))
                saved_at = time.monotonic()
    network.eval()


def _compute_weight_scale(parameter: Tensor) -> float:
    """Return the median RMS of the output channels of `parameter`, clamped to a range for kernels or for biases."""
    channel_rms = parameter.detach().reshape(len(parameter), -1).square().mean(1).sqrt()
    return float(channel_rms.median().clamp(*((0.002, 2) if parameter.ndim > 1 else (0.1, 1))))


def _build_checkpoint(network: nn.Module, optimiser: torch.optim.Optimizer, completed_steps: int) -> dict[str, Array]:
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for index, parameter in enumerate(network.parameters()):
        tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in optimiser.state[parameter].items()}
    arrays = {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}
    return {"done": np.array(completed_steps)} | arrays


def _restore_checkpoint(network: nn.Module, optimiser: torch.optim.Optimizer, arrays: dict[str, Array]) -> int:
    """Restore `network` and `optimiser` from the checkpoint `arrays`, and return the number of completed steps."""
    if not arrays:
        return 0
    network.load_state_dict({name: torch.tensor(arrays[f"network/{name}"]) for name in network.state_dict()})
    parameters = list(network.parameters())
    for key in arrays:
        if key.startswith("optimiser/"):
            _, index, name = key.split("/")
            parameter, value = parameters[int(index)], torch.tensor(arrays[key])
            # The fused optimiser needs its moments laid out in memory like their parameter.
            state = torch.empty_like(parameter).copy_(value) if value.ndim else value.to(parameter.device)
            optimiser.state[parameter][name] = state
    return int(arrays["done"])
