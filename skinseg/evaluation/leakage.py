"""Detecting that a model is scored on images that it was trained or tuned on."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from skinseg.datasets.dataset import Dataset
from skinseg.datasets.pairing import Pair
from skinseg.exceptions import format_examples
from skinseg.io.artifacts import Artifact

_DIGEST_LENGTH = 16


def compute_pixel_digests(dataset: Dataset, pairs: Sequence[Pair]) -> list[str]:
    """Return the pixel digest of each image of `pairs` in `dataset`, truncated as model files store it."""
    return [fingerprint.digest[:_DIGEST_LENGTH] for fingerprint in dataset.compute_fingerprints(pairs)]


def encode_training_digests(digests: Iterable[str], inherited: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """Return the artifact `meta` entries for a run's image `digests` and the digests that each model `inherited`."""
    return {
        "training_images": " ".join(sorted(set(digests))),
        "inherited_images": {name: " ".join(sorted(values)) for name, values in inherited.items() if values},
    }


def read_training_digests(artifact: Artifact, name: str) -> set[str]:
    """Return the pixel digests of the training images of the model `name` in `artifact`, including inherited ones.

    Raises SkinsegError if the metadata is malformed.
    """
    with artifact.convert_parse_errors():
        meta = artifact.meta
        return {*meta.get("training_images", "").split(), *meta.get("inherited_images", {}).get(name, "").split()}


def find_leaked_images(training_digests: Collection[str], dataset: Dataset, pairs: Sequence[Pair]) -> list[str]:
    """Return the names of the images of `pairs` in `dataset` whose pixel digest is in `training_digests`."""
    if not training_digests:
        return []
    digests = compute_pixel_digests(dataset, pairs)
    return [pair.image for pair, digest in zip(pairs, digests, strict=True) if digest in training_digests]


def describe_leaks(record: Mapping[str, Any]) -> list[str]:
    """Return a warning for each model in the evaluation `record` that has leaked images."""
    return [
        f"Warning: {name} was trained or tuned on {len(leaked)} of these {len(record['images'])} images "
        f"({format_examples(leaked)}), so its scores are optimistic."
        for name, entry in record["models"].items()
        if (leaked := entry.get("leaked_images"))
    ]
