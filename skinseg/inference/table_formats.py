"""The content of the tables: a CSV row for each image or frame, a CSV row for each face, and COCO JSON.

Workers serialize records that do not depend on the source's name or position, so that a rerun can reuse them.
"""

import csv
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import compute_bounding_box
from skinseg.core.measurements import Measurements, measure_patch
from skinseg.core.options import Box
from skinseg.core.result import Segmentation
from skinseg.inference.request import BatchRequest, FacesById
from skinseg.inference.tasks import Record

if TYPE_CHECKING:
    from skinseg.io.video.frames import Frame


class RunLengthEncoding(NamedTuple):
    """A COCO RLE. `counts` are column-major and start with a non-skin run. `box` is x, y, width, height."""

    shape: tuple[int, ...]
    counts: list[int]
    area: int
    box: list[int]


def encode_run_lengths(mask: Array, patch: Box | None = None, shape: tuple[int, ...] = ()) -> RunLengthEncoding:
    """Return the RLE of `mask`. With `patch`, `mask` covers that box of an otherwise empty image of `shape`."""
    (height, width), (left, top) = shape or mask.shape, patch[:2] if patch else (0, 0)
    if not (box := compute_bounding_box(mask)).area:
        return RunLengthEncoding((height, width), [height * width], 0, list(box))
    columns = cv2.copyMakeBorder(cv2.transpose(mask[box.slices].view(np.uint8)), 0, 0, 1, 1, cv2.BORDER_CONSTANT)
    box = box.translate(left, top)
    x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), box.height + 1)
    # A run that continues from one column into the next gives the same offset twice, which is not a transition.
    offsets, occurrences = np.unique((x + box.x) * height + y + box.y, return_counts=True)
    counts = np.diff(
        offsets[(occurrences == 1) & (offsets < height * width)], prepend=0, append=height * width
    ).tolist()
    return RunLengthEncoding((height, width), counts, sum(counts[1::2]), list(box))


# Takes the name of a source and one JSON line of its records.
RowWriter = Callable[[str, bytes], None]
_COLUMNS = {"stats": Measurements._fields, "faces": ("face", *Box._fields, *Measurements._fields)}
_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def create_record(
    frame: "Frame | None", colours: Array, result: Segmentation | None, faces: FacesById, request: BatchRequest
) -> Record:
    """Return a JSON line for each table of `request`, describing `result` and `faces` in the image `colours`.

    `frame` is None for a still image. `result` may be None if only the faces table is requested.
    """
    pixel_count = colours.size // 3
    content: dict[str, Any] = {}
    if result and request.stats_path:
        content["stats"] = [measure_patch(colours, result.mask, pixel_count)]
    if request.faces_path:
        content["faces"] = [
            (face_id, *face.box, *measure_patch(colours[face.patch_box.slices], face.skin, pixel_count))
            for face_id, face in faces.items()
        ]
    if result and request.coco_path:
        shape = result.mask.shape  # `colours` may be a reduced decode.
        annotations = [_format_annotation(1, encode_run_lengths(result.mask))]
        for face_id, face in faces.items():
            encoding = encode_run_lengths(face.skin, face.patch_box, shape)
            annotations.append(_format_annotation(2, encoding, attributes={"face": face_id}))
        content["coco"] = shape, list(filter(None, annotations))
    position = (frame.number, frame.time) if frame else (None, None)
    return {table_type: f"{_encode_json([*position, value])}\n".encode() for table_type, value in content.items()}


def _format_annotation(category_id: int, encoding: RunLengthEncoding, **fields: object) -> str | None:
    """Return a COCO annotation of `encoding` without ids. `iscrowd` is 0, since trainers and COCOeval skip crowds."""
    if not encoding.area:
        return None
    geometry = {
        "area": encoding.area,
        "bbox": encoding.box,
        "segmentation": {"size": encoding.shape, "counts": encoding.counts},
    }
    return _encode_json({"category_id": category_id, "iscrowd": 0, **fields, **geometry})


def open_table_writer(table_type: str, file: BinaryIO, request: BatchRequest) -> AbstractContextManager[RowWriter]:
    """Return a context manager that yields the row writer of a "stats", "faces" or "coco" `table_type`.

    Nothing is written to `file` before the first record. `request` determines the COCO categories.
    """
    if table_type == "coco":
        return _open_coco_writer(file, ["skin", "face"] if request.faces_path else ["skin"])
    return _open_csv_writer(file, _COLUMNS[table_type])


@contextmanager
def _open_csv_writer(file: BinaryIO, columns: Sequence[str]) -> Iterator[RowWriter]:
    text = io.StringIO()
    # The name is always quoted, since spreadsheets in some locales also split at semicolons.
    name_writer, cell_writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator=""), csv.writer(text)
    cell_writer.writerow(["source", "frame", "timestamp", *columns])

    def write_rows(name: str, line: bytes) -> None:
        frame_index, timestamp, rows = json.loads(line)
        is_formula = name.lstrip().startswith(("=", "+", "-", "@"))
        for row in rows:
            name_writer.writerow([f"'{name}" if is_formula else name])
            text.write(",")
            cell_writer.writerow([frame_index, timestamp, *row])
        file.write(text.getvalue().encode(errors="backslashreplace"))
        text.seek(0)
        text.truncate()

    yield write_rows


@contextmanager
def _open_coco_writer(file: BinaryIO, category_names: Sequence[str]) -> Iterator[RowWriter]:
    categories = [{"id": index, "name": name, "supercategory": ""} for index, name in enumerate(category_names, 1)]
    header = (
        '{"info": {"description": "Skin masks, model-labelled by skinseg"}, "licenses": [],\n'
        f'"categories": {json.dumps(categories)},\n"images": [\n'
    )
    image_id = annotation_id = 0

    def write_image(name: str, line: bytes) -> None:
        nonlocal image_id, annotation_id
        frame_index, _, ((height, width), annotations) = json.loads(line)
        image_id += 1
        file_name = name if frame_index is None else f"{name}/frame_{frame_index:06d}.png"
        image = {"id": image_id, "file_name": file_name, "width": width, "height": height}
        file.write(((",\n" if image_id > 1 else header) + json.dumps(image)).encode())
        for annotation in annotations:
            annotation_id += 1
            separator = "," if annotation_id > 1 else ""
            spool.write(f'{separator}\n{{"id":{annotation_id},"image_id":{image_id},{annotation[1:]}'.encode())

    with tempfile.TemporaryFile() as spool:
        try:
            yield write_image
        finally:  # On stdout, an interrupted batch still gives valid JSON.
            if image_id:
                file.write(b'\n],\n"annotations": [')
                spool.seek(0)
                shutil.copyfileobj(spool, file)
                file.write(b"\n]}\n")
