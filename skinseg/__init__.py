"""Skin segmentation for images and video.

Example:
    model = skinseg.load_model()
    mask = model.segment(skinseg.read_image("photo.jpg")).mask
"""

import lazy_loader

from skinseg.version import __version__ as __version__

# The API is listed in __init__.pyi, and imported on first use so that `skinseg --help` loads no array library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
