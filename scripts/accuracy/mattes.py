"""The matte's error on composites whose true alpha is known."""

from collections.abc import Iterator

import cv2
import numpy as np

import skinseg
from scripts.accuracy import sets
from skinseg._typing import Array

_IMAGE_SIZE = 1536


def build_composites(faces: sets.Pairs, backgrounds: list[Array]) -> Iterator[tuple[Array, Array]]:
    """Yield each of `faces` composited on one of `backgrounds` with a soft edge and drawn hairs, and its true alpha.

    The alpha is NaN around the eyes, brows and lips, where it is unknown.
    """
    rng = np.random.default_rng(0)
    for (face, skin), background in zip(faces, backgrounds, strict=False):
        face, background = (
            cv2.resize(image, (_IMAGE_SIZE, _IMAGE_SIZE), interpolation=cv2.INTER_CUBIC) for image in (face, background)
        )
        smoothed = cv2.GaussianBlur(cv2.resize(skin.astype(np.float32), (_IMAGE_SIZE, _IMAGE_SIZE)), (0, 0), 4) > 0.5
        outline = max(cv2.findContours(smoothed.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)
        # The edge lies slightly inside the label, so that only skin is blended.
        head = cv2.erode(cv2.fillPoly(np.zeros(smoothed.shape, np.float32), [outline], (1,)), np.ones((13, 13)))
        softness = rng.choice([1, 2, 4])
        alpha = cv2.GaussianBlur(head, (0, 0), softness)
        unknown = cv2.dilate(head * ~smoothed, np.ones((61, 61))) > 0
        hair = np.zeros(smoothed.shape, np.uint8)
        for root in outline[rng.integers(len(outline), size=3), 0]:
            direction = rng.normal(0, 12, 2)
            for _ in range(40):
                path = (
                    root
                    + rng.normal(0, 18, 2)
                    + np.cumsum(direction + rng.normal(0, 3, (8, 2)), axis=0)
                    - 4 * direction
                )
                cv2.polylines(hair, [path.astype(np.int32)], False, (255,), 1, cv2.LINE_AA)
        strands = cv2.GaussianBlur(hair, (0, 0), 0.7) / 255
        image = background + (face.astype(np.float32) - background) * alpha[..., None]
        image += (np.array([45, 32, 25]) - image) * strands[..., None]
        yield image.round().astype(np.uint8), np.where(unknown, np.nan, alpha * (1 - strands))


def measure_composites(model: skinseg.Model, measuring_sets: sets.EvaluationDatasets) -> dict[str, float]:
    """Return the errors of `model` on composites of the first 20 faces of celebamask."""
    celeba = measuring_sets.read_pairs("celebamask")[:20]
    faces = [(image, np.isin(labels, (1, 2, 8, 9, 17))) for image, labels in celeba]
    return compute_matte_errors(model, list(build_composites(faces, measuring_sets.read_images("no-people-check"))))


def compute_matte_errors(model: skinseg.Model, pairs: sets.Pairs) -> dict[str, float]:
    """Return the summed absolute error of `model`'s score, mask and matte, as fractions of the skin's area."""
    sums = np.zeros(4)
    for image, alpha in pairs:
        result = model.segment(image)
        sums += [
            *(np.nansum(np.abs(estimate - alpha)) for estimate in (result.score, result.mask, result.matte)),
            np.nansum(alpha),
        ]
    return {
        f"Composites, error of {name}": error / sums[3]
        for name, error in zip(("score", "mask", "matte"), sums, strict=False)
    }
