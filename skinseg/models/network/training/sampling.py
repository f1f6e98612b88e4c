"""Sampling training batches: random crops of labelled images, and replay images that limit forgetting in fine-tuning.

The replay images are the sample images of the dependencies. The initial network labels each replay crop after
augmentation, so any augmentation is valid.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from skimage import data
from sklearn.datasets import load_sample_images
from torch import Tensor

from skinseg._typing import Array
from skinseg.core.geometry import compute_equivalent_size, compute_scaled_size, resize_image
from skinseg.core.image import normalise_image
from skinseg.io.image.reader import read_image
from skinseg.models.network.runtime import Network
from skinseg.models.network.training.augmentations import apply_skin_colour, augment_images
from skinseg.models.network.training.trainer import select_device
from skinseg.parallel import map_in_threads

_MAX_ANCHOR_COUNT = 64


class TrainingExample(NamedTuple):
    """`image` is (H, W, 3) uint8 RGB. `targets` is (H, W, 2) uint8: the skin label and its loss weight."""

    image: Array
    targets: Array


class CropSpec(NamedTuple):
    """`transform` is the 2x3 affine map from the example at `index` to a square crop of `crop_size` pixels."""

    index: int  # type: ignore[assignment]
    transform: Array
    crop_size: int

    @property
    def zoom(self) -> float:
        """The scale factor of the crop."""
        return math.sqrt(abs(np.linalg.det(self.transform[:, :2])))


def _build_rotation_matrix(angle: float) -> Array:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


class CropSampler:
    """Samples random crops of `examples`. At the most likely zoom, an image has the inference size `size`."""

    def __init__(self, examples: Iterable[TrainingExample], size: int) -> None:
        self.examples, self._size = list(examples), size
        self._anchors, skin_fractions = [], []
        for example in self.examples:
            skin = example.targets[::2, ::2, 0] > 127
            points = np.argwhere(skin) * 2
            self._anchors.append(points[:: len(points) // _MAX_ANCHOR_COUNT + 1, ::-1].copy())
            skin_fractions.append(skin.mean())
        self.skin_fractions = np.array(skin_fractions)

    def compute_edge_weights(self) -> Array:
        """Return each example's sampling weight. It increases with the skin area, as the length of skin edges does."""
        return 0.12 + np.minimum(np.sqrt(self.skin_fractions), 0.3)

    def sample_crops(self, weights: Array, count: int, crop_size: int, rng: np.random.Generator) -> list[CropSpec]:
        """Return `count` random crops of `crop_size` pixels, from examples drawn in proportion to `weights`."""
        selected = rng.choice(len(weights), count, p=weights / weights.sum())
        return [self._sample_crop(index, crop_size, rng) for index in selected]

    def build_batch(
        self, specs: Sequence[CropSpec], rng: np.random.Generator, *, occlusion_probability: float = 0.25
    ) -> tuple[Tensor, Tensor]:
        """Return the (N, 3, H, W) RGB images and the (N, 2, H, W) targets of `specs`, both in [0, 1].

        Pixels outside an image are filled from the previous crop or with a random colour. With `occlusion_probability`,
        a rectangle sampled from `rng` is filled likewise, so that crops often contain several subjects.
        """
        crop_size = specs[0].crop_size
        crops = list(map_in_threads(self.extract_crop, specs, jobs=torch.get_num_threads()))
        for index, (channels, is_outside) in enumerate(crops):
            if rng.random() < occlusion_probability:
                bounds = rng.integers(-crop_size // 3, crop_size * 4 // 3, (2, 2))
                (left, right), (top, bottom) = np.sort(bounds).clip(0, crop_size)
                is_outside[top:bottom, left:right] = True
            if index and rng.random() < 0.85:
                np.copyto(channels, crops[index - 1][0], where=is_outside)
            else:
                channels[:3, is_outside] = np.clip(rng.integers(256) + rng.normal(0, 20, (3, 1)), 0, 255)
        batch = torch.from_numpy(np.stack([channels for channels, _ in crops])).to(select_device()) * (1 / 255)
        return batch[:, :3], batch[:, 3:]

    def extract_crop(self, spec: CropSpec) -> tuple[Array, Array]:
        """Return the (5, H, W) uint8 RGB and target channels of `spec`, and the mask of pixels outside the image."""
        example, output_size = self.examples[spec.index], (spec.crop_size, spec.crop_size)
        transform = spec.transform
        if spec.zoom < 0.7:  # Downscale first, because bilinear sampling alone would alias.
            original_size = np.array(example.image.shape[1::-1])
            example = TrainingExample(
                *(resize_image(array, compute_scaled_size(array, 1.2 * spec.zoom)) for array in example)
            )
            scale_x, scale_y = original_size / example.image.shape[1::-1]
            to_original = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])
            transform = transform @ to_original
        ones = np.ones(example.image.shape[:2], np.uint8)
        is_outside = cv2.warpAffine(ones, transform, output_size, flags=cv2.INTER_NEAREST) == 0
        # The targets are warped separately. For two channels, unlike one or three, OpenCV rounds the coordinates to
        # 1/32 pixel, which would misalign them with the image.
        image, skin, weight = (
            cv2.warpAffine(array, transform, output_size, borderMode=cv2.BORDER_REPLICATE)
            for array in (example.image, *cv2.split(example.targets))
        )
        skin[is_outside], weight[is_outside] = 0, 255
        return np.stack([*cv2.split(image), skin, weight]), is_outside

    def _sample_crop(self, index: int, crop_size: int, rng: np.random.Generator) -> CropSpec:
        image, anchors = self.examples[index].image, self._anchors[index]
        # The zoom range depends on the skin area: large subjects are downscaled more, and small ones upscaled more.
        extent = math.sqrt(self.skin_fractions[index]) or 0.2
        min_zoom, max_zoom = min(max(0.06 / extent, 0.15), 0.7), min(max(0.7 / extent, 1.8), 3.5)
        relative_zoom = math.exp(rng.triangular(math.log(min_zoom), 0, math.log(max_zoom)))
        zoom = relative_zoom * self._size / compute_equivalent_size(image)
        angle = rng.uniform(-math.pi, math.pi) if rng.random() < 0.1 else rng.normal(0, 0.15)
        stretch, mirror = math.exp(rng.normal(0, 0.08)), rng.choice((-1, 1))
        half_size, crop_radius = np.array(image.shape[1::-1]) / 2, crop_size / zoom / 2
        centre = half_size * rng.uniform(0, 2, 2)
        if len(anchors) and rng.random() < 0.7:
            centre = anchors[rng.integers(len(anchors))] + 0.7 * crop_radius * rng.uniform(-1, 1, 2)
        max_offset = np.maximum(np.abs(half_size - crop_radius), 0.1 * half_size)
        linear_map = zoom * _build_rotation_matrix(angle) * [mirror * stretch, 1 / stretch]
        centre = np.clip(centre, half_size - max_offset, half_size + max_offset)
        return CropSpec(index, np.column_stack([linear_map, (crop_size - 1) / 2 - linear_map @ centre]), crop_size)


_NON_PERSON_IMAGE_NAMES = "brick chelsea coffee coins grass gravel immunohistochemistry moon retina rocket".split()


class ReplayDataset:
    """Sample images for distillation. `initial_network` locates their skin, and `size` is the inference size."""

    def __init__(self, initial_network: Network, size: int) -> None:
        person_images = [data.astronaut(), data.camera(), read_image(str(get_sample_data("grace_hopper.jpg", False)))]
        other_images = [
            *(getattr(data, name)() for name in _NON_PERSON_IMAGE_NAMES),
            data.stereo_motorcycle()[0],
            *load_sample_images().images,
        ]
        images = (normalise_image(image).colours for image in person_images + other_images)
        self._sampler = CropSampler((_build_replay_example(image, initial_network) for image in images), size)
        group_sizes = np.array([len(person_images), len(other_images)])
        self._weights = np.repeat(1 / group_sizes, group_sizes)

    def sample_batch(self, count: int, crop_size: int, rng: np.random.Generator) -> Tensor:
        """Return `count` augmented RGB crops in [0, 1], with shape (count, 3, crop_size, crop_size).

        40% get a skin-coloured background, because fine-tuning causes false positives there first.
        """
        specs = self._sampler.sample_crops(self._weights, count, crop_size, rng)
        images, targets = self._sampler.build_batch(specs, rng, occlusion_probability=0.5)
        skin = targets[:, :1]
        selected = torch.rand(count, 1, 1, 1, device=images.device) < 0.4
        return augment_images(torch.lerp(images, apply_skin_colour(images), selected * (1 - skin)), skin)


def _build_replay_example(image: Array, initial_network: Network) -> TrainingExample:
    """Label `image` with `initial_network`. The label guides only cropping and augmentation, not the loss."""
    image = image[: len(image) // 32 * 32, : image.shape[1] // 32 * 32].copy()
    skin = np.uint8(255) * (cv2.resize(initial_network(image)[0][0], image.shape[1::-1]) > 0)
    return TrainingExample(image, np.dstack([skin, np.full_like(skin, 255)]))
