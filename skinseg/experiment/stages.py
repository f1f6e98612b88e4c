"""The split, train, tune and evaluate stages of an experiment."""

import posixpath
from pathlib import Path
from typing import Any

import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import compute_equivalent_size, compute_scaled_size
from skinseg.core.labels import Labels
from skinseg.core.metrics import Objective, compute_confusion_counts, compute_loss
from skinseg.core.morphology import CleanupSizes, clean_mask, tune_cleanup
from skinseg.datasets.dataset import resize_mask
from skinseg.datasets.file_lists import read_groups, read_list
from skinseg.datasets.validation import report_unpaired, report_warnings
from skinseg.evaluation.aggregation import summarise_groups
from skinseg.evaluation.leakage import (
    compute_pixel_digests,
    encode_training_digests,
    find_leaked_images,
    read_training_digests,
)
from skinseg.evaluation.scoring import score_pairs
from skinseg.exceptions import prefix_errors
from skinseg.experiment.config import SUBSETS, resolve_model_type
from skinseg.experiment.context import DATA_CONTENT_KEY, Experiment
from skinseg.experiment.run_directory import STAGE_FILES, CheckpointFile, RunDirectory
from skinseg.experiment.splitting import SplitGroups, assign_splits, parse_split_record
from skinseg.io.artifacts import Artifact, compute_json_digest
from skinseg.io.filesystem import compute_file_digest
from skinseg.models.base import ModelData
from skinseg.models.fitting import Subset, TrainingContext, TuningContext, TuningResult
from skinseg.models.loading import prefix_array_names
from skinseg.models.model import Model
from skinseg.parallel import map_in_threads

# Tuning the three cleanup sizes needs few images. These limits bound the memory that their masks use.
_MAX_CLEANUP_IMAGES = 40
_MAX_CLEANUP_SIZE = 750  # Pixels, as measured by `compute_equivalent_size`.


def run_split_stage(experiment: Experiment) -> None:
    """Assign the pairs of `experiment` to subsets, validate their masks, and write `split.json`."""
    pairing, split, reporter = experiment.dataset.pair_files(), experiment.config.split, experiment.reporter
    report_unpaired(pairing, "photo", reporter)
    listed_subsets = {name: read_list(path, pairing, reporter) for name, path in split.list_files.items()}
    unlisted_names = [name for name in SUBSETS if name not in listed_subsets]
    # Published lists often lack a validation set, which is then taken out of the training list.
    candidates = (
        set(listed_subsets["train"])
        if "train" in listed_subsets
        else set(pairing.pairs).difference(*listed_subsets.values())
    )
    groups = SplitGroups(
        experiment.dataset, pairing, sorted(candidates.union(*listed_subsets.values())), split, reporter
    )
    subsets = assign_splits(groups.group_pairs(candidates), split) | listed_subsets
    if "train" in listed_subsets:
        subsets["train"] = sorted(candidates.difference(*(subsets[name] for name in unlisted_names)))
    subsets, exclusions = experiment.remove_overlaps(groups, subsets)
    summary = {
        "pairs": len(pairing.pairs),
        "photos_without_mask": len(pairing.unpaired_images),
        "masks_without_photo": len(pairing.unpaired_masks),
        **experiment.validate_masks(subsets)._asdict(),
        **({"left_out": exclusions} if exclusions else {}),
    }
    pair_lists = {name: [pair._asdict() for pair in sorted(subsets[name])] for name in SUBSETS}
    experiment.write_record("split", {"summary": summary} | pair_lists)


def run_train_stage(experiment: Experiment) -> None:
    """Fit each trainable model of `experiment` to the training subset, and write `trained.npz`."""
    config, registry, arrays_by_model = experiment.config, experiment.models, {}
    if config.trainable_models:
        subset = experiment.get_subset("train")
        data_key = [
            experiment.compute_split_inputs() | experiment.compute_data_inputs("train"),
            experiment.get_pairs("train"),
        ]
    for name, settings in config.trainable_models.items():
        key = compute_json_digest([data_key, registry.compute_training_key(name)])
        checkpoint = CheckpointFile(
            config.run_dir / "checkpoints" / f"{name}.npz", key, experiment.run_directory.overwrite
        )
        initial_model = registry.initial_models.get(name)
        with prefix_errors(f"models.{name}"):
            context = TrainingContext(subset, checkpoint, initial_model.data if initial_model else None)
            arrays_by_model[name] = resolve_model_type(settings.kind).load_estimator().train_model(settings, context)
    experiment.write_record("train", {}, prefix_array_names(arrays_by_model.items()))


def run_tune_stage(experiment: Experiment) -> None:
    """Tune each trained model of `experiment` and its cleanup on the validation subset, and write `tuned.npz`."""
    config, train_artifact = experiment.config, experiment.run_directory.open_artifact("train")
    if not config.trainable_models:
        experiment.write_record("tune", {"models": {}}, {})
        return
    subset = experiment.get_subset("validation")
    results: dict[str, TuningResult] = {}
    model_data: dict[str, ModelData] = {}
    for name in config.get_tuning_order():
        settings = config.trainable_models[name]
        context = TuningContext(
            subset, config.objective, [model_data[member] for member in settings.get_member_names()]
        )
        with prefix_errors(f"models.{name}"):
            estimator = resolve_model_type(settings.kind).load_estimator()
            results[name] = estimator.tune_model(settings, train_artifact.read_arrays(f"{name}/"), context)
        model_data[name] = ModelData(name, settings.kind, results[name].values, results[name].arrays)
    models = [
        Model(model_data[name], resolve_model_type(settings.kind).create_scorer(model_data[name]))
        for name, settings in config.trainable_models.items()
    ]
    entries: dict[str, Any] = {
        model.name: {
            "kind": model.kind,
            "values": model.data.values,
            "cleanup": cleanup._asdict(),
            "validation_loss": results[model.name].loss,
            "notes": list(results[model.name].warnings),
        }
        for model, cleanup in zip(models, _tune_cleanup_sizes(models, subset, config.objective), strict=True)
    }
    arrays = prefix_array_names((model.name, model.data.arrays) for model in models)
    digests = compute_pixel_digests(experiment.dataset, experiment.subsets["train"] + experiment.subsets["validation"])
    inherited_digests = {name: _get_training_digests(experiment, name) for name in config.trainable_models}
    experiment.write_record("tune", {"models": entries} | encode_training_digests(digests, inherited_digests), arrays)


def _tune_cleanup_sizes(models: list[Model], subset: Subset, objective: Objective) -> list[CleanupSizes]:
    def predict_masks(image: Array, labels: Labels) -> tuple[Labels, list[Array]]:
        shape = compute_scaled_size(image, min(1, _MAX_CLEANUP_SIZE / compute_equivalent_size(image)))[::-1]
        masks = [resize_mask(model.segment(image).mask, shape) for model in models]
        return labels.apply_transform(lambda array: resize_mask(array, shape)), masks

    examples = list(subset.map(predict_masks, max_count=_MAX_CLEANUP_IMAGES))

    def tune_model(index: int) -> CleanupSizes:
        def compute_pooled_loss(sizes: CleanupSizes) -> float:
            counts = [compute_confusion_counts(clean_mask(masks[index], sizes), labels) for labels, masks in examples]
            return float(compute_loss(np.sum(counts, axis=0), objective))

        return tune_cleanup(compute_pooled_loss)

    return list(map_in_threads(tune_model, range(len(models))))


def run_evaluate_stage(experiment: Experiment, *, use_cache: bool) -> None:
    """Score every entry of `experiment` on the test subset, and write `evaluation.json`.

    With `use_cache`, an entry's stored counts are reused if neither its model nor the test images have changed.
    """
    config, files, pairs = experiment.config, experiment.run_directory, experiment.get_pairs("test")
    image_names, by_colour = [pair.image for pair in pairs], config.groups == "colour"
    groups = [posixpath.dirname(name) for name in image_names] if config.groups == "folder" else None
    if isinstance(config.groups, Path):
        group_by_pair = read_groups(config.groups, experiment.pairing, experiment.reporter)
        groups = [group_by_pair.get(pair, "") for pair in pairs]
    data_key = compute_json_digest([config.data.to_json_dict(), list(experiment.compute_digests(pairs).items())])
    entries = {name: experiment.models.get_entry(name, image_names) for name in experiment.models.list_names()}
    keys = {name: compute_json_digest([data_key, entry.key]) for name, entry in entries.items()}
    cached_scores = files.read_record("evaluate")["models"] if use_cache and files.is_generated("evaluate") else {}
    scores = {name: row for name, row in cached_scores.items() if name in keys and row.get("key") == keys[name]}
    predictors = {name: entry.predictor for name, entry in entries.items() if name not in scores}
    if predictors or by_colour:
        result = score_pairs(predictors, experiment.dataset.read_pair, pairs, experiment.reporter, by_colour=by_colour)
        report_warnings(result.mask_stats, experiment.reporter)
        scores |= result.entries
        groups = result.colour_groups if by_colour else groups
    models: dict[str, Any] = {}
    for name, entry in entries.items():
        counts = {key: value for key, value in scores[name].items() if key not in ("groups", "leaked_images")}
        models[name] = counts | {"about": entry.description, "key": keys[name]}
        if groups:
            models[name]["groups"] = summarise_groups(counts, groups, image_names)
        if leaked_images := find_leaked_images(_get_training_digests(experiment, name), experiment.dataset, pairs):
            models[name]["leaked_images"] = leaked_images
    tuned_models = files.read_record("tune")["models"]
    main_model = min(tuned_models, key=lambda name: tuned_models[name]["validation_loss"], default=next(iter(models)))
    published = {"published": config.published} if config.published else {}
    experiment.write_record("evaluate", {"images": image_names, "main": main_model, **published, "models": models})


def _get_training_digests(experiment: Experiment, name: str) -> set[str]:
    """Return the pixel digests of the training images of entry `name`'s source model, where they are known."""
    if not (source := experiment.models.find_source_model(name)):
        return set()
    return read_training_digests(*source) or _recover_digests(experiment, source[0])


def _recover_digests(experiment: Experiment, artifact: Artifact) -> set[str]:
    """Return the training digests of an `artifact` from version 0.1 or 0.2, which did not store them.

    They are recomputed from the split in its run directory. The result is empty unless that run used the same dataset
    as `experiment`.
    """
    files, record = RunDirectory(Path(artifact.path).parent, "CONFIG", overwrite=False), artifact.meta
    for stage in ("train", "split"):
        expected_digest = record.get("inputs", {}).get(STAGE_FILES[stage])
        if not files.has_file(stage) or compute_file_digest(files.get_path(stage)) != expected_digest:
            return set()
        record = files.read_record(stage)
        if (
            stage == "train"
            and record["inputs"][DATA_CONTENT_KEY] != experiment.compute_data_inputs(stage)[DATA_CONTENT_KEY]
        ):
            return set()
    subsets = parse_split_record(record, files.get_path("split"))
    return set(compute_pixel_digests(experiment.dataset, subsets["train"] + subsets["validation"]))
