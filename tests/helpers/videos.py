"""Generators of small test videos, encoded with PyAV."""

import io
from fractions import Fraction

import cv2
import numpy as np

from tests.helpers.common import import_or_skip, make_scene

av = import_or_skip("av")


def make_moving_frames(count, shape=(48, 64)):
    """Return `count` frames of a blurred scene that moves one pixel per frame."""
    image = cv2.GaussianBlur(make_scene(1, (shape[0] + 8 - shape[0] % 8, shape[1] + 8 - shape[1] % 8))[0], (0, 0), 2)
    return [np.roll(image, step, 1)[: shape[0], : shape[1]].copy() for step in range(count)]


def make_noise_frames(count):
    rng = np.random.default_rng(0)
    return [cv2.add(image, rng.integers(0, 60, image.shape, np.uint8)) for image in make_moving_frames(count, (64, 96))]


class FakePipe(io.RawIOBase):
    """A non-seekable stream. Each read returns at most one of `chunks`, or raises it if it is an exception.

    Writes append to `chunks`. `read_count` is the number of chunks fully read.
    """

    def __init__(self, *chunks):
        self.chunks, self.read_count = list(chunks), 0

    def readable(self):
        return True

    def writable(self):
        return True

    def write(self, data):
        self.chunks.append(bytes(data))
        return len(data)

    def readinto(self, buffer):
        if self.read_count == len(self.chunks):
            return 0
        chunk = self.chunks[self.read_count]
        if isinstance(chunk, BaseException):
            raise chunk
        size = min(len(buffer), len(chunk))
        buffer[:size], self.chunks[self.read_count] = chunk[:size], chunk[size:]
        self.read_count += size == len(chunk)
        return size


def write_clip(
    target,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    *,
    container_format=None,
    timestamps=None,
    audio_seconds=0,
    tags=None,
    options=None,
    movflags="+faststart",
):
    """Encode `frames` (arrays or PyAV frames) to the path or stream `target`, and return `target`.

    `timestamps` are in units of 1/25 s. `tags` are set as attributes of the codec context.
    """
    is_path = not isinstance(target, io.IOBase)
    muxer_options = {"movflags": movflags} if is_path and target.suffix == ".mp4" else {}
    muxer_options |= (
        {"flush_packets": "1", "cluster_time_limit": "0"} if container_format == "matroska" and not is_path else {}
    )
    with av.open(str(target) if is_path else target, "w", container_format, options=muxer_options) as container:
        log_options = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, rate=25, options={"g": "10"} | log_options | (options or {}))
        audio = container.add_stream("ac3", rate=48000) if audio_seconds else None
        for frame_index, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(frame, "rgb24" if frame.shape[2] == 3 else "rgba")
            if not frame_index:
                for name, value in (
                    {"width": frame.width, "height": frame.height, "pix_fmt": pixel_format} | (tags or {})
                ).items():
                    setattr(stream.codec_context, name, value)
            frame.pts, frame.time_base = timestamps[frame_index] if timestamps else frame_index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        for start in range(0, round(audio_seconds * 48000), 1536):
            samples = av.AudioFrame.from_ndarray(np.zeros((2, 1536), np.float32), "fltp", "stereo")
            samples.sample_rate, samples.pts = 48000, start
            container.mux(audio.encode(samples))
    return target


def write_tracks(path, tracks, *, default_index=None):
    """Write `tracks`, each (RGB frames, codec, pixel format), as video streams of `path`, and return `path`."""
    with av.open(str(path), "w") as container:
        streams = []
        for index, (images, codec, pixel_format) in enumerate(tracks):
            streams.append(stream := container.add_stream(codec, rate=25))
            context = stream.codec_context
            context.height, context.width, context.pix_fmt = *images[0].shape[:2], pixel_format
            if index == default_index:
                stream.disposition = av.stream.Disposition.default
        for frame_index, images in enumerate(zip(*(track[0] for track in tracks), strict=True)):
            for stream, image in zip(streams, images, strict=True):
                frame = av.VideoFrame.from_ndarray(image, "rgb24")
                frame.pts = frame_index
                container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode(None))
    return path


def make_ycbcr_frame(signal, luma_red, luma_blue, bits=8, *, full_range=False, is_subsampled=False):
    """Return a PyAV frame of the R'G'B' `signal` in [0, 1], converted by the equations of ITU-T H.273."""
    red, green, blue = np.moveaxis(signal, -1, 0)
    luma = luma_red * red + (1 - luma_red - luma_blue) * green + luma_blue * blue
    planes = [luma, (blue - luma) / (1 - luma_blue) / 2, (red - luma) / (1 - luma_red) / 2]
    if is_subsampled:
        planes[1:] = [cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for plane in planes[1:]]
    name = ("yuv420p" if is_subsampled else "yuv444p") + ("" if bits == 8 else f"{bits}le")
    frame = av.VideoFrame(*luma.shape[::-1], name)
    for plane, values, span, offset in zip(frame.planes, planes, (219, 224, 224), (16, 128, 128), strict=True):
        step = 2 ** (bits - 8)
        values = (
            values * (2**bits - 1) + (offset > 16) * offset * step if full_range else (values * span + offset) * step
        )
        rows = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16).reshape(plane.height, -1)
        rows[:, : plane.width] = np.rint(values).clip(0, 2**bits - 1)
    return frame
