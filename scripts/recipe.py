"""The baseline: the HSV and YCrCb skin ranges of common OpenCV tutorials, applied to each image in a directory.

python -m scripts.recipe INPUT_DIRECTORY OUTPUT_DIRECTORY
"""

import os
import sys
from typing import Any

import cv2
import numpy as np


def segment_by_colour_ranges(bgr: Any) -> Any:
    """Return the (H, W) uint8 mask, with 255 for skin, of the (H, W, 3) uint8 image `bgr`."""

    def apply_opening(mask: Any, kernel_size: int) -> Any:
        return cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((kernel_size, kernel_size), np.uint8))

    hsv_mask = cv2.inRange(cv2.cvtColor(bgr, cv2.COLOR_BGR2HSV), np.array([0, 15, 0]), np.array([17, 170, 255]))
    ycrcb_mask = cv2.inRange(cv2.cvtColor(bgr, cv2.COLOR_BGR2YCrCb), np.array([0, 135, 85]), np.array([255, 180, 135]))
    combined_mask = cv2.bitwise_and(apply_opening(hsv_mask, 3), apply_opening(ycrcb_mask, 3))
    return apply_opening(cv2.medianBlur(combined_mask, 3), 4)


def segment_directory(input_directory: str, output_directory: str) -> None:
    """Write a PNG mask of each file under `input_directory` to the same relative path in `output_directory`."""
    for directory, _, names in os.walk(input_directory):
        mask_directory = os.path.join(output_directory, os.path.relpath(directory, input_directory))
        os.makedirs(mask_directory, exist_ok=True)
        for name in names:
            mask = segment_by_colour_ranges(cv2.imread(os.path.join(directory, name)))
            cv2.imwrite(os.path.join(mask_directory, os.path.splitext(name)[0] + ".png"), mask)


if __name__ == "__main__":
    segment_directory(*sys.argv[1:])
