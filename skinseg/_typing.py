"""Type aliases that every layer uses."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:  # `--help` imports this module, and must not load NumPy.
    import numpy as np

# OpenCV's stubs erase dtypes, so shapes and dtypes are given in the docstrings instead.
Array: TypeAlias = "np.ndarray[Any, Any]"
StrPath = str | os.PathLike[str]
