"""The public `measure` function, which accepts paths and PIL images as well as arrays."""

import os

from PIL import Image

from skinseg._typing import Array, StrPath
from skinseg.core import measurements
from skinseg.core.image import is_bgr
from skinseg.io.image.reader import read_image


def measure(image: "Array | Image.Image | StrPath", mask: Array, *, channels: str = "rgb") -> measurements.Measurements:
    """Measure the amount and apparent colour of the pixels under a mask. Transparent pixels are excluded.

    Parameters
    ----------
    image : ndarray, PIL image or path
        An array with the channel order `channels`; or a PIL image or a path, which is read as by `read_image`.
    mask : (H, W) ndarray
        The pixels to measure: bool, 0 and 1, or 0 and 255.
    channels : {"rgb", "bgr"}
        The channel order of an array `image`.

    Returns
    -------
    Measurements
        The area and colour statistics of the masked pixels.

    Raises
    ------
    ValueError
        If an argument is invalid.
    SkinsegError
        If the file cannot be read.

    Examples
    --------
    >>> import numpy as np, skinseg
    >>> skin = skinseg.measure(np.uint8([[[160, 126, 86], [0, 0, 255]]]), np.array([[True, False]]))
    >>> skin.skin_share, skin.mean_g, round(skin.ita), round(skin.hue), skin.monk
    (0.5, 126.0, 11, 74, 6)
    """
    bgr = is_bgr(channels)
    if isinstance(image, Image.Image | str | os.PathLike):
        image, bgr = read_image(image), False
    return measurements.measure_array(image, mask, bgr=bgr)
