"""Lower bounds, which perform only skinseg's input and output, and the baseline for the paper's experiment.

python -m scripts.benchmarks.lower_bounds FUNCTION ARGUMENT...
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import simplejpeg

from skinseg.io.image.encoding import encode_png
from skinseg.parallel import configure_allocator, map_in_threads

_CCP_SKIN_CLASS = 41


def copy_images(input_directory: str, mask_directory: str, output_directory: str) -> None:
    """Decode each JPEG in `input_directory`, and encode a mask from `mask_directory` into `output_directory`.

    It uses all cores and the same codecs as skinseg.
    """
    cv2.setNumThreads(1)
    Path(output_directory).mkdir()
    masks: list[Any] = [cv2.imread(str(file), cv2.IMREAD_UNCHANGED) for file in Path(mask_directory).glob("*.png")]

    def copy_image(item: tuple[int, Path]) -> None:
        index, file = item
        simplejpeg.decode_jpeg(file.read_bytes())
        Path(output_directory, f"{file.stem}.png").write_bytes(encode_png(masks[index % len(masks)]))

    list(map_in_threads(copy_image, enumerate(sorted(Path(input_directory).iterdir())), prefetch=8))


def copy_video(input_path: str, output_path: str = "") -> None:
    """Decode `input_path` to RGB, and re-encode it if `output_path` is not empty."""
    from skinseg.io.video.reader import read_frames
    from skinseg.io.video.writer import EncoderFrame, open_mp4_writer

    with ExitStack() as stack:
        write_frame = stack.enter_context(open_mp4_writer(output_path)) if output_path else None
        for frame in read_frames(input_path):
            if write_frame:
                write_frame(EncoderFrame(frame.image), frame)


def _read_labelled_pixels(ccp_directory: str, pair: dict[str, str]) -> tuple[Any, Any]:
    from scipy.io import loadmat

    image: Any = cv2.imread(f"{ccp_directory}/photos/{pair['image']}", cv2.IMREAD_COLOR_RGB)
    class_ids = loadmat(f"{ccp_directory}/annotations/pixel-level/{pair['mask']}")["groundtruth"]
    return image.reshape(-1, 3), class_ids.ravel() == _CCP_SKIN_CLASS


def run_reference_implementation(ccp_directory: str, split_path: str, evaluation_path: str) -> None:
    """Run `scripts.literal_paper` on the images in `ccp_directory`, with the subsets in `split_path`.

    Raises SystemExit if its confusion counts differ from those in `evaluation_path`.
    """
    from scripts import literal_paper

    split_record = json.loads(Path(split_path).read_text())
    train, validation, test = (
        [_read_labelled_pixels(ccp_directory, pair) for pair in split_record[name]]
        for name in ("train", "validation", "test")
    )
    classifiers = {space: literal_paper.fit_classifier(space, train, validation) for space in literal_paper.SPACES}
    actual = {
        name: [entry[key] for key in ("tp", "fp", "fn", "tn")]
        for name, entry in json.loads(Path(evaluation_path).read_text())["models"].items()
    }
    if (expected := literal_paper.compute_confusion_counts(classifiers, test)) != actual:
        raise SystemExit(f"confusion counts differ: the transcription has {expected}, skinseg has {actual}")


if __name__ == "__main__":
    configure_allocator()
    globals()[sys.argv[1]](*sys.argv[2:])
