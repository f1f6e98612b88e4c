"""The Python API for segmenting a video or a sequence of images, frame by frame."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from skinseg._typing import Array, StrPath
from skinseg.core.faces import Face
from skinseg.core.image import is_bgr, normalise_image
from skinseg.core.options import MAX_MEGAPIXELS, Options
from skinseg.core.result import NO_FACES_MESSAGE, Segmentation
from skinseg.inference.frame_pipeline import FrameResult, PipelineOptions, get_frame_thread_count, run_frame_pipeline
from skinseg.io.image.reader import read_image
from skinseg.io.video.frames import (
    Frame,
    FrameTiming,
    compute_frame_duration,
    is_animation_format,
    read_animation,
    read_frame_directory,
)
from skinseg.models.loading import load_model
from skinseg.models.model import Model
from skinseg.parallel import map_in_threads

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class VideoFrame:
    """One frame of a video and its segmentation. Modifying its arrays does not affect other frames.

    Attributes
    ----------
    number : int
        The zero-based frame index.
    time : float
        The presentation timestamp in seconds.
    image : ndarray
        The uint8 RGB pixels with the display orientation applied, as `read_image` returns them.
    result : Segmentation
        The segmentation of `image`.
    """

    number: int
    time: float
    image: Array = field(repr=False)
    result: Segmentation
    _tracks: dict[int, Face] | None = field(repr=False)

    @property
    def mask(self) -> Array:
        """The boolean skin mask of shape (height, width), which is `result.mask`."""
        return self.result.mask

    @property
    def tracks(self) -> dict[int, Face]:
        """The visible faces, keyed by track ID. Raises ValueError unless `tracks=True` was passed."""
        if self._tracks is None:
            raise ValueError("face tracking was not enabled; pass tracks=True")
        return self._tracks


def segment_video(
    path: StrPath,
    model: Model | StrPath | None = None,
    *,
    smooth: bool = False,
    tracks: bool = False,
    fps: float | None = None,
    jobs: int | None = None,
    max_megapixels: float = MAX_MEGAPIXELS,
    channels: str = "rgb",
    **options: Any,
) -> Iterator[VideoFrame]:
    """Segment each frame of a video or an animated image, in constant memory.

    Parameters
    ----------
    path : str or path-like
        A video file, an animated image or, with `fps`, a directory of numbered images.
    model : Model, str or path-like, optional
        A model, or an argument for `load_model`. The default is the bundled network.
    smooth : bool
        Whether to smooth the skin score over time in static regions.
    tracks : bool
        Whether to track faces, which sets `VideoFrame.tracks`.
    fps : float, optional
        The frame rate of a directory. It must be None for a file.
    jobs : int, optional
        The thread count, by default the core count. At most four threads are used.
    max_megapixels : float
        The maximum frame size.
    channels : str
        Must be "rgb".
    **options
        The keyword arguments of `Model.segment`.

    Returns
    -------
    iterator of VideoFrame
        The frames in presentation order. Iteration emits the same warnings as `read_image`.

    Raises
    ------
    ValueError
        If an argument is invalid, or requires faces and `model` does not detect them.
    SkinsegError
        If `model` or `path` cannot be read. For a damaged file it is raised after the last complete frame.

    Examples
    --------
    >>> import tempfile, PIL.Image, skimage.data, skinseg
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     for name in ("1.bmp", "2.bmp"):
    ...         PIL.Image.fromarray(skimage.data.astronaut()).save(f"{directory}/{name}")
    ...     [(frame.time, bool(frame.mask[130, 200])) for frame in skinseg.segment_video(directory, fps=25)]
    [(0.0, True), (0.04, True)]
    """
    if is_bgr(channels):
        raise ValueError("video frames are decoded as RGB, so channels must be 'rgb'")
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be a file path, not {type(path).__name__}; use segment_frames for images")
    if (fps is not None) != os.path.isdir(path) and os.path.exists(path):
        raise ValueError("fps is required for a directory of frames, and must be None for a video file")
    frames = _read_video(path, max_megapixels) if fps is None else read_frame_directory(path, fps, max_megapixels)
    return _segment_sequence(frames, model, Options(**options), smooth, tracks, jobs)


def segment_frames(
    images: Iterable["Array | Image"],
    model: Model | StrPath | None = None,
    *,
    smooth: bool = False,
    tracks: bool = False,
    fps: float = 30.0,
    jobs: int | None = None,
    channels: str = "rgb",
    **options: Any,
) -> Iterator[VideoFrame]:
    """Segment a sequence of images as the frames of a video.

    Parameters
    ----------
    images : iterable of ndarray or PIL image
        Images as `Model.segment` accepts them. Each is copied when it is read, so a camera may reuse its buffer.
    model, smooth, tracks, **options
        As in `segment_video`.
    fps : float
        The frame rate. A frame's `time` is its `number` divided by `fps`.
    jobs : int, optional
        The thread count, of which at most four are used. The default is the core count if `images` is a sequence or
        an array, and otherwise 1. With 1, an image is read only when its frame is requested.
    channels : {"rgb", "bgr"}
        The channel order of the arrays in `images`. `VideoFrame.image` is always RGB.

    Returns
    -------
    iterator of VideoFrame
        One frame for each image, in order.

    Raises
    ------
    ValueError
        If an argument or an image is invalid, or faces are required and `model` does not detect them.
    SkinsegError
        If `model` cannot be loaded.

    Examples
    --------
    >>> import skimage.data, skinseg
    >>> camera = (skimage.data.astronaut()[:, shift : shift + 400] for shift in range(3))
    >>> [(frame.number, bool(frame.mask[130, 200])) for frame in skinseg.segment_frames(camera)]
    [(0, True), (1, True), (2, True)]
    """
    if isinstance(images, str | bytes | os.PathLike):
        raise ValueError("images must be an iterable of images; use segment_video for a path")
    if isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] in (3, 4):
        raise ValueError("images must be an iterable of images; wrap a single image in a list")
    bgr, frame_duration = is_bgr(channels), compute_frame_duration(fps)
    frames = (
        Frame(number, _copy_as_rgb(image, bgr), FrameTiming(number, 1, frame_duration))
        for number, image in enumerate(images)
    )
    if jobs is None and not isinstance(images, Sequence | np.ndarray):
        jobs = 1
    return _segment_sequence(frames, model, Options(**options), smooth, tracks, jobs)


def _segment_sequence(
    frames: Iterable[Frame],
    model: Model | StrPath | None,
    options: Options,
    smooth: bool,
    tracks: bool,
    jobs: int | None,
) -> Iterator[VideoFrame]:
    if jobs is not None and not (isinstance(jobs, Integral) and jobs >= 1):
        raise ValueError(f"jobs must be a positive integer, not {jobs!r}")
    if model is None or isinstance(model, str | os.PathLike):
        model = load_model(model)
    if not isinstance(model, Model):
        raise ValueError(f"model must be a skinseg.Model, a model name or a path, not {type(model).__name__}")
    if (tracks or options.part != "all") and not model.finds_faces:
        raise ValueError(NO_FACES_MESSAGE)
    frame_results = run_frame_pipeline(
        frames,
        model,
        options,
        PipelineOptions(needs_masks=True, smooth=smooth, track_faces=tracks),
        partial(map_in_threads, jobs=get_frame_thread_count(jobs)),
    )
    # The image is copied because the result reads the original when its matte is first requested.
    return (
        VideoFrame(frame.number, frame.time, frame.image.copy(), result, faces if tracks else None)
        for frame, _, result, faces in _emit_warnings(frame_results)
        if result
    )


def _read_video(path: StrPath, max_megapixels: float) -> Iterator[Frame]:
    if is_animation_format(path):
        yield from read_animation(path, max_megapixels)
    else:
        from skinseg.io.video.reader import read_frames

        yield from read_frames(path, max_megapixels)


def _emit_warnings(frame_results: Iterable[FrameResult]) -> Iterator[FrameResult]:
    previous_warnings: tuple[str, ...] = ()
    for frame_result in frame_results:
        # A video file repeats a warning on every frame.
        for message in frame_result.frame.warnings:
            if message not in previous_warnings:
                warnings.warn(message, stacklevel=3)
        previous_warnings = frame_result.frame.warnings
        yield frame_result


def _copy_as_rgb(image: "Array | Image", bgr: bool) -> Array:
    if hasattr(image, "getbands"):
        return read_image(image)  # type: ignore[arg-type]
    colours, opaque_mask = normalise_image(image)
    colours = cv2.cvtColor(colours, cv2.COLOR_BGR2RGB) if bgr else colours.copy()
    return colours if opaque_mask is None else np.dstack([colours, opaque_mask * np.uint8(255)])
