"""A multilayer perceptron that classifies each SLIC superpixel by its colour, texture and context."""

import itertools
import math
import warnings
import zlib
from collections.abc import Iterable
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field
from skimage.segmentation import slic

from skinseg._typing import Array
from skinseg.core.colour_spaces import compute_rgb
from skinseg.core.geometry import compute_equivalent_size, compute_scaled_size, resize_image
from skinseg.core.labels import Labels
from skinseg.core.lut import unpack_colours
from skinseg.core.model_output import ModelOutput, quantise_logits
from skinseg.models.base import ModelData, Scorer
from skinseg.models.fitting import ModelSettings, TrainingContext, TuningContext, TuningResult, find_logit_threshold
from skinseg.models.histogram import compute_bin_counts, compute_likelihood_ratio

# Images are resized to this equivalent size. The window sizes and radii are in pixels at that size.
_WORKING_SIZE = 360
_WINDOW_SIZES = (5, 13, 33, 81)
_RING_RADII = (7, 16, 36)
_DIRECTIONS = np.array([(1, 0), (0.7, 0.7), (0, 1), (-0.7, 0.7), (-1, 0), (-0.7, -0.7), (0, -1), (0.7, -0.7)])


def resize_for_slic(image: Array) -> Array:
    """Return `image` resized to the working size, with even dimensions of at most 8 times that size."""
    scale = min(_WORKING_SIZE / compute_equivalent_size(image), 8 * _WORKING_SIZE / max(image.shape[:2]))
    return resize_image(image, compute_scaled_size(image, scale, multiple=2))


def compute_superpixels(image: Array, region_count: int) -> Array:
    """Return (H, W) consecutive int32 labels from 0 that divide the RGB `image` into about `region_count` regions."""
    # OpenCV's CIELAB is accurate enough for clustering, and many times faster than scikit-image's conversion.
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab) * np.array([0.4, 1, 1], np.float32)
    # SLIC rescales its input to 0-1, so the compactness is scaled to match.
    compactness = 8 / max(float(np.ptp(lab)), 1)
    labels = slic(lab, region_count, compactness, max_num_iter=4, convert2lab=False, min_size_factor=0.2, start_label=0)
    return labels.astype(np.int32)


def compute_region_means(regions: Array, feature_maps: list[Array]) -> Array:
    """Return the float32 mean of each of `feature_maps` (columns) in each label of `regions` (rows)."""
    region_indices = regions.ravel().astype(np.intp)
    sums = np.stack([np.bincount(region_indices, feature_map.ravel()) for feature_map in feature_maps], axis=1)
    return (sums / np.bincount(region_indices)[:, None]).astype(np.float32)


def compute_region_features(image: Array, colour_odds: Array, regions: Array) -> Array:
    """Return one row of features of the RGB `image` for each label of `regions`.

    `colour_odds` is the (H, W) log-odds of skin given each pixel's colour. Position is deliberately not a feature,
    because it does not generalise between datasets. Distance to the border still has an effect, through edge padding.
    """
    lightness, a, b = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2Lab).astype(np.float32))
    gradient_x, gradient_y = (np.log1p(np.abs(cv2.Sobel(lightness, cv2.CV_32F, dx, 1 - dx))) for dx in (1, 0))
    laplacian = np.log1p(np.abs(cv2.Laplacian(lightness, cv2.CV_32F)))
    feature_maps = [lightness, a, b, colour_odds, gradient_x, gradient_y, laplacian, 1 / (1 + np.exp(-colour_odds))]
    means = compute_region_means(regions, feature_maps)
    centred = [feature_map - feature_map.mean() for feature_map in feature_maps[:4]]
    mean_squares = compute_region_means(regions, [feature_map**2 for feature_map in centred])
    variances = mean_squares - compute_region_means(regions, centred) ** 2
    centres = compute_region_means(regions, list(np.indices(regions.shape, np.float32)[::-1]))
    image_means = np.array([feature_map.mean() for feature_map in feature_maps], np.float32)
    context = _compute_context_features(feature_maps, centres)
    return np.hstack([means, np.log1p(np.maximum(variances, 0)), means - image_means, context])


def _compute_context_features(feature_maps: list[Array], centres: Array) -> Array:
    """Return the means of `feature_maps` in windows centred on `centres`, and on rings of eight points around them."""
    height, width = feature_maps[0].shape
    half_size_maps = cv2.merge([cv2.resize(feature_map, (width // 2, height // 2)) for feature_map in feature_maps])

    def sample_window_means(window_size: int, offsets: Array) -> Array:
        blurred = cv2.blur(half_size_maps, (window_size // 2 | 1,) * 2).reshape(height // 2, width // 2, -1)
        x, y = np.moveaxis(((centres[:, None] + offsets) / 2).astype(np.intp), -1, 0)
        return blurred[y.clip(0, height // 2 - 1), x.clip(0, width // 2 - 1)].reshape(len(centres), -1)

    centre_means = [sample_window_means(window_size, np.zeros((1, 2))) for window_size in _WINDOW_SIZES]
    ring_means = [sample_window_means(radius, radius * _DIRECTIONS) for radius in _RING_RADII]
    return np.hstack(centre_means + ring_means)


_COLOUR_BINS = 32
_HIDDEN_LAYER_SIZES = (128, 64)
# A small dataset is augmented with variants of each image, which are mirrored and have a random gamma and gain.
_MAX_VARIANTS_PER_IMAGE = 4
# Non-skin regions are subsampled, because they are numerous and similar.
_NON_SKIN_SAMPLING_RATE = 0.15
# Above this total number of variants, the regions of each are subsampled to bound memory use.
_TARGET_VARIANT_COUNT = 800


class Settings(ModelSettings):
    regions: Annotated[int, Field(ge=10, le=20000)] = 2000
    epochs: Annotated[int, Field(ge=1)] = 6
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


def train_model(settings: Settings, training: TrainingContext) -> dict[str, Array]:
    """Return the colour log-odds, the feature normalisation and the perceptron weights for `training.subset`.

    Raises SkinsegError if the subset lacks skin or non-skin regions.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    subset = training.subset
    counts = compute_bin_counts(
        compute_rgb(*unpack_colours(subset.colour_counts.codes)), subset.colour_counts, _COLOUR_BINS
    )
    colour_odds = np.log(compute_likelihood_ratio(*counts, sigma=1, wrap=False) + 0.01).astype(np.float32)
    examples = subset.map(
        lambda image, labels: _sample_training_examples(image, labels, colour_odds, settings, len(subset.names))
    )
    features, is_skin = _concatenate_examples(itertools.chain.from_iterable(examples))
    subset.require_both_classes(is_skin, ~is_skin)
    # Process blocks of columns, because `std` copies its input.
    deviations = [columns.std(axis=0) for columns in np.array_split(features, 16, axis=1)]
    mean, deviation = features.mean(axis=0), np.concatenate(deviations) + np.float32(1e-3)
    features -= mean
    features /= deviation
    # Small datasets get more epochs, so that the optimiser still takes enough steps.
    epochs = max(settings.epochs, min(50, settings.epochs * 50_000 // len(features)))
    perceptron = MLPClassifier(_HIDDEN_LAYER_SIZES, alpha=0.03, max_iter=epochs, random_state=settings.seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        perceptron.fit(features, is_skin)
    arrays = {"regions": np.array(settings.regions), "colour_odds": colour_odds, "mean": mean, "deviation": deviation}
    for layer, (weights, bias) in enumerate(zip(perceptron.coefs_, perceptron.intercepts_, strict=True)):
        arrays |= {f"weights_{layer}": weights, f"bias_{layer}": bias}
    return arrays


def tune_model(settings: Settings, trained_arrays: dict[str, Array], tuning: TuningContext) -> TuningResult:
    """Return the model of `trained_arrays` with the logit threshold that minimises the loss on `tuning.subset`."""
    arrays = dict(trained_arrays)
    values = {"regions": arrays.pop("regions").item(), "cut": 0.0}
    values["cut"], loss = find_logit_threshold(create_scorer(ModelData("", settings.kind, values, arrays)), tuning)
    return TuningResult(values, arrays, loss)


def create_scorer(model_data: ModelData) -> Scorer:
    """Return the scorer of the superpixel model `model_data`. Raises KeyError if an array or value is missing."""
    arrays = model_data.arrays
    region_count, logit_threshold = int(model_data.values["regions"]), float(model_data.values["cut"])
    colour_odds, mean, deviation = arrays["colour_odds"], arrays["mean"], arrays["deviation"]
    *hidden_layers, (weights, bias) = [
        (arrays[f"weights_{layer}"], arrays[f"bias_{layer}"]) for layer in range(len(_HIDDEN_LAYER_SIZES) + 1)
    ]

    def score_image(image: Array, bgr: bool, _detail: float) -> ModelOutput:
        resized = resize_for_slic(image)
        if bgr:
            resized = cv2.cvtColor(resized, cv2.COLOR_BGR2RGB)
        regions = compute_superpixels(resized, region_count)
        activations = (_extract_features(resized, colour_odds, regions) - mean) / deviation
        for layer_weights, layer_bias in hidden_layers:
            activations = np.maximum(activations @ layer_weights + layer_bias, 0)
        logits = (activations @ weights + bias)[:, 0] - logit_threshold
        return ModelOutput(cv2.resize(quantise_logits(logits)[regions], image.shape[1::-1]))

    return score_image


def _concatenate_examples(examples: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Concatenate (features, is_skin) `examples`. One growing buffer needs half the peak memory of `np.concatenate`."""
    buffer, targets = bytearray(), []
    for features, is_skin in examples:
        buffer += features.astype(np.float32).tobytes()
        targets.append(is_skin)
    return np.frombuffer(buffer, np.float32).reshape(-1, features.shape[1]), np.concatenate(targets)


def _extract_features(image: Array, colour_odds: Array, regions: Array) -> Array:
    red, green, blue = np.moveaxis(image // (256 // _COLOUR_BINS), -1, 0)
    return compute_region_features(image, colour_odds[red, green, blue], regions)


def _sample_training_examples(
    image: Array, labels: Labels, colour_odds: Array, settings: Settings, image_count: int
) -> list[tuple[Array, Array]]:
    """Return (features, is_skin) of randomly selected regions, for each variant of `image`."""
    variant_count = min(_MAX_VARIANTS_PER_IMAGE, math.ceil(_TARGET_VARIANT_COUNT / image_count))
    sampling_rate = min(1, _TARGET_VARIANT_COUNT / (variant_count * image_count))
    resized = resize_for_slic(image)
    regions = compute_superpixels(resized, settings.regions)
    masks = [
        cv2.resize(mask.view(np.uint8), resized.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        for mask in (labels.skin, labels.get_known_mask())
    ]
    skin_fractions, known_fractions = compute_region_means(regions, masks).T
    is_skin = skin_fractions > 0.25 * known_fractions
    probabilities = sampling_rate * np.where(skin_fractions, 1, _NON_SKIN_SAMPLING_RATE)
    # The seed includes the image content, so that the result does not depend on thread scheduling.
    rng = np.random.default_rng([settings.seed, zlib.crc32(resized.data)])
    examples, variant = [], resized
    for _ in range(variant_count):
        selected = (known_fractions > 0.5) & (rng.random(len(probabilities)) < probabilities)
        examples.append((_extract_features(variant, colour_odds, regions)[selected], is_skin[selected]))
        resized, regions = cv2.flip(resized, 1), cv2.flip(regions, 1)
        gamma, gain = np.exp(rng.normal(0, 0.15)), np.exp(rng.normal(0, 0.12) + rng.normal(0, 0.03, 3))
        curves = (np.linspace(0, 1, 256)[:, None, None] ** gamma * gain * 255).clip(0, 255)
        variant = cv2.LUT(resized, curves.astype(np.uint8))
    return examples
