"""Print the default model's single-threaded milliseconds per image.

python -m scripts.benchmarks.single_thread CHECKOUT_DIRECTORY IMAGE_DIRECTORY
"""

import sys
import time
from pathlib import Path

import cv2


def main(checkout_directory: str, image_directory: str) -> None:
    """Time the code in `checkout_directory` on the images in `image_directory`, on one thread."""
    sys.path.insert(0, checkout_directory)
    import skinseg

    cv2.setNumThreads(1)
    model, images = skinseg.load_model(), [skinseg.read_image(file) for file in Path(image_directory).iterdir()]
    start = time.perf_counter()
    for image in images:
        model.segment(image)
    print(1000 * (time.perf_counter() - start) / len(images))


if __name__ == "__main__":
    main(*sys.argv[1:])
