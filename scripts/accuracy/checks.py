"""Measurements of a network on the images that benchmarks leave out. Each function returns named figures."""

from collections.abc import Iterable

import cv2
import numpy as np

import skinseg
from scripts.accuracy.sets import EvaluationDatasets, Pairs, crop_skin_squares, crop_tiles, draw_tattoo
from skinseg._typing import Array
from skinseg.core.geometry import compute_equivalent_size
from skinseg.core.labels import Labels
from skinseg.core.metrics import compute_confusion_counts, compute_rates
from skinseg.core.options import Box
from skinseg.core.visualisation import render_binary_mask
from skinseg.models.network.export import build_standalone_graph
from skinseg.models.network.runtime import onnxruntime

Figures = dict[str, float]
# Nearly always nose or cheek in FairFace's aligned portraits.
FACE_PATCH = np.s_[215:245, 200:248]
_CELEBA_PARTS = {"brows": (6, 7), "eyes": (4, 5), "lips": (10, 11, 12), "hair": (13,), "clothes": (14, 18)}
_CELEBA_SKIN, _CELEBA_FACE, _CELEBA_NOSE, _CELEBA_NECK = (1, 2, 8, 9, 17), (1, 2), 2, 17
_SYNTHETIC_BEARD = 14
# YuNet's scores for a confident face (OpenCV's default) and for any face.
_CONFIDENT_SCORE, _MIN_SCORE = 0.9, 0.5
_MIN_BOX_IOU = 0.4


def _compute_mean_coverage(model: skinseg.Model, images: Iterable[Array]) -> float:
    return float(np.mean([model.segment(image).mask.mean() for image in images]))


def _compute_f1(pairs: Iterable[tuple[Array, Array]], *, pooled: bool = True) -> float:
    counts = np.array([compute_confusion_counts(mask, Labels(render_binary_mask(truth))) for mask, truth in pairs])
    return float(np.nanmean(compute_rates(counts.sum(axis=0) if pooled else counts)["f1"]))


def _compute_recall(masks: Iterable[Array], regions: Iterable[Array]) -> float:
    return float(np.concatenate([mask[region] for mask, region in zip(masks, regions, strict=True)]).mean())


def measure_close_ups(model: skinseg.Model, sets: EvaluationDatasets) -> Figures:
    """Measure `model` on the close-ups of `sets`."""
    close_ups, backgrounds = sets.read_images("close-ups-check"), sets.read_images("no-people-check")
    rng = np.random.default_rng(0)
    tattooed = [draw_tattoo(image, rng) for image in close_ups]
    return {
        "Close-ups, marked": _compute_mean_coverage(model, close_ups),
        "Bare skin beside drawn tattoos, marked": float(
            np.mean([model.segment(image).mask[bare].mean() for image, bare in tattooed])
        ),
        "No people, marked": _compute_mean_coverage(model, backgrounds),
        "No people as tiles, marked": _compute_mean_coverage(model, crop_tiles(backgrounds)),
    }


def measure_distant_people(model: skinseg.Model, sets: EvaluationDatasets) -> Figures:
    """Measure `model` on the distant people of `sets`."""

    def segment_on_canvas(image: Array, factor: int) -> Array:
        (height, width), index = image.shape[:2], factor // 2
        window = Box(index * width, index * height, width, height).slices
        canvas = np.full((factor * height, factor * width, 3), 128, np.uint8)
        canvas[window] = image
        return model.segment(canvas).mask[window]

    pairs = sets.read_pratheepan()
    return {
        f"Far away x{factor}, F1": _compute_f1((segment_on_canvas(image, factor), skin) for image, skin in pairs)
        for factor in (3, 5)
    }


def measure_portraits(model: skinseg.Model, sets: EvaluationDatasets) -> Figures:
    """Measure `model` on the portraits of `sets`."""
    results, labels = zip(
        *((model.segment(image), labels) for image, labels in sets.read_pairs("celebamask")), strict=True
    )
    masks = [result.mask for result in results]
    regions = {name: [np.isin(classes, values) for classes in labels] for name, values in _CELEBA_PARTS.items()}
    figures = {f"{name.title()}, marked": _compute_recall(masks, regions[name]) for name in ("brows", "eyes", "lips")}
    # CelebAMask-HQ counts beards as skin, so only the skin above the nose's centroid is scored.
    upper_skin = [
        np.isin(classes, _CELEBA_SKIN)
        & (np.arange(len(classes)) < np.nonzero(classes == _CELEBA_NOSE)[0].mean())[:, None]
        for classes in labels
    ]
    figures["Skin above the middle of the nose, marked"] = _compute_recall(masks, upper_skin)
    synthetic = sets.read_pairs("facesynthetics")
    synthetic_results = [model.segment(image) for image, _ in synthetic]
    beards = [classes == _SYNTHETIC_BEARD for _, classes in synthetic]
    figures["Beards, marked"] = _compute_recall((result.mask for result in synthetic_results), beards)
    if model.finds_faces:
        faces = [result.part("face") for result in results]
        face_skin = (skin & np.isin(classes, _CELEBA_FACE) for skin, classes in zip(upper_skin, labels, strict=True))
        figures["Upper facial skin, in the face part"] = _compute_recall(faces, face_skin)
        figures["Neck, in the face part"] = _compute_recall(faces, (classes == _CELEBA_NECK for classes in labels))
    if model.data.values.get("parts"):
        for name, truths in regions.items():
            figures[f"Part `{name}`, F1"] = _compute_f1(
                zip((result.part(name) for result in results), truths, strict=True)
            )
        figures["Part `beard`, F1"] = _compute_f1(
            zip((result.part("beard") for result in synthetic_results), beards, strict=True)
        )
    return figures


def measure_exported_graph(model: skinseg.Model, sets: EvaluationDatasets) -> Figures:
    """Return the F1 of `model` and of its exported graph, at its own input size, on Pratheepan in `sets`."""
    session = onnxruntime.InferenceSession(build_standalone_graph(model.data))

    def score_image(image: Array) -> Array:
        scale = model.data.values["size"] / compute_equivalent_size(image)
        resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        (skin,) = session.run(["skin"], {"image": resized.transpose(2, 0, 1)[None].astype("float32")})
        return cv2.resize(skin[0, 0], image.shape[1::-1]).clip(0, 1)

    models = {"Pratheepan, F1": model, "Pratheepan by the exported graph, F1": skinseg.Model.from_function(score_image)}
    pairs = sets.read_pratheepan()
    return {
        name: _compute_f1((candidate.segment(image).mask, skin) for image, skin in pairs)
        for name, candidate in models.items()
    }


def measure_ecu(model: skinseg.Model, sets: EvaluationDatasets, pairs: Pairs) -> Figures:
    """Return the mean F1, the close-up recall and the face detection rates of `model` on ECU's `pairs`."""
    results = [model.segment(image) for image, _ in pairs]
    masks = ((result.mask, skin) for result, (_, skin) in zip(results, pairs, strict=True))
    figures = {
        "ECU, mean F1": _compute_f1(masks, pooled=False),
        "ECU skin squares, marked": _compute_mean_coverage(model, crop_skin_squares(pairs)),
    }
    return figures | (_measure_face_detection(results, pairs, sets) if model.finds_faces else {})


def _measure_face_detection(results: list[skinseg.Segmentation], pairs: Pairs, sets: EvaluationDatasets) -> Figures:
    """Compare the faces of `results` with those of YuNet in `pairs`, whose weights are in `sets`."""
    model_path = sets.data_directory / "yunet/yunet_n_640_640.onnx"
    detector = cv2.FaceDetectorYN.create(str(model_path), "", (320, 320), _MIN_SCORE)
    is_found, is_unconfirmed = [], []
    for result, (image, _) in zip(results, pairs, strict=True):
        detector.setInputSize(image.shape[1::-1])
        rows = detector.detect(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1]
        expected = [] if rows is None else [(Box(*row[:4].astype(int)), row[14]) for row in rows]
        actual = [face.box for face in result.faces]
        is_found += [
            any(_is_match(box, other) for other in actual) for box, score in expected if score >= _CONFIDENT_SCORE
        ]
        is_unconfirmed += [not any(_is_match(box, other) for other, _ in expected) for box in actual]
    return {
        "YuNet's confident faces, found": float(np.mean(is_found)),
        "Faces that YuNet does not see": float(np.mean(is_unconfirmed)),
    }


def _is_match(first: Box, second: Box) -> bool:
    intersection = first.intersect(second).area
    return intersection >= _MIN_BOX_IOU * (first.area + second.area - intersection)
