"""`evaluate`: scoring models or predicted masks on labelled images without a config, and its JSON output."""

import os
import posixpath
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from skinseg._typing import StrPath
from skinseg.core.options import MAX_MEGAPIXELS, Options
from skinseg.datasets.dataset import Dataset
from skinseg.datasets.file_lists import read_groups, split_column
from skinseg.datasets.label_source import LabelOptions, MaskOrientation
from skinseg.datasets.label_spec import RawLabelSpec, parse_ignore_spec, parse_label_spec
from skinseg.datasets.pairing import Pair
from skinseg.datasets.validation import compute_mask_stats, report_unpaired, validate_masks
from skinseg.evaluation.aggregation import summarise_groups
from skinseg.evaluation.arguments import check_arguments
from skinseg.evaluation.leakage import find_leaked_images, read_training_digests
from skinseg.evaluation.results import Evaluation
from skinseg.evaluation.scoring import MaskOnlyPredictor, MaskPredictor, ModelPredictor, Predictor, score_pairs
from skinseg.exceptions import SkinsegError, format_examples
from skinseg.io.artifacts import Artifact, encode_record
from skinseg.io.overwrite import OutputGuard, check_not_inputs
from skinseg.models.loading import read_model
from skinseg.models.model import Model
from skinseg.models.model_files import find_model
from skinseg.parallel import map_in_threads
from skinseg.reporter import CollectingReporter, Reporter

Models = Model | StrPath | Sequence[Model | StrPath] | Mapping[str, Model | StrPath] | None
_PREDICTIONS_NAME = "predictions"
_VALIDATION_SAMPLE_SIZE = 24


def guard_scores_file(
    path: StrPath, input_paths: Iterable[StrPath], input_digests: Sequence[str], overwrite: bool
) -> OutputGuard:
    """Return the `OutputGuard` for a scores file at `path`, computed from inputs with `input_digests`.

    Raises SkinsegError if `path` is one of `input_paths`, or if replacing it requires `overwrite` and that is false.
    """
    check_not_inputs([path], input_paths)
    hint = "choose another path, or set overwrite (--overwrite)"
    guard = OutputGuard("scores", input_digests, overwrite=overwrite, is_explicit_path=True, hint=hint)
    guard.check_path(path)
    return guard


def write_scores_file(path: StrPath, record: dict[str, Any], guard: OutputGuard) -> None:
    """Write the evaluation `record` to `path` as JSON, through the `guard` from `guard_scores_file`."""
    # The provenance record has a digest of every input, and only a sidecar file has the capacity for that.
    guard.write_file(path, encode_record(record), "sidecar")


def evaluate(
    model: Models = None,
    *,
    masks: StrPath,
    images: StrPath | None = None,
    predictions: StrPath | None = None,
    skin: RawLabelSpec = "auto",
    ignore: RawLabelSpec | None = None,
    predicted_skin: RawLabelSpec = "auto",
    image_pattern: str | None = None,
    mask_pattern: str | None = None,
    mask_orientation: MaskOrientation = "auto",
    groups: StrPath | None = None,
    by_folder: bool = False,
    by_colour: bool = False,
    threshold: float = 0.5,
    detail: float = 1.0,
    max_megapixels: float = MAX_MEGAPIXELS,
    json: StrPath | None = None,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> Evaluation:
    """Score models, or the masks that another tool predicted, against ground-truth labels.

    Parameters
    ----------
    model : Model, str, path, list or dict, optional
        A `Model` or an argument of `load_model`, or a list or a dict by name of those. None is the default model.
    masks : path
        The ground truth: a directory of mask files or labelme files, or a COCO file.
    images : path, optional
        The directory of images. It is required unless `predictions` is given.
    predictions : path, optional
        Predicted masks to score instead of `model`, in any format that `masks` accepts.
    skin, ignore, predicted_skin : str, int or list
        The label values, colours or classes of skin in `masks`, unknown pixels in `masks`, and skin in `predictions`.
    image_pattern, mask_pattern : str, optional
        Patterns that filter the relative paths. Files are paired by the text that the `*` wildcards match.
    mask_orientation : {"auto", "upright", "stored"}
        Whether the masks match the images after ("upright") or before ("stored") the EXIF orientation is applied.
    groups : path, optional
        A CSV file that assigns each image to a group. A `:COLUMN` suffix selects the group column.
    by_folder, by_colour : bool
        Group the images by directory, or by the Monk swatch of their labelled skin, instead of by `groups`.
    threshold, detail : float
        As in `Model.segment`.
    max_megapixels : float
        The size limit for images and masks.
    json : path, optional
        A file to write the result's `record` to.
    overwrite : bool
        Replace `json` even if it is not an unmodified result for the same inputs.
    reporter : Reporter, optional
        Receives progress and warnings. By default the warnings are collected in the result's `notes`.

    Returns
    -------
    Evaluation
        The scores of each model.

    Raises
    ------
    ValueError
        If an argument is invalid or conflicts with another.
    SkinsegError
        If a file is unreadable, the labels are ambiguous, or `json` may not be replaced.

    Examples
    --------
    >>> import pathlib, tempfile, skinseg
    >>> from PIL import Image
    >>> model = skinseg.Model.from_function(lambda rgb: rgb[..., 0] > rgb[..., 2])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (8, 8), "tan").save(pathlib.Path(directory, "a.png"))
    ...     Image.new("L", (8, 8), "white").save(pathlib.Path(directory, "a_mask.png"))
    ...     result = skinseg.evaluate(model, images=directory, masks=directory, skin="white")
    >>> result.pooled.f1
    1.0
    """
    arguments = {"model": model, "masks": masks, "images": images, "predictions": predictions, "groups": groups}
    flags = {"by_folder": by_folder or None, "by_colour": by_colour or None}
    check_arguments([name for name, value in (arguments | flags).items() if value is not None])
    if mask_orientation not in get_args(MaskOrientation):
        raise ValueError(f"mask_orientation must be auto, upright or stored, not {mask_orientation!r}")
    for path, may_be_file in ((images, False), (masks, True), (predictions, True)):
        if path is not None and not (os.path.isdir(path) or (may_be_file and os.path.isfile(path))):
            raise SkinsegError(f"{os.fspath(path)}: no such directory{' or file' * may_be_file}")
    collector = CollectingReporter()
    reporter, options = reporter or collector, Options(threshold, detail=detail)
    label_options = LabelOptions(parse_label_spec(skin), parse_ignore_spec(ignore), mask_orientation, max_megapixels)
    prediction_options = label_options._replace(
        skin=parse_label_spec(predicted_skin, "predicted_skin (--predicted-skin)"), ignore=None
    )
    dataset = Dataset(Path(images or predictions or ""), Path(masks), label_options, image_pattern, mask_pattern)
    mask_only = MaskOnlyPredictor(dataset, prediction_options) if images is None else None
    dataset = mask_only.dataset if mask_only else dataset
    pairing = dataset.pair_files()
    report_unpaired(pairing, "prediction" if mask_only else "image", reporter)
    pairs, input_paths = pairing.pairs, [split_column(Path(groups))[0]] if groups else []
    predictors: dict[str, Predictor] = {}
    training_digests, digests = {}, []
    if mask_only:
        predictors[_PREDICTIONS_NAME] = mask_only
    elif predictions is not None:
        mask_predictor = MaskPredictor(
            replace(dataset, masks=Path(predictions), label_options=prediction_options, mask_pattern=None)
        )
        predictors[_PREDICTIONS_NAME], pairs = mask_predictor, _select_predicted_pairs(pairs, mask_predictor, reporter)
        input_paths += mask_predictor.dataset.input_paths
        digests += mask_predictor.compute_digests([pair.image for pair in pairs]) if json else []
    else:
        for name, (loaded_model, artifact) in _load_models(model).items():
            predictors[name] = ModelPredictor(loaded_model, options)
            if artifact:
                training_digests[name] = read_training_digests(artifact, loaded_model.name)
                input_paths.append(Path(artifact.path))
    if json:
        pair_digests = map_in_threads(mask_only.compute_digests if mask_only else dataset.compute_digests, pairs)
        digests += map(" ".join, pair_digests)
        guard = guard_scores_file(json, [*input_paths, *(mask_only or dataset).input_paths], digests, overwrite)

    image_names = [pair.image for pair in pairs]
    group_names = [posixpath.dirname(name) for name in image_names] if by_folder else None
    if groups:
        group_by_pair = read_groups(Path(groups), pairing, reporter)
        group_names = [group_by_pair.get(pair, "") for pair in pairs]
    if not mask_only:
        _validate_sample(dataset, pairs)
    read_pair = mask_only.read_pair if mask_only else dataset.read_pair
    scores = score_pairs(predictors, read_pair, pairs, reporter, by_colour=by_colour)
    summary = validate_masks(scores.mask_stats, dataset.masks, label_options, reporter)
    reporter.report_warning(f"{len(pairs)} pairs; encoding: {summary.encoding}; skin share: {summary.skin_share:.1%}")
    if reporter is collector:
        for message in (message for stats in scores.mask_stats for message in stats.warnings):
            warnings.warn(message, stacklevel=2)
    for name, entry in scores.entries.items():
        if by_colour or group_names:
            entry["groups"] = summarise_groups(entry, group_names or scores.colour_groups, image_names)
        if leaked_images := find_leaked_images(training_digests.get(name, ()), dataset, pairs):
            entry["leaked_images"] = leaked_images
    unpaired = {"images": pairing.unpaired_images, "masks": pairing.unpaired_masks}
    record = {"stage": "evaluate", "unpaired": unpaired, "images": image_names, "models": scores.entries}
    if json:
        write_scores_file(json, record, guard)
    return Evaluation(record, collector.warnings)


def _load_models(models: Models) -> dict[str, tuple[Model, Artifact | None]]:
    """Return each of `models` under a unique name, with its artifact, which is None for a `Model` instance."""

    def resolve_model(model: object) -> tuple[Model, Artifact | None]:
        if isinstance(model, Model):
            return model, None
        if not isinstance(model, str | os.PathLike | None):
            raise ValueError(f"expected a Model or its name, not {model!r}; wrap a function with Model.from_function")
        artifact, name = find_model(model)
        return read_model(artifact, name), artifact

    if isinstance(models, Mapping):
        by_name = {str(name): resolve_model(model) for name, model in models.items()}
    else:
        by_name = {}
        model_list = models if isinstance(models, list | tuple) else [models]
        for number, (model, artifact) in enumerate(map(resolve_model, model_list), 1):
            by_name[f"{model.name}.{number}" if model.name in by_name else model.name] = model, artifact
    if not by_name:
        raise ValueError("model must contain at least one model")
    return by_name


def _select_predicted_pairs(pairs: list[Pair], predictor: MaskPredictor, reporter: Reporter) -> list[Pair]:
    missing = [pair.image for pair in pairs if pair.image not in predictor.pairs]
    if len(missing) == len(pairs):
        raise SkinsegError("no image has both a mask and a prediction; check the paths of masks and predictions")
    if missing:
        reporter.report_warning(f"excluded {len(missing)} images without a prediction: {format_examples(missing)}")
    return [pair for pair in pairs if pair.image in predictor.pairs]


def _validate_sample(dataset: Dataset, pairs: list[Pair]) -> None:
    """Fail before scoring a large dataset with invalid masks: validate a sample of `pairs`, and all if that fails."""

    def validate_pairs(subset: list[Pair]) -> None:
        mask_stats = map_in_threads(lambda pair: compute_mask_stats(pair.masks[0], dataset.read_pair(pair)[1]), subset)
        validate_masks(list(mask_stats), dataset.masks, dataset.label_options, Reporter())

    if len(pairs) > 10 * _VALIDATION_SAMPLE_SIZE:
        try:
            validate_pairs(pairs[:: len(pairs) // _VALIDATION_SAMPLE_SIZE])
        except SkinsegError:
            validate_pairs(pairs)
