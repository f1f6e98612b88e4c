"""Tests of `segment_frames` and `segment_video` that need no video file."""

import numpy as np
import pytest
from PIL import Image

from skinseg import SkinsegError, load_model, measure, segment_frames, segment_video
from tests.helpers.common import encode_image, make_scene, save_file

PAPER_MODEL = load_model("paper")
IMAGES = [make_scene(seed)[0] for seed in range(7)]


@pytest.mark.parametrize("jobs", [None, 3])
@pytest.mark.compatibility
def test_reused_input_buffer_is_copied(jobs):
    def generate_images():
        buffer = np.empty_like(IMAGES[0])
        for image in IMAGES:
            buffer[:] = image
            yield buffer

    frames = list(segment_frames(generate_images(), "paper", jobs=jobs, fps=10, threshold=0.6))
    assert [(frame.number, frame.time) for frame in frames] == [(number, number / 10) for number in range(7)]
    for frame, image in zip(frames, IMAGES, strict=True):
        assert np.array_equal(frame.image, image)
        assert np.array_equal(frame.mask, PAPER_MODEL.segment(image, threshold=0.6).mask)


def test_iterator_is_not_prefetched():
    image_iterator = iter(IMAGES)
    next(segment_frames(image_iterator, PAPER_MODEL))
    assert next(image_iterator) is IMAGES[1]


@pytest.mark.compatibility
def test_image_representations_give_equal_frames():
    image = IMAGES[0]
    frames = [*segment_frames([image, image / 255, Image.fromarray(image)], PAPER_MODEL)]
    frames += segment_frames([image[..., ::-1], Image.fromarray(image)], PAPER_MODEL, channels="bgr")
    assert len({measure(frame.image, frame.mask) for frame in frames}) == 1 and frames[0].mask.any()
    (transparent_frame,) = segment_frames([np.dstack([image, image[..., 0] * 0])], PAPER_MODEL)
    assert not transparent_frame.mask.any()


def test_frame_mutation_does_not_affect_later_frames():
    noisy_images = [IMAGES[0] + np.uint8(step % 3) for step in range(5)]
    expected_scores = [frame.result.levels for frame in segment_frames(noisy_images, PAPER_MODEL, smooth=True)]
    assert not np.array_equal(expected_scores[-1], PAPER_MODEL.segment(noisy_images[-1]).levels)
    for frame, expected in zip(segment_frames(noisy_images, PAPER_MODEL, smooth=True), expected_scores, strict=True):
        assert np.array_equal(frame.result.levels, expected)
        frame.image[:], frame.result.levels[:], frame.mask[:] = 0, 0, False


def test_frame_mutation_does_not_affect_matte():
    (frame,) = segment_frames(IMAGES[:1], PAPER_MODEL)
    frame.image[:, ::4] = 0
    assert np.array_equal(frame.result.matte, PAPER_MODEL.segment(IMAGES[0]).matte)


def test_unreadable_icc_profile_warns(tmp_path):
    for number in range(2):
        save_file(tmp_path / f"{number}.png", IMAGES[number], icc_profile=b"not a profile" if number else None)
    with pytest.warns(UserWarning, match=r"1\.png.*profile is unreadable") as recorded_warnings:
        assert len(list(segment_video(tmp_path, PAPER_MODEL, fps=25))) == 2
    assert [warning.filename for warning in recorded_warnings] == [__file__]


def encode_animation(file_format, durations, **options):
    """Return the encoded bytes and their frames, which have few enough colours for a GIF."""
    images = [image // 64 * 64 for image in IMAGES[: len(durations)]]
    first, *rest = map(Image.fromarray, images)
    return encode_image(first, file_format, save_all=True, append_images=rest, duration=durations, **options), images


@pytest.mark.parametrize(("file_format", "options"), [("GIF", {}), ("WEBP", {"lossless": True}), ("PNG", {})])
@pytest.mark.compatibility
def test_animated_image_is_read_as_video(tmp_path, file_format, options):
    data, images = encode_animation(file_format, [80, 250, 10, 40, 40], loop=0, **options)
    frames = list(segment_video(save_file(tmp_path / "animation.bin", data), PAPER_MODEL))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.08, 0.33, 0.43, 0.47])
    assert np.array_equal([frame.image for frame in frames], images)
    with pytest.raises(SkinsegError, match="over the limit"):
        next(segment_video(tmp_path / "animation.bin", PAPER_MODEL, max_megapixels=0.001))
    for percent in range(31, 100, 8):
        with pytest.raises(SkinsegError, match="damaged"):
            list(segment_video(save_file(tmp_path / "truncated", data[: len(data) * percent // 100]), PAPER_MODEL))


@pytest.mark.compatibility
def test_animated_avif_is_read_as_video(tmp_path):
    data, images = encode_animation("AVIF", [80, 250, 40], quality=100, subsampling="4:4:4", speed=10)
    frames = list(segment_video(save_file(tmp_path / "a.avif", data), PAPER_MODEL))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.08, 0.33])
    assert np.abs(np.array([frame.image for frame in frames], int) - images).mean() < 1


@pytest.mark.parametrize("jobs", [1, 2, 4])
def test_complete_frames_precede_decode_error(tmp_path, jobs):
    for number, image in enumerate([*IMAGES, b"broken"]):
        save_file(tmp_path / f"{number}.bmp", image)
    numbers = []
    with pytest.raises(SkinsegError, match=r"7\.bmp"):
        for frame in segment_video(tmp_path, PAPER_MODEL, fps=25, jobs=jobs):
            numbers.append(frame.number)
    assert numbers == list(range(7))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: segment_video("a.mp4", PAPER_MODEL, channels="bgr"), "channels must be 'rgb'"),
        (lambda: segment_video(".", PAPER_MODEL), "fps is required"),
        (lambda: segment_video(IMAGES, PAPER_MODEL), "path must be a file path"),
        (lambda: segment_frames("a.mp4", PAPER_MODEL), "use segment_video"),
        (lambda: segment_frames(IMAGES[0], PAPER_MODEL), "wrap a single image"),
        (lambda: segment_frames(IMAGES, len), "model must be"),
        (lambda: segment_frames(IMAGES, PAPER_MODEL, fps=0), "fps must be"),
        (lambda: segment_frames(IMAGES, PAPER_MODEL, jobs=0), "jobs must be"),
        (lambda: segment_frames(IMAGES, PAPER_MODEL, threshold=2), "threshold must be"),
        (lambda: segment_frames(IMAGES, PAPER_MODEL, tracks=True), "not faces"),
        (lambda: next(segment_frames(IMAGES, PAPER_MODEL)).tracks, "pass tracks=True"),
    ],
)
def test_invalid_argument_raises_immediately(call, message):
    with pytest.raises(ValueError, match=message):
        call()
