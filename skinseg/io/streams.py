"""Pipes and other streams: detecting whether one holds an image or a video without consuming its first bytes."""

import io
import os
import re
import stat
from contextlib import suppress
from typing import Any, BinaryIO

from skinseg._typing import StrPath

_HEAD_BYTES = 16
_VIDEO_SIGNATURES = re.compile(
    rb"""\x1a\x45\xdf\xa3 | nut/ | FLV | OggS | RIFF....AVI | YUV4MPEG2
    | \x30\x26\xb2\x75 | \x06\x0e\x2b\x34                      # WMV, MXF
    | G(?!IF8) | ....G[\x00-\x1f\x40-\x5f].[\x10-\x3f]         # MPEG-TS, MTS
    | \x00\x00\x00?\x01                                        # MPEG, bare H.264 and HEVC
    | ....(moov|mdat|wide|ftyp(?!avi[fs]|he[iv]|m[is]f1))      # MP4 and MOV, but not AVIF or HEIC
    """,
    re.DOTALL | re.VERBOSE,
)


class _PrefixedStream(io.RawIOBase):
    """A raw stream that returns the bytes of `head`, and then those of `stream` as they arrive."""

    def __init__(self, head: bytes, stream: BinaryIO) -> None:
        self._head, self._stream = io.BytesIO(head), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or read_available(self._stream, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def read_available(stream: BinaryIO, max_bytes: int) -> bytes:
    """Return 1 to `max_bytes` bytes of `stream`, or none at EOF. A buffered `read` would block for `max_bytes`."""
    return getattr(stream, "read1", stream.read)(max_bytes)


def is_stream(path: StrPath) -> bool:
    """Return whether `path` is a pipe or a character device, which is written to and never replaced."""
    with suppress(OSError):
        mode = os.stat(path).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)
    return False


def _is_seekable(stream: BinaryIO) -> bool:
    # On Windows a pipe's `seekable()` is true, and `seek` does nothing.
    with suppress(OSError):
        return stream.seekable() and (isinstance(stream, io.BytesIO) or stat.S_ISREG(os.fstat(stream.fileno()).st_mode))
    return False


def has_video_signature(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a file, matches the signature of a video format."""
    return _VIDEO_SIGNATURES.match(head) is not None


def peek_stream(stream: BinaryIO) -> tuple[bool, BinaryIO]:
    """Return whether `stream` holds a video, and a replacement stream at the original position.

    >>> is_video, stream = peek_stream(io.BytesIO(b"GIF89a"))
    >>> is_video, stream.read()
    (False, b'GIF89a')
    """
    head, stream = peek_bytes(stream, _HEAD_BYTES)
    return has_video_signature(head), stream


def peek_bytes(stream: BinaryIO, byte_count: int) -> tuple[bytes, BinaryIO]:
    """Return the next `byte_count` bytes of `stream`, and a replacement stream at the original position."""
    head = b""
    while len(head) < byte_count and (chunk := stream.read(byte_count - len(head))):
        head += chunk
    if _is_seekable(stream):
        stream.seek(-len(head), io.SEEK_CUR)
        return head, stream
    return head, io.BufferedReader(_PrefixedStream(head, stream))
