"""Temporal smoothing of skin scores."""

import cv2

from skinseg._typing import Array

# In 8-bit grey values. Frame differences from sensor and compression noise stay below it.
_MOTION_THRESHOLD = 6
# Half-life of the exponential moving average.
_HALF_LIFE_SECONDS = 0.06


class TemporalSmoother:
    """An exponential moving average of scores, applied only to static pixels so that motion causes no ghosting."""

    def __init__(self) -> None:
        self._previous: tuple[Array, Array, float] | None = None

    def __call__(self, image: Array, score_u8: Array, time: float) -> Array:
        """Return the smoothed (H, W) `score_u8` of the next RGB frame `image`, at `time` in seconds."""
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        if self._previous and self._previous[0].shape == grey.shape:
            previous_grey, previous_score, previous_time = self._previous
            decay = 0.5 ** ((time - previous_time) / _HALF_LIFE_SECONDS)
            difference = cv2.blur(cv2.absdiff(grey, previous_grey), (5, 5))
            motion_mask = cv2.compare(difference, (_MOTION_THRESHOLD,), cv2.CMP_GT)  # type: ignore[call-overload]
            score_u8 = cv2.copyTo(score_u8, motion_mask, cv2.addWeighted(previous_score, decay, score_u8, 1 - decay, 0))
        self._previous = grey, score_u8.copy(), time
        return score_u8
