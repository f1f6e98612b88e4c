"""The pipeline from video frames to results and tracked faces, shared by the command and the Python API."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.faces import Face
from skinseg.core.image import normalise_image
from skinseg.core.options import Box, Options
from skinseg.core.result import Segmentation
from skinseg.io.video.frames import Frame
from skinseg.models.model import Model
from skinseg.parallel import get_core_count
from skinseg.tracking.smoothing import TemporalSmoother
from skinseg.tracking.tracker import KEYFRAME_INTERVAL_SECONDS, MaskTracker

# Limits the memory that a corrupt pixel aspect ratio can allocate.
_MAX_STRETCH_FACTOR = 4
# Each thread holds frames and a network's working memory, and one decoder cannot saturate more threads than this.
_MAX_THREADS = 4

# An order-preserving `map`, which may be parallel.
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@dataclass(eq=False, repr=False)
class _AnamorphicSegmentation(Segmentation):
    square_result: Segmentation

    @cached_property
    def faces(self) -> list[Face]:
        """The faces, found in `square_result` because `find_faces` assumes square pixels, and mapped to the frame."""
        square_box, frame_box = Box.from_shape(self.square_result.mask.shape), Box.from_shape(self.mask.shape)
        faces = []
        for face in self.square_result.faces:
            box, patch_box = face.box.rescale(square_box, frame_box), face.patch_box.rescale(square_box, frame_box)
            if box.area:
                # Sampling on one grid for the entire frame keeps the faces disjoint.
                rows = _get_source_indices(patch_box.y, patch_box.height, square_box.height / frame_box.height)
                columns = _get_source_indices(patch_box.x, patch_box.width, square_box.width / frame_box.width)
                skin = face.mask[np.ix_(rows, columns)] & self.mask[patch_box.slices]
                faces.append(replace(face, box=box, patch_box=patch_box, skin=skin, image_shape=self.mask.shape))
        return faces


def segment_frame(model: Model, frame: Frame, options: Options) -> Segmentation:
    """Segment `frame` with `model` and `options`, resampling to square pixels for the model if necessary."""
    if frame.pixel_aspect == 1 or model.colour_only:
        return model.segment_with_options(frame.image, options)
    frame_box = Box.from_shape(frame.image.shape)
    scales = float(frame.pixel_aspect), float(1 / frame.pixel_aspect)
    scale_x, scale_y = np.clip(scales, 1, _MAX_STRETCH_FACTOR).tolist()
    square_box = Box(0, 0, round(frame_box.width * scale_x), round(frame_box.height * scale_y))
    square_options = replace(options, box=options.box and options.box.rescale(frame_box, square_box))
    result = model.segment_with_options(
        cv2.resize(frame.image, square_box[2:], interpolation=cv2.INTER_CUBIC), square_options
    )
    model_output = result.model_output._replace(
        skin=cv2.resize(result.model_output.skin, frame_box[2:]),
        faces=[crop._replace(box=crop.box.rescale(square_box, frame_box)) for crop in result.model_output.faces],
    )
    return _AnamorphicSegmentation(normalise_image(frame.image), model_output, options, result.cleanup, result)


def _get_source_indices(start: int, count: int, scale: float) -> Array:
    return ((np.arange(start, start + count) + 0.5) * scale).astype(np.intp)


class PipelineOptions(NamedTuple):
    """Whether every frame needs a mask, whether scores are smoothed over time, and whether faces are tracked."""

    needs_masks: bool
    smooth: bool
    track_faces: bool


class FrameResult(NamedTuple):
    """`colours` is the frame's image without alpha. `result` may be None unless `needs_masks` is set."""

    frame: Frame
    colours: Array
    result: Segmentation | None
    faces: dict[int, Face]


def get_frame_thread_count(jobs: int | None) -> int:
    """Return the thread count for one video: `jobs`, or the core count if it is None, up to `_MAX_THREADS`."""
    return min(jobs or get_core_count(), _MAX_THREADS)


def run_frame_pipeline(
    frames: Iterable[Frame], model: Model, options: Options, pipeline_options: PipelineOptions, mapper: Mapper
) -> Iterator[FrameResult]:
    """Segment `frames` with `model` and `options`, and yield a result for each, in order.

    Inference runs in parallel through `mapper`. The smoothing and tracking that `pipeline_options` enables depend on
    earlier frames, so they run sequentially.
    """

    def run_model(item: tuple[Frame, bool]) -> tuple[Frame, bool, Segmentation | None]:
        frame, is_keyframe = item
        is_needed = is_keyframe or pipeline_options.needs_masks or pipeline_options.smooth
        result = segment_frame(model, frame, options) if is_needed else None
        if result and is_keyframe and pipeline_options.track_faces and not pipeline_options.smooth:
            _ = result.faces  # Computes the cached property on this worker thread.
        return frame, is_keyframe, result

    def detect_faces(frame: Frame, result: Segmentation | None) -> list[Face]:
        return (result or segment_frame(model, frame, options)).faces

    smoother, tracker = TemporalSmoother(), MaskTracker(options.box)
    for frame, is_keyframe, result in mapper(run_model, _flag_keyframes(frames)):
        image_data = result.image_data if result else normalise_image(frame.image)
        if result and pipeline_options.smooth:
            result = result.recompute_result(skin=smoother(image_data.colours, result.model_output.skin, frame.time))
        faces = {}
        if pipeline_options.track_faces:
            faces = tracker(image_data, frame.time, is_keyframe, partial(detect_faces, frame, result))
        yield FrameResult(frame, image_data.colours, result, faces)


def _flag_keyframes(frames: Iterable[Frame]) -> Iterator[tuple[Frame, bool]]:
    """Yield each of `frames` and whether to detect faces in it. This depends only on time, which allows prefetching."""
    keyframe_time = -math.inf
    for frame in frames:
        if is_keyframe := not 0 <= frame.time - keyframe_time < 0.99 * KEYFRAME_INTERVAL_SECONDS:
            keyframe_time = frame.time
        yield frame, is_keyframe
