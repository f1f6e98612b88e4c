"""Labels in a directory of labelme files, one for each image."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from skinseg._typing import Array
from skinseg.core.labels import Labels
from skinseg.datasets.formats.annotations import convert_parse_errors, load_labels, parse_shape, parse_vertices
from skinseg.datasets.label_source import LabelOptions, Mask, normalise_class_name, select_classes
from skinseg.exceptions import SkinsegError, prefix_errors
from skinseg.io.filesystem import compute_file_digest
from skinseg.io.image.opening import open_image

_FORMAT_NAME = "a labelme file"
_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
# Pixel values on the canvas.
_NON_SKIN = 0
_SKIN = 1
_UNKNOWN = 2


class LabelmeDirectory:
    """The `LabelSource` for the labelme files `names` under `path`, with the classes that `options` selects.

    As in labelme's export, Pillow rasterises each shape including its outline, and later shapes overwrite earlier ones.
    """

    def __init__(self, path: Path, names: Sequence[str], options: LabelOptions) -> None:
        self.path, self.names, self._options = path, names, options
        class_names = set()
        for name in names:
            content = load_labels(path / name, _FORMAT_NAME)
            with convert_parse_errors(_FORMAT_NAME, path / name):
                class_names |= {normalise_class_name(region["label"]) for region in _get_regions(content)}
        with prefix_errors(path):
            self._classes = select_classes(class_names, options)

    def compute_digest(self, name: str) -> str:
        return compute_file_digest(self.path / name)

    def read_mask(self, name: str) -> Mask:
        content = load_labels(self.path / name, _FORMAT_NAME)
        values = dict.fromkeys(self._classes.skin, _SKIN) | dict.fromkeys(self._classes.ignore, _UNKNOWN)
        with convert_parse_errors(_FORMAT_NAME, self.path / name):
            shape = parse_shape(content["imageHeight"], content["imageWidth"], self._options.max_megapixels)
            canvas = Image.new("L", shape[::-1], _NON_SKIN)
            for region in _get_regions(content):
                value = values.get(normalise_class_name(region["label"]), _NON_SKIN)
                self._draw_region(canvas, region, parse_vertices(region["points"], shape), value)
        labels = Labels.from_masks(np.asarray(canvas) == _SKIN, np.asarray(canvas) == _UNKNOWN)
        # labelme applies an image's EXIF orientation before it displays it.
        return Mask(labels, self._classes.encoding, is_blank=not content["shapes"], is_oriented=True)

    def _draw_region(self, canvas: Image.Image, region: dict[str, Any], points: Array, value: int) -> None:
        shape_type, draw = region.get("shape_type") or "polygon", ImageDraw.Draw(canvas)
        if shape_type == "mask":
            png = base64.b64decode(region["mask"])
            with open_image(png, self._options.max_megapixels, "a shape's mask") as (patch, _):
                mask = Image.fromarray(np.asarray(patch.convert("L")) > 0)
            canvas.paste(value, (int(points[0, 0]), int(points[0, 1])), mask)
        elif shape_type == "circle":
            radius = math.dist(*points)
            draw.ellipse([*points[0] - radius, *points[0] + radius], value)
        elif shape_type == "rectangle" and len(points) == 2:
            draw.rectangle([*points.min(axis=0), *points.max(axis=0)], value)
        elif shape_type not in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
            raise SkinsegError(f"a shape has the unsupported type '{shape_type}'; draw it as a polygon")
        elif len(points) > 2:
            draw.polygon(points.ravel().tolist(), value)


def _get_regions(content: dict[str, Any]) -> list[dict[str, Any]]:
    return [region for region in content["shapes"] if region.get("shape_type") not in _TYPES_WITHOUT_AREA]
