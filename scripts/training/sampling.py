"""Random augmented crops of the training images, with their labels."""

import json
import math
from collections import Counter

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scripts.training.config import Run
from scripts.training.face_geometry import FaceGeometry
from scripts.training.images import list_images, read_cached_image
from scripts.training.partial_labels import DRAWN_BEARD_SUFFIX, POSITIVE, WEAK_NEGATIVE, LabelChannel, has_real_beard
from skinseg.models.network.training.augmentations import augment_images

# Images are resized to a square of this size before cropping; the crop restores their aspect ratio.
_SQUARE_SIZE = 640
# Ranges of a crop's side, relative to the image's equivalent size and to a face's.
_IMAGE_CROP_RANGE = (0.4, 1.0)
_FACE_CROP_RANGE = (1.1, 3.0)
_MIN_FACE_CROP_PIXELS = 110
_FACE_CROP_PROBABILITY = 0.35
# Most hard crops zoom in on a limb, and all of them get stronger changes of light and skin.
_LIMB_CROP_RANGE = (0.13, 0.45)
_LIMB_CROP_PROBABILITY = 0.65


def compute_sampling_weights(run: Run) -> dict[str, float]:
    """Return the sampling weight of each image of `run`, by name. A source's weight is divided among its images."""
    groups = {}
    for record in list_images(run):
        groups[record.name] = "real beards" if has_real_beard(record.facial_hair) else record.source
        if run.get_path("partial-labels", record.name + DRAWN_BEARD_SUFFIX, ".png").exists():
            groups[record.name + DRAWN_BEARD_SUFFIX] = "drawn beards"
    totals = {name: source.weight for name, source in run.recipe.sources.items()}
    totals |= {"real beards": run.recipe.real_beard_weight, "drawn beards": run.recipe.drawn_beard_weight}
    counts = Counter(groups.values())
    return {name: totals[group] / counts[group] for name, group in groups.items()}


def convert_labels(codes: Tensor) -> Tensor:
    """Return the targets, the known masks and the weak-negative masks for one image's partial labels `codes`.

    Each of the three has the channels of `LabelChannel`, with the skin in place of the body.
    """
    is_known, is_weak = codes <= POSITIVE, codes == WEAK_NEGATIVE
    targets = codes * is_known / POSITIVE
    feature = targets[LabelChannel.BROWS : LabelChannel.BEARD + 1].amax(0)
    skin = targets[LabelChannel.BODY] * (1 - feature)
    # An unlabelled beard makes the skin unknown.
    is_skin_known = (is_known[LabelChannel.BODY] & (is_known[LabelChannel.BEARD] | (skin == 0))) | (feature > 0.5)
    targets[LabelChannel.BODY], is_known[LabelChannel.BODY] = skin, is_skin_known
    is_weak[LabelChannel.BODY] &= ~is_skin_known
    return torch.cat([targets, is_known, is_weak])


def sample_crop(run: Run, name: str, *, is_hard: bool = False) -> Tensor:
    """Return a random crop of the image `name`: augmented RGB in [0, 255], then the channels of `convert_labels`."""
    image, square = read_cached_image(run, name), (_SQUARE_SIZE, _SQUARE_SIZE)
    stacked = cv2.imdecode(np.fromfile(run.get_path("partial-labels", name, ".png"), np.uint8), cv2.IMREAD_GRAYSCALE)
    assert stacked is not None
    codes = [
        cv2.resize(channel, square, interpolation=cv2.INTER_NEAREST_EXACT)
        for channel in np.split(stacked, len(LabelChannel))
    ]
    colours = torch.from_numpy(cv2.resize(image, square, interpolation=cv2.INTER_CUBIC)).permute(2, 0, 1)
    arrays = torch.cat([colours, convert_labels(torch.from_numpy(np.stack(codes)))])
    image_size, face = torch.tensor(image.shape[1::-1]), _find_largest_face(run, name)
    is_limb_crop = is_hard and _sample_uniform() < _LIMB_CROP_PROBABILITY
    transform = _sample_transform(
        image_size, face, _sample_limb_point(arrays[3], image_size, face) if is_limb_crop else None
    )
    grid = functional.affine_grid(transform[None], [1, 1, *[run.recipe.crop_size] * 2], align_corners=False)
    crop = functional.grid_sample(arrays[None], grid, padding_mode="reflection", align_corners=False)
    skin, known, weak = crop[:, 3 :: len(LabelChannel)].split(1, 1)
    is_close_up = run.recipe.sources[name.split("/")[0]].labels == "all-skin"
    # Model-labelled masks have wide unknown borders, so they cannot guide a recolouring of the skin.
    guide = torch.ones_like(skin) if is_close_up else skin * ((known + weak).mean() > 0.99)
    scale = 2.2 if is_hard else 1.5 if is_close_up else 0.8
    crop[:, :3] = 255 * augment_images(crop[:, :3] / 255, guide, is_neutral_light=is_close_up, probability_scale=scale)
    return crop[0]


def _find_largest_face(run: Run, name: str) -> FaceGeometry | None:
    detections = json.loads(run.get_path("faces", name.removesuffix(DRAWN_BEARD_SUFFIX), ".json").read_text())
    faces = (face for face in map(FaceGeometry.from_json, detections) if face.is_confident)
    return max(faces, key=lambda face: face.equivalent_size, default=None)


def _sample_uniform(low: float = 0, high: float = 1) -> float:
    return torch.empty(1).uniform_(low, high).item()


def _sample_limb_point(skin: Tensor, image_size: Tensor, face: FaceGeometry | None) -> Tensor | None:
    """Return a random point of `skin` outside `face`, in [-1, 1], or None if there is none."""
    points = (skin > 0.5).nonzero().flip(1) / _SQUARE_SIZE
    if face:
        points = points[(points * image_size - torch.tensor(face.centre)).norm(dim=1) > face.equivalent_size]
    return 2 * points[torch.randint(len(points), ())] - 1 if len(points) else None


def _sample_transform(image_size: Tensor, face: FaceGeometry | None, limb_point: Tensor | None) -> Tensor:
    """Return a 2x3 affine map from crop to image coordinates, both in [-1, 1]. `image_size` is (width, height)."""
    is_face_crop = _sample_uniform() < _FACE_CROP_PROBABILITY
    face_scale, image_scale = (
        math.exp(_sample_uniform(*map(math.log, bounds))) for bounds in (_FACE_CROP_RANGE, _IMAGE_CROP_RANGE)
    )
    equivalent_size, jitter = math.sqrt(image_size.prod()), torch.rand(2) * 2 - 1
    if limb_point is not None:
        extent = equivalent_size * math.exp(_sample_uniform(*map(math.log, _LIMB_CROP_RANGE))) / image_size
        centre = limb_point + 0.5 * jitter * extent
    elif face and is_face_crop:
        extent = min(max(face.equivalent_size * face_scale, _MIN_FACE_CROP_PIXELS), 1.6 * equivalent_size) / image_size
        centre = 2 * torch.tensor(face.centre).float() / image_size - 1 + 0.4 * jitter * extent
    else:
        extent = equivalent_size * image_scale / image_size
        centre = jitter * ((1 - extent).abs() + 0.05)
    tilt = _sample_uniform(-0.35, 0.35) * (_sample_uniform() < 0.4)
    is_rotated, rotation = _sample_uniform() < 0.07, _sample_uniform(-math.pi, math.pi)
    angle, stretch = rotation if is_rotated else tilt, math.exp(_sample_uniform(-0.12, 0.12))
    scales = torch.tensor([-stretch if _sample_uniform() < 0.5 else stretch, 1 / stretch])
    linear = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * scales
    return torch.column_stack([linear * extent[:, None], centre])
