"""The sources of a batch (files, stdin and frame directories), and finding them from the input paths."""

import hashlib
import io
import os
import posixpath
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from skinseg.exceptions import SkinsegError
from skinseg.inference.request import OUTPUT_TYPES, STDIO_PATH, BatchRequest
from skinseg.io.filesystem import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    compute_file_digest,
    get_suffix,
    list_files,
    require_file,
)
from skinseg.io.image.opening import open_image
from skinseg.io.provenance import read_provenance
from skinseg.io.streams import has_video_signature, peek_stream
from skinseg.io.text_files import decode_text, read_text
from skinseg.reporter import Reporter

if TYPE_CHECKING:
    from skinseg.io.video.frames import Frame


# The header of a larger file is validated before the file is read into memory.
_LARGE_FILE_BYTES = 1 << 26
_MAX_BYTES_PER_PIXEL = 8


class Source(NamedTuple):
    """One input image or video.

    `name` is a relative POSIX path that mirrors the input tree. `fps` is set for a directory of frames, and `stream`
    for stdin.
    """

    path: str
    name: str
    is_video: bool = False
    fps: float | None = None
    stream: BinaryIO | None = None

    @classmethod
    def from_stdin(cls, stdin: BinaryIO, max_megapixels: float) -> "Source":
        """Return the source for `stdin`. An image is buffered immediately, and a video is read lazily.

        Raises SkinsegError if the data is not a video and is too long for an image of `max_megapixels`.
        """
        is_video, stream = peek_stream(stdin)
        if is_video:
            return cls("stdin", "stdin", True, stream=stream)
        buffer = io.BytesIO()
        while block := stream.read(1 << 20):
            buffer.write(block)
            if buffer.tell() > _LARGE_FILE_BYTES + _MAX_BYTES_PER_PIXEL * max_megapixels * 1e6:
                raise SkinsegError("stdin: the data is too long for an image, and is not a supported video stream")
        return cls("stdin", "stdin", stream=buffer)

    def list_files(self) -> list[str]:
        """Return the paths of the files that this source reads, which is none for a stream."""
        if self.fps:
            from skinseg.io.video.frames import list_frames

            return list_frames(self.path)
        return [] if self.stream else [self.path]

    def read_image_bytes(self, max_megapixels: float) -> bytes:
        """Return the encoded image. Raise SkinsegError if it is missing, or is a large file over `max_megapixels`."""
        if self.stream:
            self.stream.seek(0)
            return self.stream.read()
        require_file(self.path)
        if os.path.getsize(self.path) > _LARGE_FILE_BYTES:
            with open_image(self.path, max_megapixels):
                pass
        with open(self.path, "rb", buffering=0) as file:
            return file.read()

    def compute_digest(self) -> str:
        """Return the SHA-256 of the content. A video stream cannot be read twice, so its digest is random."""
        if self.stream:
            return os.urandom(32).hex() if self.is_video else hashlib.sha256(self.read_image_bytes(0)).hexdigest()
        digests = list(map(compute_file_digest, self.list_files()))
        return hashlib.sha256(repr(digests).encode()).hexdigest() if self.fps else digests[0]

    def count_frames(self, max_megapixels: float) -> int:
        """Return the frame count, or 0 for a stream. Raise SkinsegError if truncated or over `max_megapixels`."""
        if self.fps or self.stream:
            return len(self.list_files())
        from skinseg.io.video.reader import count_frames

        return count_frames(self.path, max_megapixels)

    def read_frames(self, max_megapixels: float) -> Iterator["Frame"]:
        """Return an iterator of frames, which raises SkinsegError for one that is damaged or over `max_megapixels`."""
        if self.fps:
            from skinseg.io.video.frames import read_frame_directory

            return read_frame_directory(self.path, self.fps, max_megapixels)
        from skinseg.io.video.reader import read_frames

        return read_frames(self.stream or self.path, max_megapixels, name=self.path)


_UNSUPPORTED_SUFFIXES = frozenset(
    ".arw .cr2 .cr3 .dng .exr .hdr .jp2 .jxl .nef .orf .pef .psd .raf .rw2 .srw "
    ".360 .ari .bik .braw .crm .dav .insv .m3u8 .r3d .swf .wtv .yuv".split()
)
# Video extensions that source code also uses.
_AMBIGUOUS_VIDEO_SUFFIXES = frozenset({".mod", ".mts", ".ts"})
# Audio in video container formats, and the label files that datasets store for each image.
_NON_VIDEO_SUFFIXES = frozenset(".aac .csv .json .m4a .m4b .mat .mka .npy .oga .opus .txt .wma .xml .xmp".split())
_OUTPUT_SUFFIXES = (".mp4", *(output.suffix for output in OUTPUT_TYPES.values()))
_HEADER_BYTES = 512


def read_input_list(list_file: str) -> list[str]:
    """Return the paths in `list_file`, one on each line; `-` is stdin. Raise SkinsegError if it has none."""
    text = decode_text(sys.stdin.buffer.read(), "stdin") if list_file == STDIO_PATH else read_text(list_file)
    paths = []
    for line in re.split("[\r\n\0]", text):
        # Spreadsheets and Windows Explorer's "Copy as path" enclose a path in quotes.
        path = line.strip()
        path = path[1:-1].replace('""', '"') if path.startswith('"') and path.endswith('"') else path
        if path:
            paths.append(line if path != line and os.path.lexists(line) else path)
    if not paths:
        raise SkinsegError(f"{list_file}: the list file has no paths")
    return paths


def find_sources(
    paths: Sequence[str], request: BatchRequest, on_error: Callable[[SkinsegError], None], reporter: Reporter
) -> list[Source]:
    """Return the sources in `paths`, excluding earlier outputs and the output directory of `request`.

    Names are relative to their input directory, and include its name if there are several. With a list file, they are
    relative to the common ancestor of all inputs. A missing or unreadable path is passed to `on_error`, and skipped
    files are reported to `reporter`.
    """
    output_directory = request.output_directory
    # On a rerun, the wildcard in `segment * -o masks` also matches the output directory.
    directories = {path: os.path.realpath(path) for path in paths if os.path.isdir(path)}
    real_output_directory = os.path.realpath(output_directory) if output_directory else ""
    input_paths = [path for path in paths if directories.get(path) != real_output_directory]
    if 0 < len(input_paths) < len(paths):
        reporter.report_warning(f"skipped the output directory {output_directory}")
        paths = input_paths
    has_multiple_directories = len({directories[path] for path in paths if path in directories}) > 1
    sources_by_path: dict[str, Source] = {}
    unsupported_paths: list[str] = []
    for path in paths:
        name, new_sources = os.path.basename(os.path.abspath(path)), []
        if not os.path.lexists(path):
            on_error(SkinsegError(f"{path}: no such file or directory"))
        elif path not in directories:
            if (suffix := get_suffix(name)) in _UNSUPPORTED_SUFFIXES:
                unsupported_paths.append(path)
            else:
                is_video = suffix in VIDEO_SUFFIXES or (suffix not in IMAGE_SUFFIXES and _contains_video(path))
                new_sources = [Source(path, name, is_video)]
        elif request.fps:
            new_sources = [Source(path, name, True, request.fps)]
        else:
            files = list_files(path, None, excluded=output_directory, on_error=on_error)
            for file in files:
                source = Source(
                    os.path.join(path, file), f"{name}/{file}" if has_multiple_directories and name else file
                )
                if (suffix := get_suffix(file)) in IMAGE_SUFFIXES:
                    new_sources.append(source)
                elif suffix in VIDEO_SUFFIXES:
                    if not (suffix in _AMBIGUOUS_VIDEO_SUFFIXES and _is_text(_read_header(source.path))):
                        new_sources.append(source._replace(is_video=True))
                elif suffix in _UNSUPPORTED_SUFFIXES or (
                    suffix not in _NON_VIDEO_SUFFIXES and _contains_video(source.path)
                ):
                    unsupported_paths.append(source.path)
        for source in new_sources:
            sources_by_path.setdefault(os.path.abspath(source.path), source)
    sources = [source for source in sources_by_path.values() if not _is_output(source.path)]
    if len(sources) < len(sources_by_path):
        reporter.report_warning(f"skipped {len(sources_by_path) - len(sources)} earlier outputs of skinseg")
    for suffix, count in Counter(map(get_suffix, unsupported_paths)).items():
        example = next(path for path in unsupported_paths if get_suffix(path) == suffix)
        reason = "in an unsupported format" if suffix in _UNSUPPORTED_SUFFIXES else "that may be video"
        hint = "convert them first" if suffix in _UNSUPPORTED_SUFFIXES else "pass their paths to read them"
        reporter.report_warning(f"skipped {count} files {reason}, such as {example}; {hint}")
    return _qualify_names(sources, qualify_all=bool(request.list_file))


def _is_output(path: str) -> bool:
    provenance = read_provenance(path) if path.endswith(_OUTPUT_SUFFIXES) else None
    return bool(provenance and provenance.is_unmodified)


def _read_header(path: str) -> bytes:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            return file.read(_HEADER_BYTES)
    return b""


def _is_text(header: bytes) -> bool:
    return bool(header) and b"\0" not in header and b"\xff" not in header


def _contains_video(path: str) -> bool:
    # The signature of MPEG-TS is the single byte "G", with which a text file may also start.
    return has_video_signature(header := _read_header(path)) and not (header.startswith(b"G") and _is_text(header))


def _qualify_names(sources: list[Source], *, qualify_all: bool) -> list[Source]:
    """Prefix duplicate names (day1/a.jpg and day2/a.jpg) with their directories; with `qualify_all`, every name."""
    name_counts = Counter(source.name for source in sources)
    posix_paths = {
        source: _get_posix_path(source.path) for source in sources if qualify_all or name_counts[source.name] > 1
    }
    if not posix_paths:
        return sources
    common_directory = posixpath.commonpath(list(set(map(posixpath.dirname, posix_paths.values()))))
    return [
        source._replace(name=posix_paths[source][len(common_directory) :].lstrip("/"))
        if source in posix_paths
        else source
        for source in sources
    ]


def _get_posix_path(path: str) -> str:
    """Return the absolute POSIX path, with any drive as its first component, so that drives share a root."""
    drive, rest = os.path.splitdrive(os.path.abspath(path))
    return "/" + (drive.replace(":", "").replace("?", "") + rest).replace(os.sep, "/").lstrip("/")
