"""Write a sample image into DIRECTORY: NASA's public-domain portrait of Eileen Collins, from scikit-image."""

import sys
from pathlib import Path

from skimage import data

from skinseg.io.filesystem import write_bytes
from skinseg.io.image.encoding import encode_png

if __name__ == "__main__":
    write_bytes(Path(sys.argv[1], "astronaut.png"), encode_png(data.astronaut()))
