"""The state that the stages of an experiment share: its config, dataset, split and run directory."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from skinseg._typing import Array
from skinseg.core.labels import Labels
from skinseg.datasets.dataset import Dataset
from skinseg.datasets.file_lists import split_column
from skinseg.datasets.pairing import Pair, Pairing
from skinseg.datasets.validation import DatasetSummary, compute_mask_stats, validate_masks
from skinseg.exceptions import SkinsegError, prefix_errors
from skinseg.experiment.config import ExperimentConfig
from skinseg.experiment.model_registry import ModelRegistry
from skinseg.experiment.run_directory import STAGE_FILES, STAGES, RunDirectory
from skinseg.experiment.splitting import Exclusions, SplitGroups, Subsets, describe_exclusions, parse_split_record
from skinseg.io.artifacts import compute_json_digest, encode_record, write_artifact
from skinseg.io.filesystem import compute_file_digest
from skinseg.io.overwrite import hash_text
from skinseg.models.fitting import Subset
from skinseg.parallel import map_in_threads
from skinseg.reporter import Reporter

# Keys of a record's `inputs`. They are stored in run files and quoted in messages, so they must not change.
SPLIT_SETTINGS_KEY = "the split settings"
DATA_CONTENT_KEY = "the photos or masks"
CUSTOM_CODE_KEY = "the code of a colour space or kind"


class Experiment:
    """The context of one run of the `config` that was loaded from `config_path`.

    `config_name` and `overwrite` are passed to `RunDirectory`. `reporter` receives progress and warnings.
    """

    def __init__(
        self,
        config: ExperimentConfig,
        config_path: Path,
        config_name: str,
        reporter: Reporter,
        *,
        overwrite: bool = False,
    ) -> None:
        self.config, self.config_path, self.reporter = config, config_path, reporter
        self.run_directory = RunDirectory(config.run_dir, config_name, overwrite)
        self.models = ModelRegistry(config, self.run_directory)
        self._digests: dict[Pair, tuple[str, str]] = {}

    @cached_property
    def dataset(self) -> Dataset:
        """The configured dataset."""
        return self.config.data.create_dataset()

    def compute_digests(self, pairs: Sequence[Pair]) -> dict[Pair, tuple[str, str]]:
        """Return the digests of the image file and the labels of each of `pairs`. Results are cached."""
        uncached_pairs = [pair for pair in pairs if pair not in self._digests]
        self._digests.update(
            zip(uncached_pairs, map_in_threads(self.dataset.compute_digests, uncached_pairs, prefetch=16), strict=True)
        )
        return {pair: self._digests[pair] for pair in pairs}

    def compute_source_digests(self, stage: str) -> list[str]:
        """Return one short digest for the content of each pair that `stage` reads."""
        return sorted(
            {hash_text(" ".join(digests)) for digests in self.compute_digests(self.get_source_pairs(stage)).values()}
        )

    def write_record(self, stage: str, content: dict[str, Any], arrays: Mapping[str, Array] | None = None) -> None:
        """Write the file of `stage`: the JSON `content`, the input digests and, for an `.npz` file, `arrays`.

        Raises SkinsegError if another run holds the lock or the existing file may not be replaced.
        """
        record = {"stage": stage, "inputs": self.compute_inputs(stage), "config": self.config.to_json_dict()} | content
        record["sources"] = " ".join(self.compute_source_digests(stage))
        self.run_directory.acquire_lock()
        path, guard = self.run_directory.get_path(stage), self.run_directory.get_guard(stage)
        if arrays is None:
            guard.write_file(path, encode_record(record))
        else:
            write_artifact(path, record, arrays, guard=guard)

    def compute_inputs(self, stage: str) -> dict[str, str]:
        """Return digests of everything that the result of `stage` depends on."""
        config = self.config
        if stage == "split":
            return self.compute_split_inputs() | self.compute_data_inputs(stage)
        previous_stage = STAGES[STAGES.index(stage) - 1]
        inputs = {STAGE_FILES[previous_stage]: compute_file_digest(self.run_directory.get_path(previous_stage))}
        if stage == "train":
            inputs |= self.compute_data_inputs(stage)
            inputs["the models"] = compute_json_digest(
                {name: self.models.compute_training_key(name) for name in config.trainable_models}
            )
            inputs[CUSTOM_CODE_KEY] = compute_json_digest(
                {name: settings.compute_code_digest() for name, settings in config.trainable_models.items()}
            )
        elif stage == "tune":
            models = {name: settings.to_json_dict() for name, settings in config.trainable_models.items()}
            inputs["the tuning settings"] = compute_json_digest([config.objective, models])
        elif stage == "evaluate":
            external_keys = self.models.compute_external_keys([pair.image for pair in self.read_split()["test"]])
            comparison_keys = [external_keys, _compute_file_key(config.groups), config.published, config.data.name]
            inputs |= {"what it compares": compute_json_digest(comparison_keys)} if any(comparison_keys) else {}
        return inputs

    def compute_split_inputs(self) -> dict[str, str]:
        """Return the digest of the split settings and list files. Raises SkinsegError if a list file is missing."""
        split = self.config.split
        for name, path in split.list_files.items():
            if not path.is_file():
                raise SkinsegError(f"split.{name}: no file {path}; {self.config.data.source or 'correct the path'}")
        paths = (*split.list_files.values(), split.keep_together)
        file_keys = [_compute_file_key(path) for path in paths if isinstance(path, Path)]
        return {
            SPLIT_SETTINGS_KEY: compute_json_digest(
                [split.to_json_dict(), file_keys] if file_keys else split.to_json_dict()
            )
        }

    def compute_data_inputs(self, stage: str) -> dict[str, str]:
        """Return the digests of the data settings and of the pairs that `stage` reads."""
        return {
            "the data settings": compute_json_digest(self.config.data.to_json_dict()),
            DATA_CONTENT_KEY: compute_json_digest(list(self.compute_digests(self.get_source_pairs(stage)).items())),
        }

    def read_split(self) -> Subsets:
        """Return the subsets as listed in `split.json`. Raises SkinsegError if the file is malformed."""
        return parse_split_record(self.run_directory.read_record("split"), self.run_directory.get_path("split"))

    @property
    def has_custom_split(self) -> bool:
        """Whether `split.json` exists without a valid provenance record, so the user may have edited it."""
        return self.run_directory.has_file("split") and not self.run_directory.is_generated("split")

    def get_source_pairs(self, stage: str) -> list[Pair]:
        """Return the pairs that `stage` reads. The split stage ignores those that only a custom split lists."""
        return self.dataset.pair_files().pairs if stage == "split" else self.pairing.pairs

    @cached_property
    def pairing(self) -> Pairing:
        """The pairs that match by name, followed by any others that a custom split lists."""
        if not self.has_custom_split:
            return self.dataset.pair_files()
        pairing = self.dataset.unchecked_pairing
        custom_pairs = sorted(set().union(*self.read_split().values()).difference(pairing.pairs), key=str)
        with prefix_errors(self.run_directory.get_path("split")):
            self.compute_digests(custom_pairs)
        images, masks = {pair.image for pair in custom_pairs}, {mask for pair in custom_pairs for mask in pair.masks}
        return pairing._replace(
            pairs=pairing.pairs + custom_pairs,
            unpaired_images=[name for name in pairing.unpaired_images if name not in images],
            unpaired_masks=[name for name in pairing.unpaired_masks if name not in masks],
        )

    def validate_masks(self, subsets: Subsets) -> DatasetSummary:
        """Return a summary of the masks in `subsets`. Raises SkinsegError if their encoding is inconsistent."""
        pairs = sorted(set().union(*subsets.values()), key=str)
        results = map_in_threads(
            lambda pair: compute_mask_stats(pair.masks[0], self.dataset.read_mask(pair)), pairs, prefetch=8
        )
        mask_stats = list(self.reporter.track_progress(results, len(pairs), "checking pairs"))
        return validate_masks(mask_stats, self.dataset.masks, self.dataset.label_options, self.reporter)

    def remove_overlaps(self, groups: SplitGroups, subsets: Subsets) -> tuple[Subsets, Exclusions]:
        """Return `groups.remove_overlaps(subsets)`, and warn about the excluded images."""
        subsets, exclusions = groups.remove_overlaps(subsets)
        if exclusions:
            self.reporter.report_warning(describe_exclusions(exclusions))
        return subsets, exclusions

    @cached_property
    def _validated_split(self) -> tuple[Subsets, Exclusions]:
        """The subsets and exclusions. A custom split is validated here as the split stage validates a generated one."""
        listed_subsets = self.read_split()
        if not self.has_custom_split:
            return listed_subsets, self.run_directory.read_record("split")["summary"].get("left_out", [])
        pairs = sorted(set().union(*listed_subsets.values()), key=str)
        groups = SplitGroups(self.dataset, self.pairing, pairs, self.config.split, self.reporter)
        if pairs:
            self.validate_masks(listed_subsets)
        with prefix_errors(self.run_directory.get_path("split")):
            return self.remove_overlaps(groups, listed_subsets)

    @property
    def subsets(self) -> Subsets:
        """The pairs of each subset, by subset name."""
        return self._validated_split[0]

    @property
    def exclusions(self) -> Exclusions:
        """The listed images that are not used, because a later subset has another member of their group."""
        return self._validated_split[1]

    def get_pairs(self, subset: str) -> list[Pair]:
        """Return the pairs of `subset`, one of `SUBSETS`. Raises SkinsegError if it is empty."""
        if not self.subsets[subset]:
            raise SkinsegError(
                f"{self.run_directory.get_path('split')}: the {subset} subset is empty; increase split.{subset}"
            )
        return self.subsets[subset]

    def get_subset(self, name: str) -> Subset:
        """Return the subset `name`, which loads its images on demand. Raises SkinsegError if it is empty."""
        pairs = self.get_pairs(name)

        def read_example(index: int) -> tuple[Array, Labels]:
            image, mask = self.dataset.read_pair(pairs[index])
            return image, mask.labels

        return Subset(name, [pair.image for pair in pairs], read_example, self.reporter)


def _compute_file_key(source: str | Path | None) -> Any:
    """Return `source` unchanged if it is a keyword, and for `FILE[:COLUMN]` the file's digest and the column."""
    if not isinstance(source, Path):
        return source
    path, column = split_column(source)
    return [compute_file_digest(path), column]
