"""Interpreting raw sensor samples: their bit depth, white level and Bayer pattern."""

import numpy as np

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError


def scale_to_uint16(samples: Array, white_level: float) -> Array:
    """Return `samples` as uint16, clipped and scaled so that `white_level` maps to 65535. NaN maps to 0."""
    if white_level == 65535 and samples.dtype.kind == "u":
        return samples.astype(np.uint16, copy=False)
    scaled = np.nan_to_num(samples.astype(np.float32), copy=False).clip(0, white_level)
    scaled *= 65535 / white_level
    return np.rint(scaled, out=scaled).astype(np.uint16)


def estimate_white_level(samples: Array, *, is_tagged: bool) -> tuple[float, list[str]]:
    """Return the value in `samples` that represents white, and a list with a warning if that value is ambiguous.

    Scientific software stores 10 or 12 bits in 16, and floats from 0 to 255, without metadata. A file that declares its
    colour space (`is_tagged`) is assumed to use the full range. Raises SkinsegError for floats far above 65535.
    """
    if samples.dtype.kind == "f":
        return (1, []) if is_tagged else _estimate_float_white_level(samples)
    full_scale, max_value = np.iinfo(samples.dtype).max, int(samples.max())
    if is_tagged and full_scale <= 65535:
        return full_scale, []
    if max_value <= 255:
        return min(full_scale, 255), []
    full_scale = min(full_scale, 65535) if max_value <= 65535 else full_scale
    # If all values are multiples of 257, this is a dark 8-bit image that was scaled to 16 bits.
    if max_value >= 1 << 14 or not (samples % 257).any():
        return full_scale, []
    bits = 10 if max_value < 1 << 10 else 12 if max_value < 1 << 12 else full_scale.bit_length()
    warning = f"its maximum is {max_value} of {full_scale}, so it is read as {bits}-bit; if that is wrong, rescale it"
    return (1 << bits) - 1, [warning]


def _estimate_float_white_level(samples: Array) -> tuple[float, list[str]]:
    # The 99th percentile is used because sharpening and highlights leave a few values above white.
    peak = float(np.percentile(np.nan_to_num(samples[:: 1 + len(samples) // 256].astype(np.float32)), 99))
    if peak > 1.25 * 65535:
        raise SkinsegError(f"its floating-point values reach {peak:.3g}, on no known scale; scale them to 0 to 1")
    white_level = 1 if peak <= 4 else 255 if peak <= 1.25 * 255 else 65535
    if peak <= 1.25 or white_level / 8 <= peak <= 1.25 * white_level:
        return white_level, []
    warning = f"its floating-point values reach {peak:.3g}, so white is assumed to be {white_level}"
    return white_level, [f"{warning}; scale them to 0 to 1"]


MOSAIC_WARNING = "it looks like a raw Bayer mosaic, which is read as greyscale and has no colour; demosaic it first"
_BLOCK_SIZE = 16
_MAX_BLOCKS_PER_AXIS = 16
# The minimum amplitude of the pattern with a period of 2 pixels, relative to that with a period of 4.
_MIN_PATTERN_RATIO = 2


def is_bayer_mosaic(samples: Array) -> bool:
    """Return whether (H, W) `samples` repeat every 2 pixels. In an ordinary image, coarser detail is stronger."""
    row_count, column_count = (length // _BLOCK_SIZE for length in samples.shape)
    if min(row_count, column_count) < 4:
        return False
    blocks = samples[: row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE]
    blocks = blocks.reshape(row_count, _BLOCK_SIZE, column_count, _BLOCK_SIZE).swapaxes(1, 2)
    blocks = blocks[:: 1 + row_count // _MAX_BLOCKS_PER_AXIS, :: 1 + column_count // _MAX_BLOCKS_PER_AXIS]
    # The axes are: the block, then y in steps of 4, 2 and 1, then x likewise.
    phases = blocks.reshape(-1, _BLOCK_SIZE // 4, 2, 2, _BLOCK_SIZE // 4, 2, 2).mean(axis=(1, 4))
    period_2, period_4 = (np.ptp(phases.mean(axis=axes), axis=(1, 2)).mean() for axes in ((1, 3), (2, 4)))
    # A dithered black-and-white image has such a pattern too.
    return bool(period_2 > _MIN_PATTERN_RATIO * period_4 + 0.01 * phases.mean()) and len(np.unique(blocks)) > 2
