"""The image and video files that are generated from one source."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from skinseg.core.result import Segmentation
from skinseg.exceptions import SkinsegError
from skinseg.inference.inputs import Source
from skinseg.inference.request import OUTPUT_TYPES, BatchRequest, FacesById
from skinseg.inference.tasks import describe_settings
from skinseg.io.image.encoding import encode_jpeg, encode_png
from skinseg.io.overwrite import OutputGuard
from skinseg.io.provenance import read_provenance
from skinseg.models.model import Model

if TYPE_CHECKING:
    from skinseg.io.video.frames import Frame
    from skinseg.io.video.writer import EncoderFrame

# Maps the path of each file to its output type, a key of `OUTPUT_TYPES`.
OutputPaths = Mapping[str, str]


class OutputWriter:
    """Checks, writes and removes the outputs that `request` selects for `source`, whose content has `digest`."""

    def __init__(self, source: Source, digest: str, model: Model, request: BatchRequest) -> None:
        self._digest, self._request, self._settings = digest, request, describe_settings(source, model, request)
        self._guards = {output_type: self._create_guard(output_type) for output_type in request.output_types}

    def _create_guard(self, output_type: str) -> OutputGuard:
        request = self._request
        settings = (
            f"{self._settings} {output_type} {bool(request.faces_path) and OUTPUT_TYPES[output_type].shows_faces}"
        )
        hint = "choose another -o, move it, or use --overwrite"
        return OutputGuard(output_type, [self._digest], settings, request.overwrite, request.is_single_file, hint)

    def find_pending_outputs(self, paths: OutputPaths) -> dict[str, str]:
        """Return the entries of `paths` that are not up to date. Raise SkinsegError if one may not be written."""
        return {
            path: output_type for path, output_type in paths.items() if not self._guards[output_type].check_path(path)
        }

    def find_conflicting_outputs(self, siblings: OutputPaths) -> list[str]:
        """Return the unmodified `siblings` generated from other content. Without `overwrite`, raise SkinsegError."""
        conflicting = []
        for path, output_type in siblings.items():
            provenance = read_provenance(path)
            if provenance and provenance.is_unmodified and provenance.output_type in (output_type, None):
                guard = self._create_guard(output_type)
                if guard.find_missing_inputs(provenance):
                    guard.check_path(path)
                    conflicting.append(path)
        return conflicting

    def write_images(self, paths: OutputPaths, result: Segmentation, faces: FacesById) -> None:
        """Render `result` and `faces` to `paths`. No file is replaced until all are rendered and written."""
        with ExitStack() as stack:
            for path, output_type in paths.items():
                image = OUTPUT_TYPES[output_type].render(result, faces)
                is_jpeg = path.lower().endswith((".jpg", ".jpeg"))
                file = stack.enter_context(self._guards[output_type].open_file(path, "jpg" if is_jpeg else "png"))
                file.write(encode_jpeg(image) if is_jpeg else encode_png(image))
                file.flush()

    @contextmanager
    def open_video(self, path: str, output_type: str) -> Iterator[Callable[["EncoderFrame", "Frame"], None]]:
        """Yield a function that appends a frame to the MP4 file of `output_type` at `path`."""
        from skinseg.io.video.writer import open_mp4_writer

        with self._guards[output_type].open_file(path, "mp4") as file, open_mp4_writer(file.name) as add_frame:
            yield add_frame

    def remove_obsolete_outputs(self, conflicting: Iterable[str], renamed: OutputPaths) -> None:
        """Delete the `conflicting` files, and those of `renamed` that this source's new outputs supersede."""
        for path in conflicting:
            with suppress(FileNotFoundError):
                os.unlink(path)
        for path, output_type in renamed.items():
            self._guards[output_type].remove_file(path)


@contextmanager
def report_retained_outputs(paths: Iterable[str]) -> Iterator[None]:
    """If the block raises SkinsegError and one of `paths` exists, add to the error that this file is retained."""
    try:
        yield
    except SkinsegError as error:
        if path := next(filter(os.path.isfile, paths), None):
            raise SkinsegError(f"{error}; the earlier {path} is kept") from error
        raise
