"""Detecting lost frames from a video's packets and bytes.

FFmpeg skips corrupt data, and ends a truncated file without an error.
"""

import re
import struct
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, BinaryIO

from av import Packet, VideoStream
from av.container import InputContainer

from skinseg.exceptions import SkinsegError

_BLOCK_BYTES = 1 << 17
_TAIL_BYTES = 1024
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_BROADCAST = 1
_MATROSKA_SEGMENT_SIZE = re.compile(rb"\x18\x53\x80\x67\x01(\0......)", re.DOTALL)
# Three complete MPEG-TS packets: plain, with M2TS's timestamps, or with DVB's parity bytes.
_MPEGTS_END = re.compile(rb"((G.{187}){3}|(G.{191}){2}G.{187}|(G.{203}){3})\Z", re.DOTALL)
_OGG_END_OF_STREAM = 4


class VideoFile:
    """Container-level integrity checks on a `file` of `size` bytes, whose FFmpeg demuxer is `format_name`.

    The file position is preserved, since FFmpeg may read from the same file object.
    """

    def __init__(self, file: BinaryIO, format_name: str, size: int) -> None:
        self._file, self._format_name, self._size = file, format_name, size
        self._head = self._read_bytes(0, _BLOCK_BYTES)
        self._tail = self._read_bytes(max(0, size - _TAIL_BYTES), _TAIL_BYTES)
        self._declared_size, self._max_zero_run, self._data_start = 0, 0, 0
        if format_name == "avi":
            # A file that was written to a pipe declares 0xFFFFFFFF.
            self._declared_size = int.from_bytes(self._head[4:8], "little") % 0xFFFFFFFF
        elif "matroska" in format_name and (match := _MATROSKA_SEGMENT_SIZE.search(self._head)):
            self._declared_size = match.end() + int.from_bytes(match[1])
        elif format_name == "asf" and (offset := self._head[:-104].find(_ASF_FILE_PROPERTIES)) >= 0:
            flags, self._max_zero_run = struct.unpack_from("<88xI4xI", self._head, offset)
            self._data_start = min(size, int.from_bytes(self._head[16:24], "little"))
            if not flags & _ASF_BROADCAST:
                data_size = int.from_bytes(self._read_bytes(self._data_start + 16, 8), "little")
                self._declared_size = self._data_start + data_size
        elif format_name == "mpegts":
            self._max_zero_run = 256

    @property
    def is_zero_filled(self) -> bool:
        """Whether the file ends in 256 zero bytes that are not padding."""
        # ASF pads its last packet with zeros.
        return self._tail.endswith(bytes(256)) and self._format_name != "asf"

    @property
    def is_truncated(self) -> bool:
        """Whether the end of the file is missing. The missing part may hold only audio or an index."""
        if self._format_name == "mpegts":
            return not _MPEGTS_END.search(self._tail)
        if self._format_name in ("mjpeg", "jpeg_pipe"):
            return b"\xff\xd9" not in self._tail[-256:]
        return self._size < self._declared_size

    def has_incomplete_fragment(self) -> bool:
        """Return whether this is a fragmented MP4 whose top-level boxes do not reach its end exactly."""
        if "mp4" not in self._format_name:
            return False
        position, is_fragmented = 0, False
        while position < self._size:
            size, box_type, large_size = struct.unpack(">I4sQ", self._read_bytes(position, 16).ljust(16, b"\0"))
            size = large_size if size == 1 else size
            # An mfra box follows the last fragment, and an mdat box of size 0 extends to the end of the file.
            if box_type == b"mfra" or (box_type == b"mdat" and size == 0):
                return False
            if size < 8 or position + size > self._size:
                return is_fragmented
            is_fragmented |= box_type == b"moov" and b"mvex" in self._read_bytes(position, size)
            position += size
        return False

    def scan_losses(self) -> Iterator[tuple[int, bool]]:
        """Yield increasing offsets, each with whether data is lost there."""
        if self._format_name == "ogg":
            yield from self._scan_ogg_pages()
        # A zero run of a packet's length has erased a packet header.
        if 0 < self._max_zero_run <= _BLOCK_BYTES:
            for position in range(self._data_start, self._size, _BLOCK_BYTES):
                offset = self._read_bytes(position, _BLOCK_BYTES + self._max_zero_run).find(bytes(self._max_zero_run))
                yield position + (_BLOCK_BYTES if offset < 0 else offset), offset >= 0

    def _scan_ogg_pages(self) -> Iterator[tuple[int, bool]]:
        """Yield (byte offset, is_loss) per page. A loss is a missing or invalid page before the video's last page."""
        position, video_serial = 0, None
        while len(header := self._read_bytes(position, 27 + 255)) > 27 and header.startswith(b"OggS"):
            body_start = 27 + header[26]
            page = self._read_bytes(position, page_size := body_start + sum(header[27:body_start]))
            # Header pages, whose granule position is zero, may be padded.
            if len(page) < page_size or (any(page[6:14]) and bytes(2048) in page):
                break
            if page.startswith((b"\x80theora", b"OVP80", b"\x01video"), body_start):
                video_serial = page[14:18]
            if page[5] & _OGG_END_OF_STREAM and video_serial in (page[14:18], None):
                return
            yield (position := position + page_size), False
        yield position, True

    def _read_bytes(self, start: int, byte_count: int) -> bytes:
        position = self._file.tell()
        self._file.seek(start)
        data = self._file.read(byte_count)
        self._file.seek(position)
        return data


# These declare no duration, and a recording can start anywhere in them.
_STREAMING_FORMATS = ("mpegts", "mpeg", "h264", "hevc", "m4v", "mpegvideo")
# The maximum number of bytes between consecutive packets. NUT and FLV may repeat their headers there.
_MAX_GAP_BYTES = {"matroska,webm": 256, "nut": 4096, "flv": 4096}
# In these codecs, a zero run is valid only as padding before a start code.
_NO_INNER_ZERO_RUNS = ("h264", "hevc", "mpeg4", "mpeg2video", "av1")
# The additional codecs may encode a flat image with zero runs, but not at the start of a packet.
_NO_OUTER_ZERO_RUNS = (*_NO_INNER_ZERO_RUNS, "vp8", "vp9", "mjpeg", "prores")
_ZERO_RUN = bytes(256)
# A larger timestamp jump starts a second recording, as FFmpeg also assumes.
_NEW_RECORDING_SECONDS = 10


class DamagedVideoError(SkinsegError):
    """Frames of a video are missing or corrupt. `detail` describes the position or the symptom."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"damaged or truncated ({detail}); copy or download it again")


class _Timeline:
    """The time range, in seconds, of the packets that have been demuxed."""

    def __init__(self, stream: VideoStream) -> None:
        self._stream_index = stream.index
        self._video_start: float | None = None
        self._recent_starts: deque[float] = deque(maxlen=32)
        self._audio_ends: dict[int, float] = {}
        self.frame_count = 0
        self.video_end = self.container_end = 0.0

    def select_video(self, packets: Iterable["Packet[Any]"]) -> Iterator["Packet[VideoStream]"]:
        """Record the time of all `packets`, and yield those of the video stream."""
        for packet in packets:
            is_video = packet.stream_index == self._stream_index and packet.size > 0
            if (start := _get_packet_time(packet)) is not None:
                end = start + _get_packet_duration(packet)
                self.container_end = max(self.container_end, end)
                if is_video:
                    self.video_end = max(self.video_end, end)
                    self._video_start = start if self._video_start is None else self._video_start
                    self._recent_starts.append(start)
                elif packet.stream and packet.stream.type == "audio":
                    self._audio_ends[packet.stream_index] = end
            if is_video:
                self.frame_count += 1
                yield packet

    @property
    def frame_duration(self) -> float:
        """The mean frame duration."""
        return (self.video_end - (self._video_start or 0)) / self.frame_count

    def has_trailing_gap(self) -> bool:
        """Return whether the last timestamps have a gap, as when truncation removes frames stored out of order."""
        starts = sorted(self._recent_starts)[-8:]
        return any(later - earlier > 1.5 * self.frame_duration for earlier, later in pairwise(starts))

    def has_trailing_audio(self) -> bool:
        """Return whether audio continues past the video. Streams are interleaved by time, so the video is complete."""
        video_end = max(self._recent_starts, default=0) + 2.5 * self.frame_duration
        return min(self._audio_ends.values(), default=video_end) > video_end


def read_checked_packets(
    container: InputContainer, stream: VideoStream, source: BinaryIO | None
) -> Iterator["Packet[VideoStream]"]:
    """Yield the packets of `stream` in `container`, and raise `DamagedVideoError` at the first loss.

    `source` is the seekable file of `container`, for byte-level checks, or None for a pipe.
    """
    format_name, codec = container.format.name, stream.codec_context.codec.canonical_name
    file = VideoFile(source, format_name, container.size or 0) if source else None
    timeline, packets = _Timeline(stream), _demux_packets(container)
    if format_name in _MAX_GAP_BYTES:
        packets = _check_gaps(packets, stream.index, _MAX_GAP_BYTES[format_name])
    packets = timeline.select_video(packets)
    if format_name == "mpegts":
        packets = _accept_concatenations(packets)
    if file:
        packets = _check_losses(packets, file.scan_losses())
    last_packet, is_padded = None, "Intra" in (stream.codec_context.profile or "")  # AVC-Intra pads each slice.
    for packet in packets:
        if packet.is_corrupt or (not is_padded and _has_zero_run(packet, codec)):
            raise DamagedVideoError(f"in a frame{_format_time(packet)}")
        if last_packet is not None or packet.is_keyframe or format_name not in _STREAMING_FORMATS:
            yield (last_packet := packet)
    if last_packet is None:
        raise DamagedVideoError("no frames")
    if file:
        if file.is_zero_filled and codec in _NO_OUTER_ZERO_RUNS and bytes(last_packet).endswith(_ZERO_RUN[:16]):
            raise DamagedVideoError(f"it is filled with zeros{_format_time(last_packet)}")
        if (
            file.has_incomplete_fragment()
            # In these, FFmpeg derives the duration from the packets that are present, so it reveals no truncation.
            or (format_name in ("mpegts", "asf") and file.is_truncated and not timeline.has_trailing_audio())
            or (format_name in ("mjpeg", "jpeg_pipe") and file.is_truncated)
            or (format_name == "yuv4mpegpipe" and (last_packet.pos or 0) + 6 + last_packet.size < (container.size or 0))
        ):
            raise DamagedVideoError(f"it ends abruptly{_format_time(last_packet)}")
    if format_name not in _STREAMING_FORMATS:
        _check_duration(container, stream, timeline, file)


def _check_duration(
    container: InputContainer, stream: VideoStream, timeline: _Timeline, file: VideoFile | None
) -> None:
    """Raise `DamagedVideoError` if `timeline` has fewer frames or a shorter duration than `container` declares."""
    format_name, actual_duration, frame_count = container.format.name, timeline.video_end, timeline.frame_count
    if (format_name == "avi" or "mp4" in format_name) and frame_count < len(stream.index_entries):
        indexed_count = sum(entry.size > 0 for entry in stream.index_entries)
        if frame_count < indexed_count:
            raise DamagedVideoError(f"it has {frame_count} of its {indexed_count} frames")
    # A file that was written to a pipe has a huge placeholder for its frame count.
    if frame_count == stream.frames or stream.frames >= 1 << 30:
        return
    # Another container may hold a stale copy of this tag, from the Matroska file that it was converted from.
    duration_tag = stream.metadata.get("DURATION", "") if "matroska" in format_name else ""
    if format_name == "avi":
        # Its duration is estimated from the file's size.
        declared_duration = float(stream.frames * (stream.time_base or 0))
    elif "mp4" in format_name and file:
        # With a segment index, the container's duration counts the start time twice.
        declared_duration = float((stream.duration or 0) * (stream.time_base or 0))
    elif match := re.fullmatch(r"(\d+):(\d+):([\d.]+)", duration_tag):
        declared_duration = 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
    else:
        # A live stream may stop before the duration that it declares.
        declared_duration, actual_duration = (container.duration or 0) / 1e6 if file else 0, timeline.container_end
    # Complete files declare their duration loosely; one that is known to be truncated gets less tolerance.
    is_truncated = file is not None and (file.is_truncated or file.is_zero_filled)
    tolerance = 0.5 * timeline.frame_duration if is_truncated else max(0.05, 1.5 * timeline.frame_duration)
    if declared_duration - actual_duration > tolerance:
        raise DamagedVideoError(f"it ends at {actual_duration:.2f} s of {declared_duration:.2f} s")
    if is_truncated and timeline.has_trailing_gap():
        raise DamagedVideoError("some of its last frames are missing")


def _demux_packets(container: InputContainer) -> Iterator["Packet[Any]"]:
    # After the last packet, PyAV raises IndexError for any stream that began part-way through.
    with suppress(IndexError):
        yield from container.demux()


def _get_packet_time(packet: "Packet[Any]") -> float | None:
    timestamp = packet.dts if packet.pts is None else packet.pts
    return None if timestamp is None or not packet.time_base else float(timestamp * packet.time_base)


def _get_packet_duration(packet: "Packet[Any]") -> float:
    return float((packet.duration or 0) * packet.time_base)


def _format_time(packet: "Packet[Any]") -> str:
    return "" if (time := _get_packet_time(packet)) is None else f" at {time:.2f} s"


def _has_zero_run(packet: "Packet[Any]", codec: str) -> bool:
    if codec not in _NO_OUTER_ZERO_RUNS:
        return False
    data = bytes(packet)
    start = 0 if data.startswith(_ZERO_RUN[:16]) else data.find(_ZERO_RUN) if codec in _NO_INNER_ZERO_RUNS else -1
    if start < 0:
        return False
    next_byte = data[start:].lstrip(b"\0")[:1]
    return next_byte != b"\1" and (next_byte != b"" or start == 0)


def _check_gaps(packets: Iterable["Packet[Any]"], stream_index: int, max_gap_bytes: int) -> Iterator["Packet[Any]"]:
    """Yield `packets`. Raise `DamagedVideoError` at a gap over `max_gap_bytes` where video timestamps also jump."""
    position, video_end, has_skipped = None, None, False
    for packet in packets:
        if packet.size:
            has_skipped |= position is not None and (packet.pos or 0) - position > max_gap_bytes
            alpha_size = packet.get_sidedata("matroska_block_additional").data_size
            position = max(position or 0, packet.pos or 0) + packet.size + alpha_size
        if packet.stream_index == stream_index and (start := _get_packet_time(packet)) is not None:
            duration = _get_packet_duration(packet)
            if has_skipped and video_end is not None and abs(start - video_end) > duration / 2:
                raise DamagedVideoError(f"frames are missing at {video_end:.2f} s")
            video_end, has_skipped = max(video_end or start, start + duration), False
        yield packet


def _check_losses(
    packets: Iterable["Packet[VideoStream]"], scan: Iterator[tuple[int, bool]]
) -> Iterator["Packet[VideoStream]"]:
    """Yield the packets before the first loss in `scan`, which is advanced only as far as they have reached."""
    offset, is_lost, time_text = -1, False, ""
    for packet in packets:
        while not is_lost and offset <= (packet.pos or 0):
            offset, is_lost = next(scan, (sys.maxsize, False))
        if offset <= (packet.pos or 0):
            break
        time_text = _format_time(packet)
        yield packet
    if is_lost or any(is_lost for _, is_lost in scan):
        raise DamagedVideoError(f"data is missing{time_text}")


def _accept_concatenations(packets: Iterable["Packet[VideoStream]"]) -> Iterator["Packet[VideoStream]"]:
    """Clear the corrupt flag of an MPEG-TS discontinuity in `packets` if a keyframe follows and no time is missing."""
    pending: list[Packet[VideoStream]] = []
    for packet in packets:
        if pending and packet.is_keyframe and packet.dts is not None and (last_packet := pending[-1]).dts is not None:
            step = packet.dts - last_packet.dts
            if step <= 1.5 * (last_packet.duration or 0) or step * packet.time_base > _NEW_RECORDING_SECONDS:
                for pending_packet in pending:
                    pending_packet.is_corrupt = False
                yield from pending
                pending = []
        if pending or packet.is_corrupt:
            pending.append(packet)
        else:
            yield packet
        if len(pending) > 3:
            break
    yield from pending
