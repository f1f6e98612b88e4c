"""The training labels. No source labels every channel, so each pixel of each channel may be unknown.

A label file is a PNG with the channels of `LabelChannel` stacked vertically. A value up to `POSITIVE` is a soft target.
"""

import io
import json
import subprocess
import sys
import zlib
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path

import cv2
import numpy as np

from scripts.training import face_geometry
from scripts.training.beards import draw_beard, label_real_beard
from scripts.training.config import Run
from scripts.training.face_geometry import FaceGeometry, fill_polygons
from scripts.training.images import (
    ImageRecord,
    decode_image,
    encode_webp,
    list_images,
    read_cached_image,
    read_source_file,
    write_missing_files,
)
from skinseg._typing import Array
from skinseg.io.filesystem import write_bytes

POSITIVE = 200
# Probably 0, but it may hide a person whom the source did not label.
WEAK_NEGATIVE = 230
UNKNOWN = 255
DRAWN_BEARD_SUFFIX = "-beard"
_CCP_SKIN, _CCP_HAIR = 41, 19
# Accessories, bags, jewellery, glasses, wallets and watches.
_CCP_NOT_CLOTHES = (0, 1, 2, 9, 15, 17, 29, 33, 34, 47, 56, 57, _CCP_SKIN, _CCP_HAIR)
_FASSEG_COLOURS = np.array([(255, 0, 0), (255, 255, 0), (0, 255, 255), (0, 0, 255), (0, 255, 0), (127, 0, 0)])
_MIN_DRAWN_BEARD_FACE_SIDE = 100


class LabelChannel(IntEnum):
    """`BODY` is the skin with its brows, eyes and lips. The others are in the order of `NON_SKIN_PARTS`."""

    BODY = 0
    BROWS = 1
    EYES = 2
    LIPS = 3
    BEARD = 4
    HAIR = 5
    CLOTHES = 6


# Each feature's outlines, and their dilation in face sides.
_FEATURES = {
    LabelChannel.BROWS: (face_geometry.BROWS, 0.009),
    LabelChannel.EYES: (face_geometry.EYES, 0.006),
    LabelChannel.LIPS: ([face_geometry.LIPS], 0.003),
}


def _dilate_mask(mask: Array, radius: int) -> Array:
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)) > 0


def _label_body(run: Run, record: ImageRecord, image: Array, score_skin: Callable[[Array], Array]) -> Array:
    """Return (channels, H, W) labels with the body, hair and clothes filled in from `record`'s ground truth."""
    labels = np.zeros((len(LabelChannel), *image.shape[:2]), np.uint8)
    label_format, stem = run.recipe.sources[record.source].labels, Path(record.path).stem

    def resize_to_image(array: Array) -> Array:
        return cv2.resize(array, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    def read_mask(path: str) -> Array:
        return resize_to_image(decode_image(read_source_file(run, record.source, path)))

    if label_format == "no-skin":
        return labels
    if label_format == "fasseg-parts":
        directory_suffix = "_Labels/" if record.path.startswith("V2") else "_labels/"
        return _convert_fasseg_parts(read_mask(record.path.replace("_RGB/", directory_suffix)))
    body = labels[LabelChannel.BODY]
    labels[LabelChannel.HAIR :] = UNKNOWN
    if label_format == "all-skin":
        border = min(body.shape) // 10
        body[:] = UNKNOWN
        body[border:-border, border:-border] = POSITIVE
    elif label_format == "hgr":
        body[read_mask(f"hgr/Masks-Ideal/{stem}.bmp")[..., 0] < 128] = POSITIVE
    elif label_format == "fasseg":
        body[read_mask(f"fasseg/labels/{stem}.png")[..., 0] > 0] = POSITIVE
    elif label_format == "ccp":
        import scipy.io

        content = read_source_file(run, record.source, f"ccp/annotations/pixel-level/{stem}.mat")
        classes = resize_to_image(scipy.io.loadmat(io.BytesIO(content))["groundtruth"])
        body[classes == _CCP_SKIN] = POSITIVE
        labels[LabelChannel.HAIR] = POSITIVE * (classes == _CCP_HAIR)
        labels[LabelChannel.CLOTHES] = POSITIVE * ~np.isin(classes, _CCP_NOT_CLOTHES)
        # CCP labels only the main subject, so its background contains bystanders.
        background = ~_dilate_mask(classes > 0, 12)
        for channel in (LabelChannel.BODY, LabelChannel.HAIR, LabelChannel.CLOTHES):
            labels[channel][background] = WEAK_NEGATIVE
        body[background & _dilate_mask(score_skin(image) > 0.3, 4)] = UNKNOWN
    else:
        score = score_skin(image)
        body[:] = np.where(_dilate_mask(score > 0.05, 3), UNKNOWN, WEAK_NEGATIVE)
        body[~_dilate_mask(score < 0.9, 1)] = POSITIVE
    labels[LabelChannel.HAIR :, body == POSITIVE] = 0
    return labels


def _convert_fasseg_parts(colours: Array) -> Array:
    """Convert FASSEG's label `colours`, which have hair and profile views. Its brows are small components of hair."""
    classes = np.abs(colours[:, :, None] - _FASSEG_COLOURS).sum(axis=3).argmin(axis=2)
    background, skin, nose, eyes, mouth, hair = (classes == index for index in range(len(_FASSEG_COLOURS)))
    _, components, stats, _ = cv2.connectedComponentsWithStats(hair.view(np.uint8))
    small_hair = hair & (stats[components, cv2.CC_STAT_AREA] < 2500)
    brows = small_hair & _dilate_mask(eyes, 45)
    body = skin | nose | eyes | mouth | brows
    labels = np.zeros((len(LabelChannel), *classes.shape), np.uint8)
    labels[LabelChannel.BODY][body] = labels[LabelChannel.HAIR][hair & ~small_hair] = POSITIVE
    # Its outlines of the features are looser than the face mesh's.
    for channel, mask in ((LabelChannel.BROWS, brows), (LabelChannel.EYES, eyes), (LabelChannel.LIPS, mouth)):
        labels[channel][_dilate_mask(mask, 5)] = UNKNOWN
    labels[LabelChannel.BROWS][~_dilate_mask(~brows, 2)] = labels[LabelChannel.LIPS][~_dilate_mask(~mouth, 3)] = (
        POSITIVE
    )
    labels[LabelChannel.CLOTHES][background] = labels[LabelChannel.BEARD] = UNKNOWN
    return labels


def _label_faces(labels: Array, image: Array, faces: list[FaceGeometry], facial_hair: str) -> None:
    """Fill in the brows, eyes, lips and beard channels of `labels`."""
    body, face_channels = labels[LabelChannel.BODY], labels[LabelChannel.BROWS : LabelChannel.BEARD + 1]
    face_channels[:, fill_polygons(image.shape, [face.get_ellipse(1.45) for face in faces])] = UNKNOWN
    meshed_faces = sorted((face for face in faces if face.mesh is not None), key=lambda face: face.equivalent_size)
    for face in meshed_faces:
        face_channels[:, fill_polygons(image.shape, [face.get_ellipse(1.45)])] = 0
    for face in faces:
        if face.is_confident:
            interior = fill_polygons(image.shape, [face.get_ellipse(0.7)])
            # The labeller misses some dark and shaded faces, and that must not be learnt.
            body[interior & (body == WEAK_NEGATIVE)] = UNKNOWN
    for face in meshed_faces:
        for channel, (outlines, margin) in _FEATURES.items():
            coverage = face.compute_coverage(outlines, image.shape, margin)
            covered = coverage > 0
            labels[channel][covered] = np.rint(POSITIVE * coverage[covered])
        if facial_hair != "none":
            possible, beard = label_real_beard(image, face, facial_hair or "perhaps")
            labels[LabelChannel.BEARD][possible] = UNKNOWN
            if has_real_beard(facial_hair) and face is meshed_faces[-1]:
                labels[LabelChannel.BEARD][beard] = POSITIVE
                body[beard] = UNKNOWN


def has_real_beard(facial_hair: str) -> bool:
    """Return whether the `facial_hair` value of an `ImageRecord` names a certain beard or moustache."""
    return facial_hair in ("full", "clear", "moustache")


def _encode_labels(labels: Array) -> bytes:
    return cv2.imencode(".png", np.vstack(list(labels)))[1].tobytes()


def _write_drawn_beard(run: Run, record: ImageRecord, image: Array, labels: Array, face: FaceGeometry) -> None:
    """For half of the images, write a copy with a rendered beard on `face`."""
    rng = np.random.default_rng([run.recipe.seed, zlib.crc32(record.name.encode())])
    if rng.random() < 0.5:
        image, coverage = draw_beard(image, labels[LabelChannel.BODY] == POSITIVE, face, rng)
        labels = labels.copy()
        labels[LabelChannel.BEARD][coverage > 0.15] = labels[LabelChannel.BODY][coverage > 0.15] = UNKNOWN
        labels[LabelChannel.BEARD][coverage > 0.35] = POSITIVE
        name = record.name + DRAWN_BEARD_SUFFIX
        write_bytes(run.get_path("images", name, ".webp"), encode_webp(image, 80))
        write_bytes(run.get_path("partial-labels", name, ".png"), _encode_labels(labels))


def fit_face_meshes(run: Run) -> None:
    """Run face_mesh.py on the training images of `run`, in a virtual environment that is created on first use."""
    names = [record.name for record in list_images(run)]
    if pending := [name for name in names if not run.get_path("meshes", name, ".json").exists()]:
        python = run.directory / "mediapipe/bin/python"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "mediapipe==0.10.21"], check=True)
        command: list[str | Path] = [python, "-P", Path(__file__).with_name("face_mesh.py"), run.directory]
        subprocess.run(command, input="\n".join(pending), text=True, check=True)


def write_partial_labels(run: Run) -> None:
    """Write the labels of each training image of `run`."""
    labeller = run.load_released_network(run.recipe.labeller_commit)

    def encode_record(record: ImageRecord) -> bytes:
        image = read_cached_image(run, record.name)
        labels = _label_body(run, record, image, lambda image: labeller.segment(image, detail=1.25).score)
        if run.recipe.sources[record.source].labels in ("no-skin", "all-skin", "fasseg-parts"):
            return _encode_labels(labels)
        faces = list(map(FaceGeometry.from_json, json.loads(run.get_path("meshes", record.name, ".json").read_text())))
        _label_faces(labels, image, faces, record.facial_hair)
        largest = max(
            (face for face in faces if face.mesh is not None), key=lambda face: face.equivalent_size, default=None
        )
        if largest and largest.equivalent_size > _MIN_DRAWN_BEARD_FACE_SIDE and record.facial_hair == "none":
            _write_drawn_beard(run, record, image, labels, largest)
        return _encode_labels(labels)

    write_missing_files(run, "partial-labels", ".png", list_images(run), encode_record)
