"""Labels in mask images or MATLAB files: decoding their values, and selecting the skin pixels."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from imagecodecs import png_decode
from PIL import Image

from skinseg._typing import Array, StrPath
from skinseg.core.geometry import apply_exif_orientation
from skinseg.core.labels import Labels
from skinseg.core.lut import pack_colours, unpack_colours
from skinseg.core.visualisation import render_binary_mask
from skinseg.datasets.label_source import Encoding, EncodingType, LabelOptions, Mask
from skinseg.datasets.label_spec import AUTO, KEYWORDS, LabelSpec, format_hex_colour
from skinseg.exceptions import SkinsegError, format_error, format_examples, prefix_errors, suggest_name
from skinseg.io.filesystem import compute_file_digest, get_suffix, require_file
from skinseg.io.image.opening import check_image_size, open_image, read_from_start, read_orientation
from skinseg.io.provenance import read_provenance

WHITE_ON_BLACK = Encoding(EncodingType.INTENSITY, "white on black")
# The maximum error of lossy compression in 8-bit levels: in a flat background, and from ringing at an edge.
_BACKGROUND_NOISE = 15
_RINGING_TOLERANCE = 96
# A mask with more distinct values than this is continuous-valued, not a class map.
_MAX_CLASSES = 32
# Intermediate values in a smaller fraction of the pixels than this are noise.
_MAX_OUTLIER_FRACTION = 0.0005
_MAX_EXAMPLES = 8
# The highest compression ratio of DEFLATE, which MATLAB files use.
_MAX_DEFLATE_RATIO = 1032


class MaskValues(NamedTuple):
    """A decoded mask file. `values` are (H, W) grey levels, labels or palette indices; `colours` are (H, W, 3) RGB.

    `colours` is None for a greyscale mask. `void` flags the unknown pixels. `scale` is the value of white, if other
    files determine it. `is_oriented` is as in `Mask`.
    """

    values: "Array | None"
    colours: "Array | None" = None
    is_lossy: bool = False
    alpha: "Array | None" = None
    void: "Array | None" = None
    scale: int | None = None
    is_oriented: bool = False

    @property
    def brightness(self) -> Array:
        """The (H, W) grey levels, or the maximum over the colour channels."""
        if self.colours is not None:
            return np.maximum.reduce(cv2.split(self.colours))
        assert self.values is not None
        return self.values


def _select_by_spec(raw_mask: MaskValues, spec: LabelSpec) -> Array:
    """Return (H, W) uint8 scores that are 128 or more where `raw_mask` matches `spec`, which is not `auto`."""
    if spec.names:
        hint = suggest_name(spec.names[0], [*KEYWORDS, "label values", "colours"])
        raise SkinsegError(f"a mask file has no class names, so '{spec}' cannot be selected; {hint}")
    if spec.labels:
        if raw_mask.values is None:
            raise SkinsegError(f"it has colours, not label values; set {spec.setting} to a colour such as '#00ff00'")
        return render_binary_mask(np.logical_or.reduce([raw_mask.values == label for label in spec.labels]))
    brightness = raw_mask.brightness
    greys = _scale_to_uint8(brightness, raw_mask.scale) if raw_mask.colours is None else brightness
    if spec.colours:
        colours = cv2.merge([greys] * 3) if raw_mask.colours is None else raw_mask.colours
        tolerance = _RINGING_TOLERANCE if raw_mask.is_lossy else 0
        matches = [cv2.inRange(colours, np.subtract(rgb, tolerance), np.add(rgb, tolerance)) for rgb in spec.colours]
        return np.maximum.reduce(matches)
    min_channel = greys if raw_mask.colours is None else np.minimum.reduce(cv2.split(raw_mask.colours))
    if spec.keyword in ("white", "black"):
        return min_channel if spec.keyword == "white" else ~greys
    noise = _BACKGROUND_NOISE if raw_mask.is_lossy or raw_mask.colours is not None else 0
    selected = brightness > noise if spec.keyword == "non-black" else min_channel < 255 - noise
    return render_binary_mask(selected if raw_mask.alpha is None else selected & (raw_mask.alpha > 127))


def _detect_skin_encoding(raw_mask: MaskValues, known: "Array | None", setting: str) -> tuple[Array, Encoding]:
    """Return the (H, W) uint8 skin scores and the encoding of `raw_mask`, considering only the `known` pixels.

    Raises SkinsegError, naming `setting`, unless the mask has a single class on a black background.
    """
    greys = raw_mask.brightness if known is None else raw_mask.brightness * known
    if raw_mask.colours is not None:
        colours = raw_mask.colours if known is None else raw_mask.colours * known[..., None]
        is_saturated = cv2.absdiff(greys, np.minimum.reduce(cv2.split(colours))) > _RINGING_TOLERANCE // 2
        if is_saturated.any() or raw_mask.values is not None:
            return _detect_colour_encoding(colours, raw_mask.values, known, setting)
    unique_values = _find_unique_values(greys)
    nonzero_values = unique_values[unique_values != 0]
    if len(nonzero_values) <= 1:
        if not len(nonzero_values) or nonzero_values[0] in (255, 65535):
            return render_binary_mask(greys != 0), WHITE_ON_BLACK
        return render_binary_mask(greys != 0), Encoding(EncodingType.LABEL, f"label {nonzero_values[0]:g} on 0")
    greys_u8 = _scale_to_uint8(greys)
    is_continuous = len(unique_values) > _MAX_CLASSES or raw_mask.is_lossy
    if is_continuous:
        intermediate, kernel_size = cv2.inRange(greys_u8, np.array(48), np.array(207)), 9
    else:
        intermediate, kernel_size = render_binary_mask((greys_u8 > 0) & (greys_u8 < 255)), 4
    # Blur and ringing are confined to edges, so erosion removes them. A region of another class survives it.
    interior = cv2.erode(intermediate, np.ones((kernel_size, kernel_size), np.uint8))
    # A third value along every edge is an ignore band, but a few outlier pixels are noise.
    is_sparse = np.count_nonzero(intermediate) < _MAX_OUTLIER_FRACTION * intermediate.size
    if (is_continuous or len(nonzero_values) > 3 or is_sparse) and greys_u8.max() > 207 and not interior.any():
        return greys_u8, WHITE_ON_BLACK
    examples = format_examples([f"{value:g}" for value in unique_values], _MAX_EXAMPLES)
    raise SkinsegError(
        f"it has several values ({examples}); set {setting} to the skin labels, or to white for a soft mask, "
        "and data.ignore (--ignore) to the labels of unknown pixels"
    )


def _detect_colour_encoding(
    colours: Array, indices: "Array | None", known: "Array | None", setting: str
) -> tuple[Array, Encoding]:
    codes = pack_colours(colours)
    unique_values, counts = np.unique(codes, return_counts=True)
    names = [
        format_hex_colour(rgb) for rgb in zip(*unpack_colours(unique_values[np.argsort(-counts)][:9]), strict=True)
    ]
    if not unique_values.any():
        return render_binary_mask(codes != 0), WHITE_ON_BLACK
    if len(unique_values) == 1 or (len(unique_values) == 2 and unique_values[0] == 0):
        return render_binary_mask(codes != 0), Encoding(EncodingType.COLOUR, f"colour {max(names)} on black")
    if len(unique_values) <= _MAX_CLASSES and indices is not None:
        used_indices = np.unique(indices if known is None else indices[known])
        if used_indices.tolist() == [0, 1]:
            return render_binary_mask(indices == 1), Encoding(EncodingType.LABEL, "label 1 on 0")
        examples = format_examples(list(map(str, used_indices)), _MAX_EXAMPLES)
        raise SkinsegError(f"it has several classes ({examples}); set {setting} to the skin classes")
    if len(unique_values) <= _MAX_CLASSES:
        examples = format_examples(names, _MAX_EXAMPLES)
        raise SkinsegError(f"it has several colours ({examples}); set {setting} to the skin colours")
    pure_colours = [name for name in names if re.fullmatch("#(00|ff){3}", name)]
    hint = {"#000000": "non-black", "#ffffff": "non-white"}.get(
        names[0], f"the overlay colour, such as '{[*pure_colours, '#ff0000'][0]}'"
    )
    raise SkinsegError(f"it appears to be a colour cut-out or an overlay, not a binary mask; set {setting} to {hint}")


def _find_unique_values(greys: Array) -> Array:
    if greys.dtype != np.uint8:
        return np.unique(greys)
    max_value = greys.max()
    # Fast path for a binary mask: two counts are faster than a histogram.
    if 0 < np.count_nonzero(greys) == np.count_nonzero(greys == max_value) < greys.size:
        return np.array([0, max_value])
    return np.flatnonzero(cv2.calcHist([greys], [0], None, [256], [0, 256]))


def _infer_scale(greys: Array) -> int:
    """Return the full-scale value of `greys`: 1, 255 or 65535. Floats may overshoot it by 25% from resampling."""
    max_value = greys.max() / (1.25 if greys.dtype.kind == "f" else 1)
    return 1 if max_value <= 1 else 255 if max_value <= 255 else 65535


def _scale_to_uint8(greys: Array, scale: int | None = None) -> Array:
    return cv2.convertScaleAbs(
        greys.clip(0) if greys.dtype.kind != "u" else greys, alpha=255 / (scale or _infer_scale(greys))
    )


def read_mask_values(path: StrPath, max_megapixels: float) -> MaskValues:
    """Decode the mask file at `path`. Raise SkinsegError if it is unreadable or larger than `max_megapixels`."""
    if get_suffix(os.fspath(path)) == ".mat":
        return _read_matlab(path, max_megapixels)
    with open_image(path, max_megapixels) as (image, file):
        orientation = read_orientation(image)
        if file and image.format == "PNG" and _is_opaque_8_bit_png(image, data := read_from_start(file)):
            # libpng is twice as fast as Pillow, and reading masks takes half the time of scoring a colour model.
            values = _convert_array(apply_exif_orientation(png_decode(data), orientation))
        else:
            # The orientation is read again, since Pillow applies a TIFF's orientation when it loads the pixels.
            image.load()
            values = _convert_pillow_image(image, read_orientation(image))
    return values._replace(is_oriented=orientation in range(2, 9) or read_provenance(path) is not None)


def _interpret_mask_values(path: StrPath, raw_mask: MaskValues, skin: LabelSpec, ignore: LabelSpec | None) -> Mask:
    with prefix_errors(os.fspath(path)):
        unknown = raw_mask.void
        if ignore:
            selected = _select_by_spec(raw_mask, ignore) > 127
            unknown = selected if unknown is None else unknown | selected
        known = None if unknown is None or not unknown.any() else ~unknown
        if skin.keyword == "auto":
            skin_u8, encoding = _detect_skin_encoding(raw_mask, known, skin.setting)
        else:
            skin_u8, encoding = _select_by_spec(raw_mask, skin), Encoding(EncodingType.INTENSITY, str(skin))
    labels = Labels(skin_u8 if known is None else skin_u8 * known, known)
    brightness = labels.select_labelled_pixels(raw_mask.brightness)
    is_blank = not brightness.any() or (raw_mask.colours is None and brightness.min() == brightness.max())
    return Mask(labels, encoding, is_blank, raw_mask.is_oriented)


def _is_opaque_8_bit_png(image: Image.Image, data: bytes) -> bool:
    """Return whether the PNG is 8-bit greyscale or RGB without transparency. Byte 24 of `data` is the bit depth."""
    return image.mode in ("L", "RGB") and data[24] == 8 and not image.has_transparency_data


def _convert_array(pixels: Array) -> MaskValues:
    if pixels.ndim == 2:
        return MaskValues(pixels)
    red, green, blue = cv2.split(pixels)
    return MaskValues(red) if np.array_equal(red, green) and np.array_equal(red, blue) else MaskValues(None, pixels)


def _convert_pillow_image(image: Image.Image, orientation: object) -> MaskValues:
    is_lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")

    def get_oriented_array(source: Image.Image) -> Array:
        array = np.asarray(source)
        return apply_exif_orientation(array.astype(array.dtype.newbyteorder("="), copy=False), orientation)

    if image.mode.startswith(("I", "F")):
        return MaskValues(get_oriented_array(image))
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return MaskValues(get_oriented_array(image.convert("L")), is_lossy=is_lossy)
    rgba = get_oriented_array(image.convert("RGBA"))
    indices = get_oriented_array(image) if image.mode == "P" else None
    red, green, blue, alpha = cv2.split(rgba)
    if alpha.min() < alpha.max() and all(channel.min() == channel.max() for channel in (red, green, blue)):
        return MaskValues(alpha)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return MaskValues(red, is_lossy=is_lossy, alpha=alpha)
    # The indices of a coloured palette are classes. By the PASCAL VOC convention, index 255 is void (unknown).
    void = None if indices is None else indices == 255
    return MaskValues(indices, cv2.merge([red, green, blue]), is_lossy, alpha, void)


def _read_matlab(path: StrPath, max_megapixels: float) -> MaskValues:
    from scipy.io import loadmat, whosmat

    require_file(path)
    try:
        with open(path, "rb") as file:
            # whosmat is as slow as loadmat, so it is skipped if the file is too small to decompress beyond the limit.
            if os.path.getsize(path) * _MAX_DEFLATE_RATIO > max_megapixels * 1e6:
                for _, shape, _ in whosmat(file):
                    check_image_size(math.prod(shape[1:]), shape[0], max_megapixels)
                file.seek(0)
            arrays = {
                name: array for name, array in loadmat(file).items() if np.ndim(array) == 2 and min(array.shape) > 1
            }
        name = next(iter(arrays)) if len(arrays) == 1 else "groundtruth"
        if name not in arrays:
            raise SkinsegError("expected one 2-D variable, or one named groundtruth")
        # MATLAB arrays are column-major.
        columns = arrays[name].T
        return MaskValues(cv2.transpose(columns if columns.dtype == np.uint8 else columns.astype(np.float32)))
    except Exception as error:  # SciPy raises many types on damaged data.
        raise SkinsegError(f"{os.fspath(path)}: not a valid MATLAB mask: {format_error(error)}") from error


class MaskDirectory:
    """The `LabelSource` for the mask files `names` under `path`, which are interpreted with `options`."""

    def __init__(self, path: Path, names: Sequence[str], options: LabelOptions) -> None:
        self.path, self.names, self._options = path, names, options

    def compute_digest(self, name: str) -> str:
        return compute_file_digest(self.path / name)

    def read_mask(self, name: str) -> Mask:
        skin, ignore = self._options.skin, self._options.ignore
        raw_mask = read_mask_values(self.path / name, self._options.max_megapixels)
        if skin != AUTO and not skin.labels and raw_mask.colours is None:
            # Low values may be low scores or full scores on a smaller scale, so the other files determine the scale.
            greys = raw_mask.brightness
            if greys.any() and (file_scale := _infer_scale(greys)) < (255 if greys.dtype == np.uint8 else 65535):
                raw_mask = raw_mask._replace(scale=max(file_scale, self._scales_by_dtype[greys.dtype]))
        return _interpret_mask_values(self.path / name, raw_mask, skin, ignore)

    @cached_property
    def _scales_by_dtype(self) -> dict[np.dtype, int]:
        """The value of white for the greyscale files of each dtype."""
        scales: dict[np.dtype, int] = defaultdict(int)
        for name in self.names:
            raw_mask = read_mask_values(self.path / name, self._options.max_megapixels)
            if raw_mask.colours is None:
                greys = raw_mask.brightness
                scales[greys.dtype] = max(scales[greys.dtype], _infer_scale(greys))
        return scales
