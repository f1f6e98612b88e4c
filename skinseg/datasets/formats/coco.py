"""Labels in one COCO file: polygons, and compressed or uncompressed run-length encodings."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from skinseg._typing import Array
from skinseg.core.labels import Labels
from skinseg.datasets.formats.annotations import (
    convert_parse_errors,
    decode_run_lengths,
    load_labels,
    parse_shape,
    rasterise_polygon,
)
from skinseg.datasets.label_source import (
    LabelOptions,
    Mask,
    create_multiple_classes_error,
    normalise_class_name,
    select_classes,
)
from skinseg.datasets.label_spec import AUTO
from skinseg.exceptions import SkinsegError
from skinseg.io.artifacts import compute_json_digest

_FORMAT_NAME = "a COCO file"


class _Annotation(NamedTuple):
    category: str
    segmentation: Any
    bbox: Any

    @property
    def has_segmentation(self) -> bool:
        """Whether the annotation has a segmentation."""
        return bool(self.segmentation) and any(self.segmentation)

    @property
    def is_box_only(self) -> bool:
        """Whether the annotation describes only a bounding box."""
        return not self.has_segmentation and bool(self.bbox) and min(self.bbox[2:]) > 0


class CocoFile:
    """The `LabelSource` for the COCO file at `path`. An image without annotations has no skin.

    Raises SkinsegError if the file is malformed, or if `options` selects no valid skin class.
    """

    def __init__(self, path: Path, options: LabelOptions) -> None:
        self.path, self._options = path, options
        content = load_labels(path, _FORMAT_NAME)
        if "shapes" in content:
            raise SkinsegError(f"{path}: a labelme file, which labels one image; set masks to its directory")
        with convert_parse_errors(_FORMAT_NAME, path):
            self._images = {image["file_name"].replace("\\", "/"): image for image in content["images"]}
            if len({str(image["id"]) for image in self._images.values()}) < len(content["images"]):
                raise SkinsegError("two of its images have the same file_name or id; keep one of each")
            categories = {
                int(category["id"]): normalise_class_name(category["name"]) for category in content["categories"]
            }
            self._annotations: dict[str, list[_Annotation]] = defaultdict(list)
            for entry in content["annotations"]:
                category = categories[int(entry["category_id"])]
                annotation = _Annotation(category, entry.get("segmentation"), entry.get("bbox"))
                self._annotations[str(entry["image_id"])].append(annotation)
            annotations = [annotation for group in self._annotations.values() for annotation in group]
            segmented_classes = {annotation.category for annotation in annotations if annotation.has_segmentation}
            box_only_classes = {annotation.category for annotation in annotations if annotation.is_box_only}
            # Exports may declare categories that no annotation uses.
            used_classes = (segmented_classes or box_only_classes) | ({"skin"} & set(categories.values()))
            # `segment --faces` exports face annotations that overlap the skin annotation.
            self._has_nested_faces = options.skin == AUTO and not options.ignore and used_classes == {"skin", "face"}
            if self._has_nested_faces:
                used_classes = {"skin"}
            class_names = used_classes if options.skin == AUTO else categories.values()
            self._classes = select_classes(class_names, options, categories)
            if self._classes.skin & box_only_classes and not self._classes.skin & segmented_classes:
                raise SkinsegError(
                    "its skin annotations are bounding boxes without a segmentation; draw polygons or masks"
                )
        self._is_generated = "skinseg" in str(content.get("info"))
        self.names = sorted(self._images)

    def _get_entries(self, name: str) -> tuple[dict[str, Any], list[_Annotation]]:
        if name not in self._images:
            raise SkinsegError(f"{self.path}: it lists no image {name}")
        return self._images[name], self._annotations.get(str(self._images[name]["id"]), [])

    def _get_boxes(self, annotations: list[_Annotation], classes: Collection[str]) -> list[Any]:
        return [entry.bbox for entry in annotations if entry.category in classes and entry.is_box_only]

    def compute_digest(self, name: str) -> str:
        image, annotations = self._get_entries(name)
        regions = [(annotation.category, annotation.segmentation) for annotation in annotations]
        boxes = self._get_boxes(annotations, self._classes.skin | self._classes.ignore)
        return compute_json_digest([image.get("height"), image.get("width"), regions or None, *boxes])

    def read_mask(self, name: str) -> Mask:
        image, annotations = self._get_entries(name)

        def rasterise_classes(classes: Collection[str]) -> Array:
            union = np.zeros(shape, bool)
            for annotation in annotations:
                if annotation.category in classes and annotation.has_segmentation:
                    union |= _rasterise_segmentation(annotation.segmentation, shape)
            return union

        with convert_parse_errors(_FORMAT_NAME, f"{self.path}: {name}"):
            shape = parse_shape(image["height"], image["width"], self._options.max_megapixels)
            skin, unknown = rasterise_classes(self._classes.skin), rasterise_classes(self._classes.ignore)
            if self._has_nested_faces and not self._is_generated:
                faces = rasterise_classes({"face"})
                if np.count_nonzero(faces & ~skin) > np.count_nonzero(faces & skin):
                    raise create_multiple_classes_error({"skin", "face"}, self._options.skin)
            for box in self._get_boxes(annotations, self._classes.ignore):
                unknown |= _rasterise_box(box, shape)
            # A bounding box does not identify its skin pixels, so those outside any segmentation are unknown.
            for box in (skin_boxes := self._get_boxes(annotations, self._classes.skin)):
                unknown |= _rasterise_box(box, shape) & ~skin
        warning = f"{self.path}: {name}: a skin annotation has only a bounding box, whose pixels are excluded"
        return Mask(
            Labels.from_masks(skin, unknown),
            self._classes.encoding,
            is_blank=not any(annotation.has_segmentation for annotation in annotations),
            is_oriented=self._is_generated,
            warnings=(warning,) if skin_boxes else (),
        )


def _rasterise_box(bbox: Any, shape: tuple[int, int]) -> Array:
    x, y, width, height = bbox
    return rasterise_polygon([x, y, x + width, y, x + width, y + height, x, y + height], shape)


def _rasterise_segmentation(segmentation: Any, shape: tuple[int, int]) -> Array:
    if isinstance(segmentation, dict):
        if tuple(segmentation.get("size", shape)) != shape:
            raise ValueError(f"a mask's size is {segmentation['size']}, but its image's height and width are {shape}")
        return decode_run_lengths(segmentation["counts"], shape)
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return np.logical_or.reduce([rasterise_polygon(polygon, shape) for polygon in polygons])
