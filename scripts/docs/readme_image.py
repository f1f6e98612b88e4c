"""Render docs/img/example.jpg from two public-domain portraits: NASA's and the US Navy's."""

from pathlib import Path

import cv2
import numpy as np
from matplotlib.cbook import get_sample_data
from skimage import data

import skinseg
from skinseg.core.visualisation import render_overlay
from skinseg.io.image.encoding import encode_jpeg

if __name__ == "__main__":
    navy_portrait = skinseg.read_image(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))[:448, 70:454]
    image = np.hstack(
        [cv2.resize(data.astronaut()[:266, 110:338], (384, 448), interpolation=cv2.INTER_CUBIC), navy_portrait]
    )
    result = skinseg.load_model().segment(image)
    panels = render_overlay(image, result.mask, dict(enumerate(result.faces))), np.dstack([result.matte_levels] * 3)
    figure = cv2.resize(np.hstack(panels), None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA)
    Path("docs/img/example.jpg").write_bytes(encode_jpeg(figure))
