"""The estimator of the `network` model type, which is trained with torch and stored as ONNX."""

from skinseg._typing import Array
from skinseg.exceptions import require_extra
from skinseg.models.base import ModelData
from skinseg.models.fitting import TrainingContext, TuningContext, TuningResult, find_logit_threshold
from skinseg.models.network.settings import Settings

__all__ = ["Settings", "train_model", "tune_model"]

# The limit on the absolute logit threshold when `remember` is set. The threshold also affects images that are unlike
# the validation images, where the initial model's predictions must be preserved.
_MAX_FINE_TUNED_OFFSET = 0.5


def train_model(settings: Settings, training: TrainingContext) -> dict[str, Array]:
    """Return `train_student`'s arrays for `settings`. Raises SkinsegError if the `train` extra is not installed."""
    with require_extra("train", "training a network"):
        from skinseg.models.network.training.finetune import train_student
    return train_student(settings, training)


def tune_model(settings: Settings, trained_arrays: dict[str, Array], tuning: TuningContext) -> TuningResult:
    """Return the network in `trained_arrays` with the logit threshold that minimises the loss on `tuning.subset`."""
    from skinseg.models.network.scorer import create_scorer

    values = {key: value.item() for key, value in trained_arrays.items() if key != "onnx"} | {"cut": 0.0}
    arrays = {"onnx": trained_arrays["onnx"]}
    max_offset = _MAX_FINE_TUNED_OFFSET if settings.get_initial_model() and settings.remember else None
    values["cut"], loss = find_logit_threshold(
        create_scorer(ModelData("", settings.kind, values, arrays)), tuning, max_offset=max_offset
    )
    return TuningResult(values, arrays, loss)
