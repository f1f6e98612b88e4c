import io

import numpy as np
import pytest

from skinseg import SkinsegError
from skinseg.io.streams import peek_stream
from skinseg.io.video.frames import read_frame_directory
from tests.helpers.common import encode_image, save_file


def test_frame_directory_order_and_timestamps(tmp_path):
    for number in (10, 9, 100, 1):
        save_file(tmp_path / f"take2_{number}.png", np.full((4, 4, 3), number, np.uint8))
    save_file(tmp_path / "masks/0.png", np.zeros((4, 4), np.uint8))
    frames = list(read_frame_directory(tmp_path, 29.97))
    assert [frame.image[0, 0, 0] for frame in frames] == [1, 9, 10, 100]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(4) / 29.97)


def test_empty_directory_or_invalid_fps_raises(tmp_path):
    with pytest.raises(SkinsegError, match="no images"):
        next(read_frame_directory(tmp_path, 25))
    for fps in (0, -1, np.nan, np.inf):
        with pytest.raises(ValueError, match="fps must be"):
            read_frame_directory(tmp_path, fps)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "BMP", "PPM", "GIF", "TIFF", "AVIF"])
def test_piped_image_is_not_detected_as_video(face, file_format):
    data = encode_image(face, file_format)
    pipe = io.BytesIO(data)
    pipe.seekable = lambda: False
    is_video, stream = peek_stream(pipe)
    assert not is_video and stream.read() == data
