"""The list of training images, and a cache of them at training resolution."""

import csv
import hashlib
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from scripts.training.config import Run
from skinseg._typing import Array
from skinseg.cli.console import ConsoleReporter
from skinseg.core.geometry import limit_image_size
from skinseg.io.filesystem import write_bytes
from skinseg.parallel import map_in_threads


class ImageRecord(NamedTuple):
    """`path` is relative to the source's repository, or to the data directory.

    `facial_hair` is model-labelled: "full", "clear", "moustache", "perhaps", "none", or empty if unknown.
    """

    source: str
    path: str
    facial_hair: str

    @property
    def name(self) -> str:
        """The image's name in the cache."""
        return f"{self.source}/{hashlib.sha256(self.path.encode()).hexdigest()[:12]}"


def list_images(run: Run) -> list[ImageRecord]:
    """Return the images of the sources of `run`, in the order of the sources and then by name."""

    def read_rows(file_name: str) -> list[dict[str, str]]:
        with Path(__file__).with_name(file_name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    records = [
        ImageRecord(row["file"].split("/")[0], row["file"], row["facial_hair"]) for row in read_rows("images.csv")
    ]
    records += [ImageRecord(**row) for row in read_rows("repository_images.csv")]
    records.sort(key=lambda record: record.name)
    return [record for source in run.recipe.sources for record in records if record.source == source]


def decode_image(content: bytes) -> Array:
    """Decode the image file bytes `content` to (H, W, 3) uint8 RGB."""
    image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert image is not None
    return image


def read_source_file(run: Run, source: str, path: str) -> bytes:
    """Return one file of `source`, from its clone or from the data directory."""
    config = run.recipe.sources[source]
    if not config.repository:
        return (run.data_directory / path).read_bytes()
    clone = run.get_path("repositories", config.repository, "")
    return subprocess.check_output(["git", "-C", clone, "cat-file", "blob", f"{config.commit}:{path}"])


def read_cached_image(run: Run, name: str) -> Array:
    """Return the cached image `name` of `run` as (H, W, 3) uint8 RGB."""
    return decode_image(run.get_path("images", name, ".webp").read_bytes())


def encode_webp(image: Array, quality: int) -> bytes:
    """Encode the RGB `image` as WebP at `quality`."""
    return cv2.imencode(".webp", image[..., ::-1], [cv2.IMWRITE_WEBP_QUALITY, quality])[1].tobytes()


def write_missing_files(
    run: Run, stage: str, suffix: str, records: Sequence[ImageRecord], encode: Callable[[ImageRecord], bytes]
) -> None:
    """Write `encode(record)` for each record whose file of `stage` does not exist, so that a rerun resumes."""
    pending = [record for record in records if not run.get_path(stage, record.name, suffix).exists()]
    contents = ConsoleReporter().track_progress(map_in_threads(encode, pending), len(pending), stage)
    for record, content in zip(pending, contents, strict=True):
        write_bytes(run.get_path(stage, record.name, suffix), content)


def cache_images(run: Run) -> None:
    """Clone the source repositories of `run`, and store each listed image at its source's `max_size`."""
    for repository in {source.repository for source in run.recipe.sources.values() if source.repository}:
        if not (clone := run.get_path("repositories", repository, "")).exists():
            subprocess.run(["git", "clone", "--bare", f"https://github.com/{repository}", clone], check=True)

    def encode_image(record: ImageRecord) -> bytes:
        config = run.recipe.sources[record.source]
        image = decode_image(read_source_file(run, record.source, record.path))
        return encode_webp(limit_image_size(image, config.max_size), config.quality)

    write_missing_files(run, "images", ".webp", list_images(run), encode_image)
