"""Labels for facial hair. No training set has any, so real beards are labelled by colour and more are rendered."""

import cv2
import numpy as np

from scripts.training.face_geometry import CHEEKS, FACIAL_HAIR, LIPS, NOSE, FaceGeometry, fill_polygons
from skinseg._typing import Array

_STYLES = [
    ["full"], ["full"], ["full"], ["full"], ["jaw", "moustache", "patch"], ["jaw", "thin moustache", "patch"],
    ["jaw"], ["goatee"], ["strap"], ["strap", "chin", "thin moustache"], ["chin", "thin moustache", "patch"],
    ["chin"], ["moustache"], ["thin moustache"],
]  # fmt: skip
_HAIR_COLOURS = np.array(
    [(14, 12, 12), (35, 25, 20), (70, 48, 32), (120, 68, 35), (160, 122, 78), (125, 120, 115), (225,) * 3]
)
_HAIR_PROBABILITIES = [0.24, 0.24, 0.17, 0.08, 0.07, 0.1, 0.1]


def _apply_gaussian_blur(array: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(array.astype(np.float32), (0, 0), max(sigma, 0.3))


def _fill_outlines(shape: tuple[int, ...], mesh: Array, outlines: list[list[int]]) -> Array:
    return fill_polygons(shape, [mesh[outline] for outline in outlines])


def _get_hairless_mask(shape: tuple[int, ...], face: FaceGeometry) -> Array:
    assert face.mesh is not None
    nose_shadow = face.mesh[NOSE] + 0.25 * (face.mesh[0] - face.mesh[2])
    return fill_polygons(shape, [face.mesh[LIPS], face.mesh[NOSE], nose_shadow])


def label_real_beard(image: Array, face: FaceGeometry, style: str) -> tuple[Array, Array]:
    """Return two bool masks: where facial hair of `style` is possible, and where its colour or `style` locates it."""
    assert face.mesh is not None
    outline = FACIAL_HAIR["moustache" if style == "moustache" else "full"]
    zone = _fill_outlines(image.shape, face.mesh, [outline]) > _get_hairless_mask(image.shape, face)
    certain = _fill_outlines(
        image.shape, face.mesh, [FACIAL_HAIR["jaw"], FACIAL_HAIR["thin moustache"]] * (style == "full")
    )
    colours = _apply_gaussian_blur(image, face.equivalent_size / 70) + 8
    light, warmth = colours.mean(axis=2), np.log(colours[..., 0] / colours[..., 2])
    cheeks = _fill_outlines(image.shape, face.mesh, [CHEEKS])
    dark = light < 0.5 * np.median(light[cheeks])
    grey = (warmth < 0.6 * np.median(warmth[cheeks])) & (np.median(warmth[cheeks]) > 0.2)
    below = face.mesh[outline] + (0.05 if style == "moustache" else 0.4) * face.size * (0, 0.5)
    possible = _apply_gaussian_blur(zone | fill_polygons(image.shape, [below]), face.equivalent_size / 30) > 0.1
    return possible, zone & (dark | grey | certain)


def draw_beard(image: Array, skin: Array, face: FaceGeometry, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return `image` with a random beard rendered on the bool mask `skin`, and the beard's coverage of each pixel."""
    assert face.mesh is not None
    face_size, shape = face.equivalent_size, image.shape[:2]
    mesh = face.mesh + rng.normal(0, face_size / 130, face.mesh.shape)
    down = (mesh[152] - mesh[168]) / np.linalg.norm(mesh[152] - mesh[168])
    beard_area = _fill_outlines(shape, mesh, [FACIAL_HAIR[part] for part in _STYLES[rng.integers(len(_STYLES))]])
    allowed = (1 - _apply_gaussian_blur(_get_hairless_mask(shape, face), face_size / 150)).clip(0)
    patchiness = cv2.resize(rng.normal(1, 0.18, (14, 14)), shape[::-1], interpolation=cv2.INTER_CUBIC).clip(0)
    density = (
        _apply_gaussian_blur(beard_area, face_size * rng.uniform(0.008, 0.035)) ** 1.5
        * allowed
        * patchiness
        * _apply_gaussian_blur(skin, face_size / 60)
    )
    if density.sum() < 1:
        return image, np.zeros(shape, np.float32)
    length = face_size * np.exp(rng.uniform(np.log(0.02), np.log(0.22)))
    # Hairs are drawn at twice the size, where each is a pixel wide.
    count = int(4 * density.sum() * rng.uniform(1.1, 6) / (2 * length + 1))
    roots = np.column_stack(np.unravel_index(rng.choice(density.size, count, p=density.ravel() / density.sum()), shape))
    points = roots[:, ::-1] + rng.uniform(-0.5, 0.5, (count, 2))
    lower = ((points - mesh[17]) @ down / (0.15 * face_size) + 0.5).clip(0.3, 1)
    outward = (points - mesh[2]) / face_size * rng.uniform(-0.5, 1.2) + down
    angle, curl = np.arctan2(*outward.T[::-1]), rng.uniform(0.1, 0.7)
    path, steps = [points], length / 3 * lower * rng.uniform(0.5, 1.3, count)
    for _ in range(3):
        angle = angle + rng.normal(0, curl, count)
        path.append(path[-1] + steps[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]))
    hairs = np.rint((np.stack(path, axis=1) * 2 + 0.5) * 4).astype(np.int32)
    hair = _HAIR_COLOURS[rng.choice(len(_HAIR_COLOURS), p=_HAIR_PROBABILITIES)] * rng.normal(1, 0.04, 3)
    canvas, has_grey_strands = np.zeros((2 * shape[0], 2 * shape[1], 4), np.uint8), rng.random() < 0.2
    for index, layer in enumerate(np.array_split(hairs, 12)):
        colour = _HAIR_COLOURS[-1] * 0.85 if has_grey_strands and index % 3 == 2 else hair * rng.uniform(0.5, 1.25)
        cv2.polylines(canvas, list(layer), False, (*colour.clip(0, 255).tolist(), 255), shift=2)
    rendered = _apply_gaussian_blur(
        cv2.resize(canvas, shape[::-1], interpolation=cv2.INTER_AREA), rng.uniform(0.3, 0.8)
    )
    rendered *= (allowed * rng.uniform(0.75, 1))[..., None]
    coverage = rendered[..., 3:] / 255
    # The hair is shaded by the face's local brightness.
    light = (_apply_gaussian_blur(image.mean(axis=2), face_size / 14) / 150).clip(0.1, 1.15)[..., None]
    shadow = 1 - rng.uniform(0, 0.3) * _apply_gaussian_blur(coverage, face_size / 50)[..., None]
    bearded = (image * shadow * (1 - coverage) + rendered[..., :3] * light).clip(0, 255).astype(np.uint8)
    return bearded, _apply_gaussian_blur(coverage, face_size / 80)
