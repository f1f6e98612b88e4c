"""The measuring sets. Settings are chosen on one half of each, and figures are reported on the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import skinseg
from skinseg._typing import Array

Pairs = list[tuple[Array, Array]]
# Images, masks, and the other options of `evaluate`.
LABELLED_SETS: dict[str, tuple[str, str, dict[str, str]]] = {
    "pratheepan": ("pratheepan/Pratheepan_Dataset", "pratheepan/Ground_Truth", {}),
    "cihp": ("cihp/images", "cihp/labels", {"skin": "10,13-17"}),
    "sfa": ("sfa/ORI", "sfa/GT", {"skin": "non-black"}),
    "lfw": ("lfw/lfw_funneled", "lfw/parts_lfw_funneled_gt_images", {"skin": "#00ff00"}),
    "vpu": ("vpu", "vpu", {"skin": "#ff0000", "image-pattern": "*/raw/*", "mask-pattern": "*/ann/*"}),
}
# Of each set's files in sorted order.
HALVES = {"design": slice(0, None, 2), "held-out": slice(1, None, 2), "both": slice(None)}
# The parts of ECU that design decisions may use. Its test list is only for the published figure.
ECU_LISTS = {"val": ("val.txt", slice(None)), "train-tail": ("train.txt", slice(-700, None))}


@dataclass(frozen=True)
class EvaluationDatasets:
    """The sets in `data_directory`, limited to `half`, which is a key of `HALVES`."""

    data_directory: Path
    half: str

    def read_images(self, directory: str) -> list[Array]:
        """Read the selected `half` of the images in `directory`."""
        return [skinseg.read_image(path) for path in self._list_files(directory)[HALVES[self.half]]]

    def read_pairs(self, name: str) -> Pairs:
        """Return each image of the set `name` with the class indices of its label file."""
        label_paths = self._list_files(f"{name}/labels")[HALVES[self.half]]
        return list(zip(self.read_images(f"{name}/images"), map(_read_indices, label_paths), strict=True))

    def read_pratheepan(self) -> Pairs:
        """Return each image with its bool skin mask."""
        images, masks = (self._list_files(directory) for directory in LABELLED_SETS["pratheepan"][:2])
        masks_by_stem = {path.stem: path for path in masks}
        return [(skinseg.read_image(path), _read_mask(masks_by_stem[path.stem])) for path in images[HALVES[self.half]]]

    def _list_files(self, directory: str) -> list[Path]:
        return sorted(path for path in (self.data_directory / directory).rglob("*") if path.is_file())


def read_ecu_list(ecu_directory: Path, list_name: str) -> Pairs:
    """Return the images and bool masks of `list_name`, a key of `ECU_LISTS`, from `ecu_directory`."""
    file_name, selection = ECU_LISTS[list_name]
    return [
        (
            skinseg.read_image(ecu_directory / f"org/features/{name}.jpg"),
            _read_mask(ecu_directory / f"org/labels/{name}.png"),
        )
        for name in (ecu_directory / file_name).read_text().split()[selection]
    ]


def crop_skin_squares(pairs: Pairs) -> Iterator[Array]:
    """Yield the largest all-skin square of each image in `pairs`, if its side has at least 48 pixels."""
    for image, skin in pairs:
        radii = cv2.distanceTransform(np.pad(skin, 1).view(np.uint8), cv2.DIST_C, 3)[1:-1, 1:-1].astype(int) - 1
        y, x = np.unravel_index(radii.argmax(), radii.shape)
        if 2 * (radius := radii[y, x]) + 1 >= 48:
            yield image[y - radius : y + radius + 1, x - radius : x + radius + 1]


def crop_tiles(images: list[Array]) -> Iterator[Array]:
    """Yield the 128 x 128 tiles of `images`."""
    for image in images:
        for row, column in np.ndindex(image.shape[0] // 128, image.shape[1] // 128):
            yield image[128 * row : 128 * row + 128, 128 * column : 128 * column + 128]


def draw_tattoo(image: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return `image` with outlined, coloured triangles multiplied onto its centre, and the mask of the bare pixels."""
    ink, size = np.full_like(image, 255), np.array(image.shape[1::-1])
    for centre in rng.uniform(0.25, 0.75, (90, 2)) * size:
        corners = np.rint(centre + rng.uniform(-0.11, 0.11, (3, 2)) * size.min()).astype(np.int32)
        cv2.fillPoly(ink, [corners], rng.integers(40, 240, 3).tolist())
        cv2.polylines(ink, [corners], True, (30, 30, 40), 3)
    return cv2.multiply(image, cv2.GaussianBlur(ink, (0, 0), 1), scale=1 / 255), (ink == 255).all(axis=2)


def _read_indices(path: Path) -> Array:
    with Image.open(path) as image:
        return np.atleast_3d(np.asarray(image))[..., 0]


def _read_mask(path: Path) -> Array:
    with Image.open(path) as image:
        return np.asarray(image.convert("L")) > 127
