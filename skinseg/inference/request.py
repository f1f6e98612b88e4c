"""The output types and the request of a batch. `--help` reads this module, so it imports no array library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from skinseg.core.options import Options

if TYPE_CHECKING:
    from skinseg._typing import Array
    from skinseg.core.faces import Face
    from skinseg.core.result import Segmentation


# Maps face IDs to faces. It is empty unless faces were requested.
FacesById = Mapping[int, "Face"]


class OutputType(NamedTuple):
    """The file suffix and renderer of an output. For a video, a JPEG type is written as one MP4 file.

    `needs_colours` is whether `render` reads the full-resolution image, and `shows_faces` whether it draws the faces.
    """

    suffix: str
    description: str
    render: Callable[["Segmentation", FacesById], "Array"]
    supports_feather: bool = False
    needs_colours: bool = True
    shows_faces: bool = False

    @property
    def is_lossy(self) -> bool:
        """Whether the output is compressed lossily."""
        return self.suffix.endswith(".jpg")


def _render_overlay(result: "Segmentation", faces: FacesById) -> "Array":
    from skinseg.core.visualisation import render_overlay

    return render_overlay(result.image_data.colours, result.mask, faces)


def _render_cutout(result: "Segmentation", _faces: FacesById) -> "Array":
    from skinseg.core.visualisation import render_cutout

    return render_cutout(result.image_data.colours, result.mask, result.options.feather)


OUTPUT_TYPES = {
    "mask": OutputType(
        ".png", "The mask is white on skin and black elsewhere.", lambda result, _: result.mask, needs_colours=False
    ),
    "overlay": OutputType(
        ".overlay.jpg", "The overlay is the image with its skin tinted.", _render_overlay, shows_faces=True
    ),
    "cutout": OutputType(
        ".cutout.png", "The cutout is the skin on a transparent background.", _render_cutout, supports_feather=True
    ),
    "matte": OutputType(
        ".matte.png",
        "The matte is a soft-edged mask for retouching.",
        lambda result, _: result.matte_levels,
        supports_feather=True,
    ),
    "score": OutputType(
        ".score.png",
        "The score shows how skin-like each pixel is.",
        lambda result, _: result.levels,
        needs_colours=False,
    ),
}


# The path that means stdin as an input, and stdout as an output.
STDIO_PATH = "-"


@dataclass(frozen=True)
class BatchRequest:
    """The settings of a batch.

    `output_types` are keys of `OUTPUT_TYPES`. `output_path` is a directory or, with `is_single_file`, the only output
    file. With `fps`, each input directory is read as a video. `list_file` is the file that listed the inputs, if any.
    """

    options: Options
    output_types: tuple[str, ...]
    output_path: str | None
    is_single_file: bool
    stats_path: str | None
    faces_path: str | None
    coco_path: str | None
    smooth: bool
    fps: float | None
    overwrite: bool
    max_megapixels: float
    list_file: str | None = None

    @property
    def output_directory(self) -> str | None:
        """The directory of the output files, or None for a single output file."""
        return None if self.is_single_file else self.output_path

    @property
    def table_paths(self) -> dict[str, str]:
        """The paths of the requested tables, by table type."""
        paths = {"stats": self.stats_path, "faces": self.faces_path, "coco": self.coco_path}
        return {table_type: path for table_type, path in paths.items() if path}
