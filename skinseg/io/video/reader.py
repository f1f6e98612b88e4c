"""Reading video as sRGB frames with their timestamps, with the display rotation applied."""

import math
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from skinseg._typing import Array, StrPath
from skinseg.core.geometry import apply_exif_orientation
from skinseg.core.options import MAX_MEGAPIXELS
from skinseg.exceptions import SkinsegError, format_error, prefix_errors, require_extra
from skinseg.io.filesystem import require_file
from skinseg.io.image.opening import check_image_size
from skinseg.io.streams import peek_bytes, read_available
from skinseg.io.video.frames import Frame, FrameTiming

with require_extra("video", "reading video"):
    import av
    from av.container import InputContainer
    from av.filter import Graph
    from av.sidedata.sidedata import SideDataContainer
    from av.video.reformatter import VideoReformatter

    from skinseg.io.video.integrity import DamagedVideoError, read_checked_packets
    from skinseg.io.video.pixel_formats import convert_frame
    from skinseg.io.video.track_selection import select_track

# Containers and elementary streams only. A playlist with a video's name would make FFmpeg open other files or URLs.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,nut,mxf,dv,ivf,rm,yuv4mpegpipe"
_ELEMENTARY_STREAMS = "h264,hevc,m4v,mpegvideo,obu,mjpeg,jpeg_pipe"
_DEMUXER_OPTIONS = {"format_whitelist": f"{_CONTAINERS},{_ELEMENTARY_STREAMS}", "protocol_whitelist": "file"}
# By default FFmpeg analyses five seconds of a stream before it returns the first frame.
_PIPE_OPTIONS = {"analyzeduration": "1", "fpsprobesize": "0"}
# FFmpeg's native decoders for WebM omit its alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# These are slow to decode and have one frame per packet, so an error that threading suppresses is still detectable.
_THREADED_CODECS = ("h264", "hevc", "vp9", "av1", "prores", "dnxhd", "ffv1")
# The EXIF orientation for the signs of a display matrix's upper left 2x2.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}

_TimedFrame = tuple[av.VideoFrame, FrameTiming]


class _OpenedVideo(NamedTuple):
    stream: av.VideoStream
    packets: Iterator["av.Packet[av.VideoStream]"]
    is_pipe: bool


def count_frames(path: StrPath, max_megapixels: float) -> int:
    """Return the frame count of the video at `path` without decoding it.

    Raises `SkinsegError` if the file is unreadable, frames are missing, or the frame size exceeds `max_megapixels`.
    """
    with _open_video(path, max_megapixels, os.fspath(path)) as video:
        return sum(1 for packet in video.packets if not packet.is_discard)


def read_frames(
    source: StrPath | BinaryIO, max_megapixels: float = MAX_MEGAPIXELS, *, name: str | None = None
) -> Iterator[Frame]:
    """Yield the frames of `source`: a path, or a binary stream that is decoded as it arrives.

    `name` identifies the video in messages. Raises `SkinsegError` after the last complete frame of a damaged video,
    and at a frame over `max_megapixels`.
    """
    name = name or (os.fspath(source) if isinstance(source, str | os.PathLike) else "the stream")
    with _open_video(source, max_megapixels, name) as video:
        reformatter = VideoReformatter()
        pixel_aspect = _convert_to_fraction(video.stream.sample_aspect_ratio) or Fraction(1)
        cropping = video.stream.codec_context.coded_side_data.get("frame_cropping")
        timed_frames = _deinterlace_frames(_assign_timings(_decode_frames(video), video.stream))
        for number, (frame, timing) in enumerate(timed_frames):
            check_image_size(frame.width, frame.height, max_megapixels)
            # Not `frame.side_data`, whose reference cycle retains each frame until the next garbage collection.
            side_data = SideDataContainer(frame)  # type: ignore[call-arg]
            orientation, profile = _get_orientation(side_data.get("DISPLAYMATRIX")), side_data.get("ICC_PROFILE")
            pixels, messages = convert_frame(frame, bytes(profile) if profile else None, reformatter)
            if cropping:
                pixels = _apply_cropping(pixels, cropping, frame.format)
            warnings = tuple(f"{name}: {message}" for message in messages)
            pixels = apply_exif_orientation(pixels, orientation)
            yield Frame(number, pixels, timing, 1 / pixel_aspect if orientation > 4 else pixel_aspect, warnings)


class _PipeReader:
    """Reads the available bytes of `stream` for PyAV, and stores exceptions, which PyAV would print and discard."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._interruption: BaseException | None = None

    def read(self, max_bytes: int) -> bytes:
        try:
            return b"" if self._interruption else read_available(self._stream, max_bytes)
        except BaseException as error:
            self._interruption = error
            return b""

    def raise_interruption(self) -> None:
        """Raise the exception that interrupted `read`, if any."""
        if self._interruption:
            raise self._interruption


@contextmanager
def _open_video(source: StrPath | BinaryIO, max_megapixels: float, name: str) -> Iterator[_OpenedVideo]:
    is_path = isinstance(source, str | os.PathLike)
    if isinstance(source, str | os.PathLike):
        require_file(source)
    with prefix_errors(name), ExitStack() as stack:
        try:
            av_input, file = _prepare_input(source, stack)

            def open_container() -> InputContainer:
                return av.open(av_input, "r", options=_DEMUXER_OPTIONS if file else _DEMUXER_OPTIONS | _PIPE_OPTIONS)

            try:
                container = stack.enter_context(open_container())
            except av.FFmpegError as error:
                raise SkinsegError(
                    f"damaged or truncated, or not a video in a supported format ({error.strerror})"
                ) from error
            stream = select_track(container, open_container if is_path else None, max_megapixels)
            yield _OpenedVideo(stream, read_checked_packets(container, stream, file), not file)
        except av.FFmpegError as error:
            raise DamagedVideoError(error.strerror or format_error(error)) from error
        except OSError as error:
            raise SkinsegError(f"cannot read it: {format_error(error)}") from error


def _prepare_input(source: StrPath | BinaryIO, stack: ExitStack) -> tuple[Any, BinaryIO | None]:
    """Return the argument of `av.open` for `source`, and the seekable file or None for a pipe."""
    if isinstance(source, str | os.PathLike):
        return f"file:{os.fspath(source)}", stack.enter_context(open(source, "rb"))
    if source.seekable():
        source.seek(0)
        return source, source
    head, source = peek_bytes(source, 48)
    if b"ftyp" in head and b"mdat" in head:
        raise SkinsegError("this MP4 or MOV has its index last, so it cannot be read from a pipe; give its path")
    pipe = _PipeReader(source)
    stack.callback(pipe.raise_interruption)
    return pipe, None


def _decode_frames(video: _OpenedVideo) -> Iterator[av.VideoFrame]:
    decoder, demux_error, last_packet_pts, last_frame_pts = _create_decoder(video), None, -math.inf, -math.inf

    def read_packets() -> Iterator["av.Packet[av.VideoStream] | None"]:
        nonlocal demux_error, last_packet_pts
        try:
            for packet in video.packets:
                if packet.pts is not None and not packet.is_discard:
                    last_packet_pts = max(last_packet_pts, packet.pts)
                yield packet
        except (SkinsegError, av.FFmpegError) as error:
            demux_error = error
        yield None  # Flushes the complete frames that the decoder still holds.

    frame = None
    for number, frame in enumerate(frame for packet in read_packets() for frame in decoder.decode(packet)):
        if frame.is_corrupt:
            raise DamagedVideoError(f"at frame {number}")
        last_frame_pts = max(last_frame_pts, math.inf if frame.pts is None else frame.pts)
        yield frame
    if demux_error:
        raise demux_error
    if frame is None:
        raise DamagedVideoError("no frames")
    # PyAV discards an error that occurs while the threads are flushed. A last packet may hold a single field.
    is_threaded = decoder.codec.canonical_name in _THREADED_CODECS
    if is_threaded and last_packet_pts - last_frame_pts > 0.75 * (frame.duration or math.inf):
        raise DamagedVideoError("its last frames cannot be decoded")


def _create_decoder(video: _OpenedVideo) -> av.VideoCodecContext:
    decoder = stream_decoder = video.stream.codec_context
    codec = stream_decoder.codec.canonical_name
    if codec in _ALPHA_DECODERS and "alpha_mode" in map(str.lower, video.stream.metadata):
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[codec], "r"))
        decoder.color_primaries, decoder.color_trc = stream_decoder.color_primaries, stream_decoder.color_trc
    # Each thread adds a frame of latency to a live stream. Threads can also return a frame before it is flagged as
    # corrupt, which is the only sign of truncation in an elementary stream.
    is_serial = video.is_pipe or video.stream.container.format.name in ("h264", "hevc")
    decoder.thread_type, decoder.thread_count = "AUTO", 0 if codec in _THREADED_CODECS and not is_serial else 1
    return decoder


def _assign_timings(frames: Iterable[av.VideoFrame], stream: av.VideoStream) -> Iterator[_TimedFrame]:
    """Yield `frames` with increasing timestamps. After a restart, as in concatenated files, they are offset."""
    time_base = _convert_to_fraction(stream.time_base) or Fraction(1, 1000)
    default_duration = max(1, round(1 / ((_convert_to_fraction(stream.guessed_rate) or 25) * time_base)))
    # AVI with reordered frames has no usable presentation timestamps, only decoding timestamps.
    is_avi = stream.container.format.name == "avi"
    timing, offset = None, 0
    for frame in frames:
        declared_start = frame.dts if is_avi else frame.pts
        expected_start = timing.start + timing.duration if timing else 0
        start = expected_start if declared_start is None else declared_start + offset
        if timing and start <= timing.start:
            # A timestamp that is only repeated or out of order does not shift the later ones.
            offset += expected_start - start if timing.start - start > 4 * default_duration else 0
            start = expected_start
        timing = FrameTiming(start, frame.duration or default_duration, time_base)
        yield frame, timing


def _deinterlace_frames(frames: Iterable[_TimedFrame]) -> Iterator[_TimedFrame]:
    """Yield `frames`, with each interlaced one rebuilt from its first field to remove combing artefacts."""

    def get_interlaced_format(timed_frame: _TimedFrame) -> object:
        frame = timed_frame[0]
        return frame.interlaced_frame and (frame.width, frame.height, frame.format.name)

    for is_interlaced, group in groupby(frames, get_interlaced_format):
        yield from _apply_bwdif(group) if is_interlaced else group  # noqa: B031


def _apply_bwdif(frames: Iterable[_TimedFrame]) -> Iterator[_TimedFrame]:
    """Yield `frames` filtered by FFmpeg's bwdif, which needs the next frame and so has a latency of one frame."""
    graph, pending_timing, read_error = Graph(), None, None
    try:
        for frame, timing in frames:
            if pending_timing is None:
                source = graph.add(
                    "buffer",
                    f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base={timing.time_base}"
                    f":colorspace={frame.colorspace}:range={frame.color_range}",
                )
                graph.link_nodes(source, graph.add("bwdif", "mode=send_frame"), graph.add("buffersink")).configure()
            graph.vpush(frame)
            if pending_timing:
                yield graph.vpull(), pending_timing
            pending_timing = timing
    except (SkinsegError, av.FFmpegError) as error:
        read_error = error
    if pending_timing:
        graph.vpush(None)
        yield graph.vpull(), pending_timing
    if read_error:
        raise read_error


def _apply_cropping(pixels: Array, cropping: bytes, pixel_format: av.VideoFormat) -> Array:
    """Crop `pixels` by `cropping` (`clap` or `PixelCrop`), rounded down to whole chroma samples as FFmpeg does."""
    top, bottom, left, right = struct.unpack_from("<4I", cropping)
    step_y, step_x = 4 // pixel_format.chroma_height(4), 4 // pixel_format.chroma_width(4)
    y, height = (length // step_y * step_y for length in (top, pixels.shape[0] - top - bottom))
    x, width = (length // step_x * step_x for length in (left, pixels.shape[1] - left - right))
    return pixels[y : y + height, x : x + width].copy() if height > 0 and width > 0 else pixels


def _get_orientation(display_matrix: Any) -> int:
    """Return the EXIF orientation that is equivalent to FFmpeg's `display_matrix`, or 1 if there is none."""
    if display_matrix is None:
        return 1
    linear_part = np.frombuffer(bytes(display_matrix), np.int32)[[0, 1, 3, 4]]
    a, b, c, d = np.rint(linear_part / max(np.abs(linear_part).max(), 1)).astype(int).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)


def _convert_to_fraction(ratio: Any) -> Fraction:
    """Convert PyAV's own rational type. An unknown ratio becomes zero."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)
