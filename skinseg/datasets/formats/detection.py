"""Detecting the format of a set of labels, and the directory layouts of PASCAL VOC and Label Studio exports."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from skinseg.datasets.formats.annotations import convert_parse_errors
from skinseg.datasets.formats.mask_files import MaskDirectory
from skinseg.datasets.label_source import LabelOptions, LabelSource, normalise_class_name, select_classes
from skinseg.datasets.label_spec import LabelSpec
from skinseg.datasets.name_matching import has_file_suffix
from skinseg.datasets.pairing import get_pairing_stem, has_mask_affix
from skinseg.exceptions import SkinsegError, format_examples, prefix_errors
from skinseg.io.filesystem import MASK_SUFFIXES, get_suffix, list_files
from skinseg.io.text_files import read_text

# The subdirectory of class masks in the PASCAL VOC layout.
_CLASS_DIRECTORY = "SegmentationClass"
_LABEL_STUDIO_MASK_NAME = re.compile(
    r"task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-[^-]*-[^-]+-(?P<label>.+)-\d+\.png"
)


def open_labels(path: Path, options: LabelOptions, image_directory: Path, pattern: str | None) -> LabelSource:
    """Return the label source at `path`: a COCO file, or a directory of masks, labelme files or one COCO file.

    An `image_directory` inside `path` is skipped. A mask `pattern` without a `.json` extension gives mask files
    priority. Raises SkinsegError for several COCO files, or for annotations that cannot be read with `options`.
    """
    if not path.is_dir():
        return _open_coco(path, options)
    files = list(list_files(path, MASK_SUFFIXES | {".json"}, excluded=image_directory))
    raster_files = [name for name in files if get_suffix(name) != ".json"]
    json_files = [name for name in files if get_suffix(name) == ".json"]
    if pattern and raster_files and get_suffix(pattern) != ".json":
        json_files = []
    # Tools often save their JSON files in the image directory, where only files with a mask affix are masks.
    is_image_directory = os.path.samefile(path, image_directory)
    candidates = [name for name in raster_files if has_mask_affix(name)] if is_image_directory else raster_files
    coco_files, labelme_files = _classify_json_files(path, json_files)
    labelme_stems = set(map(get_pairing_stem, labelme_files))
    masks = [name for name in candidates if not _is_image_copy(name, image_directory)]
    if labelme_files and labelme_stems.isdisjoint(map(get_pairing_stem, masks)):
        from skinseg.datasets.formats.labelme import LabelmeDirectory

        return LabelmeDirectory(path, labelme_files, options)
    if coco_files and not masks:
        if len(coco_files) > 1:
            raise SkinsegError(
                f"{path} contains several COCO files ({format_examples(coco_files)}); give the path of one"
            )
        return _open_coco(path / coco_files[0], options)
    return MaskDirectory(path, raster_files, options)


def _open_coco(path: Path, options: LabelOptions) -> LabelSource:
    from skinseg.datasets.formats.coco import CocoFile

    return CocoFile(path, options)


def _is_image_copy(name: str, image_directory: Path) -> bool:
    """Return whether `name` is a JPEG that also exists in `image_directory`. Exports often include such copies."""
    is_jpeg = get_suffix(name) in (".jpg", ".jpeg")
    return is_jpeg and any((image_directory / path).exists() for path in (name, posixpath.basename(name)))


def _classify_json_files(directory: Path, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the COCO files and the labelme files among `names`, identified by their distinctive keys."""
    coco_files, labelme_files = [], []
    for name in names:
        # An unreadable file may be unrelated to the labels.
        with suppress(SkinsegError):
            content = read_text(directory / name)
            if '"shapes"' in content and '"categories"' not in content:
                labelme_files.append(name)
            elif '"annotations"' in content and '"images"' in content and content.lstrip().startswith("{"):
                coco_files.append(name)
    return coco_files, labelme_files


def get_class_mask_pattern(directory: Path) -> str | None:
    """Return the mask pattern that excludes the instance masks, if `directory` has the VOC layout."""
    return f"{_CLASS_DIRECTORY}/*" if (directory / _CLASS_DIRECTORY).is_dir() else None


def apply_label_map(directory: Path, options: LabelOptions) -> LabelOptions:
    """Return `options` with class names replaced by their colours, if `directory` has a `labelmap.txt`.

    Raises SkinsegError if that file is malformed or lacks one of the classes.
    """
    path = (directory.parent if directory.name == _CLASS_DIRECTORY else directory) / "labelmap.txt"
    if not path.is_file():
        return options

    def convert_names(spec: LabelSpec) -> LabelSpec:
        if not spec.names:
            return spec
        rows = [line.split(":") for line in read_text(path).splitlines() if line.strip() and not line.startswith("#")]
        with prefix_errors(path):
            try:
                colours = {normalise_class_name(name): tuple(bytes(map(int, rgb.split(",")))) for name, rgb, *_ in rows}
            except ValueError as error:
                raise SkinsegError("expected lines such as skin:250,50,83::") from error
            names = select_classes(colours, LabelOptions(spec)).skin
        return LabelSpec(colours=tuple(colours[name] for name in sorted(names)), setting=spec.setting)

    return options._replace(skin=convert_names(options.skin), ignore=options.ignore and convert_names(options.ignore))


def parse_label_studio_name(path: str) -> re.Match[str] | None:
    """Return the groups `task`, `annotation` and `label` if `path` is a Label Studio mask, and otherwise None."""
    return _LABEL_STUDIO_MASK_NAME.fullmatch(posixpath.basename(path))


def group_masks_by_image(directory: Path, mask_names: Sequence[str]) -> dict[str, list[str]]:
    """Return the exported masks among `mask_names`, by the image name that a JSON export in `directory` gives.

    Raises SkinsegError if no export lists a task, or if an image has several annotations.
    """
    image_names = _read_image_names(directory)
    masks: dict[str, list[str]] = defaultdict(list)
    annotations: dict[str, str] = {}
    for name in mask_names:
        if not (fields := parse_label_studio_name(name)):
            continue
        if (image := image_names.get(fields["task"])) is None:
            raise SkinsegError(
                f"{directory / name}: {fields['task']} is a Label Studio task id, not an image name; export the "
                f"project as JSON too, and save that file in {directory}"
            )
        if annotations.setdefault(image, fields["annotation"]) != fields["annotation"]:
            raise SkinsegError(f"{directory}: {masks[image][0]} and {name} are two annotations of one image; keep one")
        masks[image].append(name)
    return masks


def _read_image_names(directory: Path) -> dict[str, str]:
    """Return the image name of each task id, from the JSON and JSON-MIN exports in `directory`."""
    image_names: dict[str, str] = {}
    for name in list_files(directory, {".json"}):
        text = read_text(directory / name)
        with convert_parse_errors("a Label Studio export", directory / name):
            for task in tasks if isinstance(tasks := json.loads(text), list) else []:
                if (image := _find_image_name(task)) and image_names.setdefault(str(task["id"]), image) != image:
                    raise SkinsegError(f"another export assigns a different image to task {task['id']}; keep one")
    return image_names


def _find_image_name(task: dict[str, Any]) -> str | None:
    """Return the image path in `task`, or None. Its key varies by project, and it may be a `?d=PATH` URL query."""
    fields = task.get("data", task)
    for url in [fields["image"]] if "image" in fields else fields.values():
        if isinstance(url, str) and has_file_suffix(path := unquote(url.split("?d=")[-1].partition("?")[0])):
            return path
    return None
