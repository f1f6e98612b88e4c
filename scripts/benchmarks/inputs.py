"""Benchmark inputs, generated from the datasets on first use and cached in the work directory."""

import compileall
import shutil
import subprocess
from collections.abc import Callable
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.io.filesystem import IMAGE_SUFFIXES, list_files
from skinseg.io.image.encoding import encode_jpeg
from skinseg.io.image.reader import read_image
from skinseg.io.video.frames import FrameTiming
from skinseg.io.video.reader import read_frames
from skinseg.io.video.writer import EncoderFrame, open_mp4_writer

_VERSION_01_COMMIT = "cb41d47"


class BenchmarkInputs:
    def __init__(self, data_directory: Path, ecu_directory: Path, work_directory: Path) -> None:
        self.data_directory = data_directory
        self.ecu_directory = ecu_directory
        self.work_directory = work_directory
        self.output_directory = work_directory / "scratch"

    def prepare_image_directory(self, count: int, size: tuple[int, int]) -> Path:
        """Return a directory of `count` COCO images as JPEGs, resized to `size`, which is (width, height).

        Images wider than 1000 pixels get Gaussian noise, so that their file sizes and colour counts are realistic.
        """

        def write_files(directory: Path) -> None:
            noise = np.random.default_rng(0).normal(0, 3, (size[1], size[0], 3)).astype(np.int8)
            source_directory = self.data_directory / "people/coco"
            for index, name in enumerate(islice(cycle(list_files(source_directory, IMAGE_SUFFIXES)), count)):
                image = cv2.resize(read_image(source_directory / name), size, interpolation=cv2.INTER_CUBIC)
                if size[0] > 1000:
                    image = cv2.add(image, noise, dtype=cv2.CV_8U)
                (directory / f"{index:04d}.jpg").write_bytes(encode_jpeg(image))

        return self._get_or_create_directory(f"{count}-{size[0]}x{size[1]}", write_files)

    def prepare_ecu_subset(self, name: str) -> Path:
        """Return a directory of the ECU images that `<name>.txt` lists."""

        def copy_images(directory: Path) -> None:
            for stem in (self.ecu_directory / f"{name}.txt").read_text().split():
                shutil.copy(self.ecu_directory / f"org/features/{stem}.jpg", directory)

        return self._get_or_create_directory(f"ecu-{name}", copy_images)

    def extract_release(self) -> Path:
        """Return a directory with the package of version 0.1, extracted from the git history."""

        def extract_archive(directory: Path) -> None:
            archive = subprocess.run(
                ["git", "archive", _VERSION_01_COMMIT, "skinseg"], capture_output=True, check=True
            ).stdout
            subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
            compileall.compile_dir(directory, quiet=1)

        return self._get_or_create_directory("release", extract_archive)

    def load_images(self, count: int, size: tuple[int, int]) -> list[Array]:
        """Return the decoded images of `prepare_image_directory(count, size)`."""
        return [read_image(file) for file in sorted(self.prepare_image_directory(count, size).iterdir())]

    def prepare_video(self, frame_count: int, size: tuple[int, int]) -> Path:
        """Return the path of an H.264 video: the sample clip, resized to `size` and looped to `frame_count` frames."""

        def write_files(directory: Path) -> None:
            clip = list(read_frames(self.data_directory / "video" / "book.mkv"))
            with open_mp4_writer(str(directory / "clip.mp4")) as write_frame:
                for index, frame in enumerate(islice(cycle(clip), frame_count)):
                    timing = FrameTiming(index, 1, Fraction(1, 30))
                    write_frame(EncoderFrame(cv2.resize(frame.image, size)), frame._replace(timing=timing))

        return self._get_or_create_directory(f"video-{frame_count}-{size[1]}p", write_files) / "clip.mp4"

    def _get_or_create_directory(self, name: str, write_files: Callable[[Path], None]) -> Path:
        if not (self.work_directory / name).exists():
            partial_directory = self.work_directory / f"{name}.partial"
            partial_directory.mkdir(parents=True, exist_ok=True)
            write_files(partial_directory)
            partial_directory.rename(self.work_directory / name)
        return self.work_directory / name
