"""The bundled models side by side. F1 comes from `skinseg evaluate`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from itertools import pairwise, product
from pathlib import Path

import cv2
import numpy as np

import skinseg
from scripts.accuracy.checks import FACE_PATCH
from scripts.accuracy.sets import LABELLED_SETS
from scripts.recipe import segment_by_colour_ranges
from skinseg._typing import Array
from skinseg.io.filesystem import IMAGE_SUFFIXES, list_files, write_bytes
from skinseg.io.image.encoding import encode_png

MODELS = ("paper", "bayes", "network", "network-large")


def compute_pooled_rates(*arguments: object, **options: str) -> dict[str, float]:
    """Return the pooled rates of an evaluation with `arguments` and `options`."""
    arguments += tuple(f"--{name}={value}" for name, value in options.items())
    with tempfile.TemporaryDirectory() as temporary_directory:
        result = Path(temporary_directory, "scores.json")
        subprocess.run(
            [sys.executable, "-m", "skinseg", "evaluate", *map(str, arguments), "--json", result],
            check=True,
            capture_output=True,
        )
        return next(iter(json.loads(result.read_text())["models"].values()))["pooled"]


def write_masks(images: Path, output_directory: Path, segment: Callable[[Array], Array]) -> Path:
    """Write the mask that `segment` returns for each of `images` to `output_directory`."""
    for name in list_files(images, IMAGE_SUFFIXES):
        write_bytes(
            (output_directory / name).with_suffix(".png"), encode_png(segment(skinseg.read_image(images / name)))
        )
    return output_directory


def segment_with_baseline(image: Array) -> Array:
    """Return the colour-range baseline's mask of `image`."""
    return segment_by_colour_ranges(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))


def score_all_models(
    images: Path, masks: Path, options: dict[str, str], temporary_directory: Path
) -> list[dict[str, float]]:
    """Score each model on `images` against `masks`."""
    recipe_rates = compute_pooled_rates(
        "--predictions", write_masks(images, temporary_directory, segment_with_baseline), "--masks", masks, **options
    )
    return [
        recipe_rates,
        *(compute_pooled_rates("--images", images, "--model", name, "--masks", masks, **options) for name in MODELS),
    ]


def print_row(*cells: object) -> None:
    """Print `cells` as a table row."""
    print(f"| {' | '.join(map(str, cells))} |")


def print_header(*cells: str) -> None:
    """Print `cells` as a table header."""
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def measure_flicker(masks: Iterable[Array]) -> float:
    """Return the count of pixels that toggle in two consecutive `masks`, as a fraction of the skin pixels."""
    frames = list(masks)
    changes = [first ^ second for first, second in pairwise(frames)]
    return float(
        np.mean([(first & second).sum() for first, second in pairwise(changes)])
        / np.mean([mask.sum() for mask in frames])
    )


def compare_models(data: Path) -> None:
    """Print the scores of all models on the datasets in `data`."""
    print_header("Set", "The recipe", *(f"`{name}`" for name in MODELS))
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, (images, masks, options) in LABELLED_SETS.items():
            scores = score_all_models(data / images, data / masks, options, Path(temporary_directory, name))
            print_row(f"{name}, F1", *(f"{score['f1']:.3f}" for score in scores))
        empty_masks = write_masks(
            data / "no-people-check", Path(temporary_directory, "blank"), lambda image: np.zeros_like(image[..., 0])
        )
        scores = score_all_models(data / "no-people-check", empty_masks, {}, Path(temporary_directory, "marked"))
        print_row("no-people-check, pixels marked", *(f"{score['fp_rate']:.2%}" for score in scores))

    models = [skinseg.load_model(name) for name in MODELS]
    print_header("Group", "The recipe", *(f"`{name}`" for name in MODELS))
    for group in sorted((data / "fairface-check").iterdir()):
        faces = [skinseg.read_image(path) for path in group.iterdir()]
        masks_by_face = [
            [segment_with_baseline(face) > 0, *(model.segment(face).mask for model in models)] for face in faces
        ]
        print_row(
            group.name,
            *(f"{fraction:.0%}" for fraction in np.array(masks_by_face)[:, :, *FACE_PATCH].mean(axis=(0, 2, 3))),
        )

    print_header("Clip", "Model", "Flicker", "With `--smooth`")
    for clip, model in product(sorted((data / "video").iterdir()), models[1:3]):
        fractions = (
            measure_flicker(frame.mask for frame in skinseg.segment_video(clip, model, smooth=smooth))
            for smooth in (False, True)
        )
        print_row(clip.stem, f"`{model.name}`", *(f"{fraction:.1%}" for fraction in fractions))
