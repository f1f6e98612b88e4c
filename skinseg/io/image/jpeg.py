"""Strict JPEG decoding. Pillow alone would fill in lost pixels, and libjpeg reports only its first warning."""

import io
import re
from collections.abc import Iterator

import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from skinseg._typing import Array

SIGNATURE = b"\xff\xd8"
# Complete files from real cameras raise other warnings, such as for a few stray bytes.
_DATA_LOSS_WARNINGS = re.compile(r"premature end|bad \w+ code|instead of RST|\d{3,} extraneous", re.IGNORECASE)
_SEGMENT_START = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_RESTART_MARKER = re.compile(rb"(\xff[\xd0-\xd7])")
_FRAME_MARKERS = b"\xc0\xc1\xc2\xc3\xc9\xca"
_PROGRESSIVE_MARKERS = b"\xc2\xca"
_SCAN_MARKER = 0xDA
_EOI = b"\xff\xd9"  # The end-of-image marker.
_ZERO_RUN = bytes(256)
# The code lengths of table K.5 of ITU-T T.81. With it, zeros encode noise; with an optimised table, maybe a flat area.
_STANDARD_AC_TABLE = bytes.fromhex("0002010303020403050504040000017d")


def decode_jpeg(data: bytes, mode: str, size: tuple[int, int]) -> "Array | Image.Image":
    """Decode the JPEG file `data`, in Pillow's `mode`, to samples at `size`: its full size divided by 1, 2, 4 or 8.

    For a CMYK file or a complete but non-conforming one, return a full-size PIL image instead. Raises ValueError if
    pixel data is missing.
    """
    try:
        samples = simplejpeg.decode_jpeg(data, "GRAY" if mode == "L" else mode, min_width=size[0], min_height=size[1])
    except ValueError:
        samples = None
    if samples is None or _has_zero_run_in_scans(data):
        _check_complete(data, mode, has_warning=samples is None)
    if samples is None or mode == "CMYK":
        return JpegImageFile(io.BytesIO(data + _EOI))
    return samples[..., 0] if mode == "L" else samples


def find_precision_offset(data: bytes) -> int | None:
    """Return the offset of the frame header's bits per sample, or None if `data` has no such field."""
    offset = next((start + 4 for marker, start, _ in _find_segments(data) if marker in _FRAME_MARKERS), len(data))
    return offset if offset < len(data) else None


def _has_zero_run_in_scans(data: bytes) -> bool:
    """Return whether a scan in `data` has a zero run. Zeros are valid entropy code, so libjpeg may not warn."""
    if _ZERO_RUN not in data:
        return False
    scan_start = next(start for marker, start, _ in _find_segments(data) if marker == _SCAN_MARKER)
    run_start = data.find(_ZERO_RUN, scan_start)
    return run_start >= 0 and data.find(_EOI, scan_start, run_start) < 0


def _check_complete(data: bytes, mode: str, *, has_warning: bool) -> None:
    """Raise ValueError if pixel data is missing from `data`. `has_warning` is whether strict decoding failed."""
    normalised, scans = _normalise_segments(data)
    has_zero_run = any(_ZERO_RUN in scan for scan in scans)
    if has_zero_run and len(scans) == 1 and _STANDARD_AC_TABLE in normalised:
        raise ValueError("part of it is filled with zeros")
    if not has_warning:
        return
    try:
        simplejpeg.decode_jpeg(normalised + _EOI, "CMYK" if mode == "CMYK" else "GRAY")
    except ValueError as warning:
        if has_zero_run or _DATA_LOSS_WARNINGS.search(str(warning)):
            raise
        # This warning may hide another. Appended bytes change the image only if some were missing.
        original, extended = (JpegImageFile(io.BytesIO(normalised + tail + _EOI)) for tail in (b"", b"\x55" * 64))
        if original.tobytes() != extended.tobytes():
            raise ValueError("its end is missing") from warning


def _normalise_segments(data: bytes) -> tuple[bytes, list[bytes]]:
    """Return `data` without metadata, padding or end marker, and those of its scans that hold AC coefficients."""
    segments = list(_find_segments(data))
    parts, scans = [SIGNATURE], []
    is_progressive, missing_coefficients = False, 0
    next_starts = [start for _, start, _ in segments[1:]] + [None]
    for (marker, start, end), next_start in zip(segments, next_starts, strict=True):
        segment = data[start:end]
        if marker in _FRAME_MARKERS:
            is_progressive, missing_coefficients = marker in _PROGRESSIVE_MARKERS, 64 * segment[9]
        if marker == _SCAN_MARKER:
            # Some phones leave the last three fields, which only progressive files use, at zero.
            segment = segment if is_progressive else segment[:-3] + b"\x00\x3f\x00"
            first_coefficient, last_coefficient, approximation = segment[-3:]
            missing_coefficients -= 0 if approximation & 15 else segment[4] * (last_coefficient - first_coefficient + 1)
            if last_coefficient:
                scans.append(b"".join(map(_strip_padding, _RESTART_MARKER.split(data[end:next_start]))))
            # A scan of DC coefficients alone codes every flat area as zeros.
            parts += [segment, scans[-1] if last_coefficient else data[end:next_start]]
        elif marker < _EOI[1] or _SCAN_MARKER < marker < 0xE0:  # All but metadata.
            parts.append(segment)
    if segments[-1][0] != _EOI[1] and missing_coefficients > 0:
        raise ValueError("its last scans are missing")
    return b"".join(parts), scans


def _find_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each marker in `data`, up to the end of the image, with the start and end offsets of its segment."""
    end, marker = 0, None
    while marker != _EOI[1] and (match := _SEGMENT_START.search(data, end)):
        marker, start = match[0][1], match.start()
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield marker, start, end


def _strip_padding(scan_data: bytes) -> bytes:
    """Return `scan_data` with a trailing run of 8 or more equal bytes reduced to its first, which may be data."""
    trimmed = scan_data.rstrip(scan_data[-1:])
    return scan_data if len(scan_data) - len(trimmed) < 8 else trimmed + scan_data[-1:]
