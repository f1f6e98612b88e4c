"""Running one stage, or all stale stages, after checking that their files may be written."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from skinseg._typing import StrPath
from skinseg.datasets.file_lists import split_column
from skinseg.evaluation.results import Evaluation
from skinseg.exceptions import SkinsegError
from skinseg.experiment import stages
from skinseg.experiment.config import MasksConfig
from skinseg.experiment.config_loader import Overrides, list_config_files, load_config
from skinseg.experiment.context import CUSTOM_CODE_KEY, DATA_CONTENT_KEY, SPLIT_SETTINGS_KEY, Experiment
from skinseg.experiment.run_directory import STAGE_FILES, STAGES
from skinseg.io.filesystem import compute_file_digest, get_file_id, remove_stale_temp_files
from skinseg.io.overwrite import check_not_inputs
from skinseg.models.model_files import BUNDLED_MODELS, split_model_name
from skinseg.reporter import CollectingReporter, Reporter


def run(config: StrPath, overrides: Overrides = (), *, overwrite: bool = False) -> Evaluation:
    """Do what `skinseg run` does, and return the scores on the test photos. The files go to the config's `run_dir`.

    `overrides` are those of `--set`, as a dict such as `{"split.seed": 1}` or a list of `KEY=VALUE`.

    >>> import pathlib, tempfile, skimage.data, skinseg
    >>> from PIL import Image
    >>> photo = skimage.data.astronaut()
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     Image.fromarray(photo).save(folder / "a.png")
    ...     Image.fromarray(skinseg.load_model().segment(photo).mask).save(folder / "a_mask.png")
    ...     _ = (folder / "c.yaml").write_text("data: {images: ., masks: .}\\nsplit: {test: 100%}")
    ...     result = skinseg.run(folder / "c.yaml", {"models.net": {"kind": "stored", "model": "network"}})
    >>> result["net"].pooled.f1
    1.0
    """
    if isinstance(overrides, str):
        raise ValueError("overrides must be a dict or a list, such as {'split.seed': 1}")
    notes = CollectingReporter()
    with open_experiment(config, overrides, notes, overwrite=overwrite) as experiment:
        for _ in run_all(experiment):
            pass
        return Evaluation(experiment.files.read_record("evaluate"), notes.warnings)


@contextmanager
def open_experiment(
    config: StrPath, overrides: Overrides, reporter: Reporter, *, overwrite: bool
) -> Iterator[Experiment]:
    """Load `config`, and keep other runs out of its run directory until the block ends."""
    options = [f"{key}={value}" for key, value in overrides.items()] if isinstance(overrides, Mapping) else overrides
    name = shlex.join([str(config), *(word for option in options for word in ("--set", option))])
    experiment = Experiment(load_config(Path(config), overrides), Path(config), name, reporter, overwrite=overwrite)
    with experiment.files:
        yield experiment


def run_stage(experiment: Experiment, stage: str) -> None:
    """Run `stage` even if it is up to date. Raises SkinsegError if an earlier stage is not."""
    files = experiment.files
    for earlier in STAGES[: STAGES.index(stage)]:
        if reason := _get_stale_reason(experiment, earlier):
            raise SkinsegError(f"{files.get_path(earlier)} {reason}; run: {files.get_command(earlier)}")
    # Another version may have assigned the same images differently, and a stored split must not change unasked.
    if (
        stage == "split"
        and files.is_generated(stage)
        and not files.overwrite
        and not _get_stale_reason(experiment, stage)
    ):
        experiment.reporter.warn(f"{stage}: up to date")
        return
    check_stages_writable(experiment, [stage])
    _execute_stage(experiment, stage, use_cache=False)


def run_all(experiment: Experiment) -> Iterator[str]:
    """Bring each stage up to date in turn, and yield its name."""
    is_checked = False
    for index, stage in enumerate(STAGES):
        if _get_stale_reason(experiment, stage) or (stage == "report" and not _has_report_files(experiment)):
            # The later stages are checked too, so that a refusal leaves the whole directory as it was.
            if not is_checked:
                check_stages_writable(experiment, STAGES[index:])
                is_checked = True
            _execute_stage(experiment, stage, use_cache=True)
        else:
            experiment.reporter.warn(f"{stage}: up to date")
        yield stage


def _execute_stage(experiment: Experiment, stage: str, *, use_cache: bool) -> None:
    if stage != "split" and not experiment.config.models:
        raise SkinsegError(f"{experiment.config_path}: models: there are none; add one, with its kind")
    if stage == "report":
        from skinseg.experiment.report.builder import run_report_stage  # Matplotlib is slow to import.

        run_report_stage(experiment)
    elif stage == "evaluate":
        stages.run_evaluate_stage(experiment, use_cache=use_cache)
    else:
        {"split": stages.run_split_stage, "train": stages.run_train_stage, "tune": stages.run_tune_stage}[stage](
            experiment
        )
    path = experiment.files.get_path(stage)
    remove_stale_temp_files(path.parent, [path.name])


def _get_stale_reason(experiment: Experiment, stage: str) -> str | None:
    """Return why `stage` must run, given that the stages before it are up to date."""
    files = experiment.files
    if not files.has_file(stage):
        return "is missing"
    if stage == "split" and experiment.has_custom_split:
        _check_custom_split(experiment)
        return None
    if files.overwrite and not files.is_generated(stage):
        return "is not as skinseg wrote it"
    recorded = files.read_record(stage).get("inputs")
    if not isinstance(recorded, dict):
        return "does not say what it was made from"
    inputs = experiment.compute_inputs(stage)
    for name in inputs | recorded:
        # Version 0.1 stored no digest of the code.
        if recorded.get(name) != inputs.get(name) and (name != CUSTOM_CODE_KEY or CUSTOM_CODE_KEY in recorded):
            return f"is stale, since {name} changed"
    return None


def _check_custom_split(experiment: Experiment) -> None:
    """Raise SkinsegError if a custom split is malformed, or if using it would ignore changed split settings."""
    path, recorded = experiment.files.get_path("split"), experiment.files.read_record("split").get("inputs")
    experiment.read_split()
    if (
        isinstance(recorded, dict)
        and recorded.get(SPLIT_SETTINGS_KEY) != experiment.compute_split_inputs()[SPLIT_SETTINGS_KEY]
    ):
        raise SkinsegError(
            f"{path} was edited manually or has no stamp, and the split.* settings have changed; restore those to keep "
            f"its lists, or replace it with: {experiment.files.get_command('split')} --overwrite"
        )
    experiment.reporter.warn(f"{path} was edited manually or has no stamp, so its lists are used as they are")


def _has_report_files(experiment: Experiment) -> bool:
    directory = experiment.files.get_path("report").parent
    return all((directory / name).is_file() for name in experiment.files.read_record("report")["files"])


def check_stages_writable(experiment: Experiment, stages: Sequence[str]) -> None:
    """Raise SkinsegError if the file of one of `stages` is an input of the run, or may not be replaced."""
    files = experiment.files
    output_ids = {get_file_id(files.get_path(stage)): files.get_path(stage) for stage in stages}
    for name, path in _get_model_paths(experiment).items():
        if output_path := output_ids.get(get_file_id(path)):
            raise SkinsegError(
                f"models.{name}: its model is in {output_path}, which this run would replace; copy that file out of "
                "the run directory and name the copy, or set another run_dir"
            )
    check_not_inputs(output_ids.values(), iterate_input_paths(experiment))
    for stage in stages:
        files.get_guard(stage).check(files.get_path(stage))
        if files.has_file(stage) and not files.overwrite and not _covers_sources(experiment, stage):
            raise SkinsegError(
                f"{files.get_path(stage)} was generated from images or masks that have since been edited, replaced or "
                "removed, so it is kept; set another run_dir, or use --overwrite"
            )


def iterate_input_paths(experiment: Experiment) -> Iterator[Path]:
    """Yield the files outside the stages' own that the run reads."""
    config = experiment.config
    yield from list_config_files(experiment.config_path)
    yield from _get_model_paths(experiment).values()
    for table in (*config.split.list_files.values(), config.split.keep_together, config.groups):
        if isinstance(table, Path):
            yield split_column(table)[0]
    yield from experiment.dataset.input_paths
    for name, settings in config.models.items():
        if isinstance(settings, MasksConfig) and settings.folder.exists():
            yield from experiment.models.open_mask_dataset(name, settings).input_paths


def _get_model_paths(experiment: Experiment) -> dict[str, Path]:
    """Unlike `find_model`, it does not need the files to exist."""
    paths = {name: split_model_name(model)[0] for name, model in experiment.config.source_models.items()}
    return {
        name: Path(path) if os.path.isfile(path) or path.lower().endswith(".npz") else Path(path, STAGE_FILES["tune"])
        for name, path in paths.items()
        if path not in BUNDLED_MODELS
    }


def _covers_sources(experiment: Experiment, stage: str) -> bool:
    """Return whether the dataset has the content of every pair that the generated file of `stage` was made from."""
    record = experiment.files.read_record(stage)
    if "sources" in record:
        return set(record["sources"].split()) <= set(experiment.compute_source_digests(stage))
    # A record from version 0.2 has one digest of the whole dataset, or that of the previous stage's file.
    if DATA_CONTENT_KEY in record["inputs"]:
        return record["inputs"][DATA_CONTENT_KEY] == experiment.compute_data_inputs(stage)[DATA_CONTENT_KEY]
    previous = STAGES[STAGES.index(stage) - 1]
    return (
        experiment.files.has_file(previous)
        and record["inputs"][STAGE_FILES[previous]] == compute_file_digest(experiment.files.get_path(previous))
        and _covers_sources(experiment, previous)
    )
