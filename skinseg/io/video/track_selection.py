"""Selecting the video track to read."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from skinseg.exceptions import SkinsegError
from skinseg.io.image.opening import check_image_size
from skinseg.io.video.pixel_formats import is_monochrome

# FFmpeg's command line adds this many pixels to the area of a default track.
_DEFAULT_TRACK_BONUS = 5_000_000
_THUMBNAIL = Disposition.attached_pic | Disposition.timed_thumbnails
# A frame has colour if this fraction of its pixels has channels that differ by more than `_MAX_GREY_SPREAD`.
_MIN_COLOUR_FRACTION = 0.02
_MAX_GREY_SPREAD = 8
# A track may start on black, so its first few seconds are sampled.
_MAX_SAMPLED_FRAMES = 150
_SAMPLING_STEP = 5


def select_track(
    container: InputContainer, reopen: Callable[[], InputContainer] | None, max_megapixels: float
) -> av.VideoStream:
    """Return the track of `container` that FFmpeg's command line selects, but prefer a colour track to a grey one.

    `reopen` opens the same file again, to sample frames from. It is None for a pipe, where only the pixel format
    can show that a track is grey. Raises `SkinsegError` if there is no video track, or one over
    `max_megapixels`.
    """
    tracks = [track for track in container.streams.video if track.codec_context is not None]
    if not tracks:
        raise SkinsegError("it has no video stream that can be decoded")
    tracks = [track for track in tracks if not track.disposition & _THUMBNAIL]
    if not tracks:
        raise SkinsegError("it has a cover picture, but no video")
    for track in tracks:
        check_image_size(track.codec_context.width, track.codec_context.height, max_megapixels)
    tracks.sort(key=_compute_priority, reverse=True)
    if len(tracks) > 1:
        for track in tracks:
            is_grey = track.codec_context.format and is_monochrome(track.codec_context.format)
            if not is_grey and (not reopen or _has_colour(reopen, track.index)):
                return track
    return tracks[0]


def _compute_priority(track: av.VideoStream) -> int:
    bonus = _DEFAULT_TRACK_BONUS if track.disposition & Disposition.default else 0
    return track.codec_context.width * track.codec_context.height + bonus


def _has_colour(reopen: Callable[[], InputContainer], stream_index: int) -> bool:
    """Return whether the first frames of `stream_index` have colour. Depth is often YCbCr with neutral chroma."""
    # A decoding error is left to the reader of the track that is selected.
    with reopen() as container, suppress(av.FFmpegError, IndexError):
        track = cast(av.VideoStream, container.streams[stream_index])
        for frame in islice(container.decode(track), 0, _MAX_SAMPLED_FRAMES, _SAMPLING_STEP):
            spread = np.ptp(frame.to_ndarray(width=64, height=64, format="rgb24"), axis=2)
            if (spread > _MAX_GREY_SPREAD).mean() > _MIN_COLOUR_FRACTION:
                return True
    return False
