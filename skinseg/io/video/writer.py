"""Writing browser-compatible H.264 MP4 files with a variable frame rate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.exceptions import format_error, require_extra
from skinseg.io.video.frames import Frame

with require_extra("video", "writing a video"):
    import av
    from av.container import OutputContainer
    from av.video.reformatter import ColorRange

    from skinseg.io.video.pixel_formats import BT709, compute_ycbcr_matrix, get_plane_arrays

# The fastest preset, plus three inexpensive tools that reduce file size. x264's output depends on the thread count.
_X264_OPTIONS = {"preset": "ultrafast", "x264-params": "cabac=1:deblock=0,0:8x8dct=1", "crf": "21", "threads": "4"}
_RGB_TO_YCBCR = compute_ycbcr_matrix(BT709) / [255, 255, 255, 1]
_STRIP_ROWS = 64


class EncoderFrame:
    """An (H, W, 3) RGB `image` and its YUV 4:2:0 `frame`. It may be constructed in any thread, before it is written."""

    def __init__(self, image: Array) -> None:
        self.image = image
        if any(padding := [length % 2 for length in image.shape[:2]]):
            image = cv2.copyMakeBorder(image, 0, padding[0], 0, padding[1], cv2.BORDER_REPLICATE)
        self.frame = _convert_to_yuv420(image)


@contextmanager
def open_mp4_writer(path: str) -> Iterator[Callable[[EncoderFrame, Frame], None]]:
    """Yield a function that appends an `EncoderFrame` to the MP4 file `path`, with the timing of a source `Frame`.

    The video starts at time 0 and has the size of the first image; images of other sizes are letterboxed. Raises
    OSError if encoding or writing fails.
    """
    try:
        # FFmpeg needs the path, because faststart reopens the file to move the index to its start.
        with av.open(f"file:{path}", "w", "mp4", options={"movflags": "+faststart"}) as container:
            encoder: _TrackEncoder | None = None

            def add_frame(encoder_frame: EncoderFrame, source: Frame) -> None:
                nonlocal encoder
                encoder = encoder or _TrackEncoder(container, encoder_frame.image.shape[:2], source)
                encoder.add_frame(encoder_frame, source)

            yield add_frame
            if encoder:
                encoder.encode_frame(None)
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror or format_error(error)) from error


class _TrackEncoder:
    def __init__(self, container: OutputContainer, shape: tuple[int, ...], first_frame: Frame) -> None:
        self._container, self._shape = container, shape
        self._start_pts, self._pixel_aspect = first_frame.timing.start, first_frame.pixel_aspect
        self._durations: dict[int | None, int] = {}
        # The rate is only a hint, from which x264 picks the level that players must support.
        rate = (1 / (first_frame.timing.duration * first_frame.timing.time_base)).limit_denominator(1001)
        self._stream = container.add_stream(
            "libx264", min(max(rate, Fraction(1)), Fraction(240)), options=_X264_OPTIONS
        )
        codec = self._stream.codec_context
        # Browsers play only 4:2:0, which needs an even width and height.
        codec.height, codec.width = (length + length % 2 for length in shape)
        codec.pix_fmt, codec.sample_aspect_ratio = "yuv420p", first_frame.pixel_aspect
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        codec.time_base = self._stream.time_base = first_frame.timing.time_base

    def add_frame(self, encoder_frame: EncoderFrame, source: Frame) -> None:
        """Encode `encoder_frame` with the timing of `source`."""
        if encoder_frame.image.shape[:2] != self._shape:
            encoder_frame = EncoderFrame(
                _letterbox_image(encoder_frame.image, self._shape, float(source.pixel_aspect / self._pixel_aspect))
            )
        frame = encoder_frame.frame
        frame.pts, frame.time_base = source.timing.start - self._start_pts, source.timing.time_base
        self._durations[frame.pts] = source.timing.duration
        self.encode_frame(frame)

    def encode_frame(self, frame: av.VideoFrame | None) -> None:
        """Encode `frame` and mux its packets. None flushes the encoder."""
        for packet in self._stream.encode(frame):
            # Without its duration, the last frame would be dropped or shown too briefly.
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


def _letterbox_image(image: Array, shape: tuple[int, ...], scale_x: float) -> Array:
    """Return `image`, stretched horizontally by `scale_x`, scaled to fit `shape` and centred on black."""
    height, width = image.shape[0], image.shape[1] * scale_x
    scale = min(shape[0] / height, shape[1] / width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    top, left = (shape[0] - size[1]) // 2, (shape[1] - size[0]) // 2
    canvas = np.zeros((*shape, 3), np.uint8)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    canvas[top : top + size[1], left : left + size[0]] = cv2.resize(image, size, interpolation=interpolation)
    return canvas


def _convert_to_yuv420(image: Array) -> av.VideoFrame:
    """Return the RGB `image` as a yuv420p frame. Converting in cache-sized strips is faster than swscale."""
    frame = av.VideoFrame(image.shape[1], image.shape[0], "yuv420p")
    luma, cb, cr = get_plane_arrays(frame)
    for top in range(0, len(image), _STRIP_ROWS):
        ycbcr = cv2.transform(image[top : top + _STRIP_ROWS], _RGB_TO_YCBCR)
        luma[top : top + _STRIP_ROWS] = cv2.extractChannel(ycbcr, 0)
        rows = slice(top // 2, (top + _STRIP_ROWS) // 2)
        _, cb[rows], cr[rows] = cv2.split(cv2.resize(ycbcr, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
    return frame
