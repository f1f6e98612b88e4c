"""Test data generators and CLI helpers shared by the test modules."""

import csv
import importlib
import io
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from skinseg.cli.main import main

COMMAND = [sys.executable, "-m", "skinseg"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, links or names")

# The bundled networks of versions 0.1 and 0.2. Each has a sidecar file with its release's astronaut mask.
RELEASED_NETWORKS = sorted(Path(__file__).parents[1].glob("data/released_networks/*.npz"))


def restore_sigint():
    """Reset SIGINT to its default handler, as a `preexec_fn`. A shell's background jobs inherit SIG_IGN."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def import_or_skip(module):
    """Import `module`, or skip the test if it is missing. With SKINSEG_ALL_TESTS set, a missing module fails."""
    return importlib.import_module(module) if os.environ.get("SKINSEG_ALL_TESTS") else pytest.importorskip(module)


def run_cli(*arguments, expected_status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def get_cli_error(*arguments):
    """Run the CLI with `arguments`, assert exit status 1, and return the single error line."""
    (line,) = [
        line for line in run_cli(*arguments, expected_status=1).stderr.splitlines() if line.startswith("error: ")
    ]
    return line


def encode_image(image, file_format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, file_format, **options)
    return file.getvalue()


def save_file(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, bytes):
        content = encode_image(content, Image.registered_extensions()[path.suffix.lower()], **options)
    path.write_bytes(content)
    return path


def read_pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def snapshot_directory(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def make_scene(seed, shape=(48, 64)):
    """Return an image of a skin-coloured disc on random blocks, 10% of them skin-coloured, and the disc's mask."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (shape[0] // 8, shape[1] // 8, 3))
    blocks[rng.random(blocks.shape[:2]) < 0.1] = (190, 150, 110)
    y, x = np.indices(shape)
    skin = np.hypot(y - rng.uniform(0.4, 0.6) * shape[0], x - rng.uniform(0.3, 0.7) * shape[1]) < shape[0] / 3.5
    tone = np.array([205, 150, 125]) * rng.uniform(0.45, 1.15)
    image = np.where(skin[..., None], tone, blocks.repeat(8, 0).repeat(8, 1)) + rng.normal(0, 6, (*shape, 3))
    return image.clip(0, 255).astype(np.uint8), skin


def write_dataset(directory, count=18):
    for seed in range(count):
        image, skin = make_scene(seed)
        # Uncompressed, so that the file digests do not depend on Pillow's compressor.
        save_file(directory / "images" / f"{seed}.png", image, compress_level=0)
        save_file(directory / "masks" / f"{seed}.png", skin)
    return directory


def write_config(directory, models="{cbcr: {kind: histogram, space: cbcr, bins: 32, sigma: [0, 1]}}"):
    path = directory / "config.yaml"
    split = "split: {train: 6, validation: 6, test: 6}"
    path.write_text(f"run_dir: run\ndata: {{images: images, masks: masks}}\n{split}\nmodels: {models}\n")
    return path
