import struct
from fractions import Fraction

import cv2
import numpy as np
import pytest

from skinseg import SkinsegError, load_model, segment_video
from tests.helpers.common import (
    get_cli_error,
    import_or_skip,
    make_scene,
    read_csv_rows,
    read_pixels,
    run_cli,
    save_file,
    snapshot_directory,
)

av = import_or_skip("av")
IRREGULAR_TIMESTAMPS_MS = [0, 40, 80, 500, 520, 1400]
PAPER_MODEL = load_model("paper")


def write_scene_clip(
    path, timestamps_ms=IRREGULAR_TIMESTAMPS_MS, codec="libx264", pixel_format="yuv420p", shape=(48, 64)
):
    images = [
        cv2.GaussianBlur(make_scene(seed)[0], (0, 0), 2)[: shape[0], : shape[1]].copy()
        for seed in range(len(timestamps_ms))
    ]
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "+faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream(codec, rate=25)
        stream.codec_context.height, stream.codec_context.width, stream.codec_context.pix_fmt = *shape, pixel_format
        stream.codec_context.time_base = Fraction(1, 25 if path.suffix == ".avi" else 1000)
        for image, timestamp_ms in zip(images, timestamps_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = timestamp_ms, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return images


@pytest.mark.compatibility
def test_frames_masks_times_and_overlay(tmp_path):
    clip = tmp_path / "clip.mkv"
    images = write_scene_clip(clip, codec="ffv1", pixel_format="bgr0", shape=(47, 63))
    run_cli("segment", clip, "-o", tmp_path, "-m", "paper", "--output", "mask,overlay", "--stats", tmp_path / "s.csv")
    for frame, image, row in zip(
        segment_video(clip, PAPER_MODEL), images, read_csv_rows(tmp_path / "s.csv"), strict=True
    ):
        assert np.array_equal(frame.image, image) and np.array_equal(frame.mask, PAPER_MODEL.segment(image).mask)
        assert np.array_equal(read_pixels(tmp_path / f"clip/{frame.number:06d}.png") > 0, frame.mask)
        assert frame.time == float(row["timestamp"]) == IRREGULAR_TIMESTAMPS_MS[frame.number] / 1000
    with av.open(str(tmp_path / "clip/overlay.mp4")) as overlay:
        codec = overlay.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 64, 48)
        assert [frame.time for frame in overlay.decode()] == [
            timestamp_ms / 1000 for timestamp_ms in IRREGULAR_TIMESTAMPS_MS
        ]


@pytest.mark.parametrize(
    ("coefficients", "transform"),
    [
        ((0, 1, -1, 0), lambda a: np.rot90(a, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda a: np.rot90(a, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
@pytest.mark.compatibility
def test_rotation_metadata(tmp_path, coefficients, transform):
    def pack_matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    write_scene_clip(tmp_path / "a.mp4")
    prefix, track = (tmp_path / "a.mp4").read_bytes().split(b"tkhd")
    rotated_path = save_file(
        tmp_path / "b.mp4", prefix + b"tkhd" + track.replace(pack_matrix(1, 0, 0, 1), pack_matrix(*coefficients), 1)
    )
    assert np.array_equal(
        next(segment_video(rotated_path, PAPER_MODEL)).image,
        transform(next(segment_video(tmp_path / "a.mp4", PAPER_MODEL)).image),
    )


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")]
)
def test_truncated_video_is_reported(tmp_path, name, codec):
    clip = tmp_path / name
    write_scene_clip(clip, range(0, 1600, 40), codec)
    assert [frame.time for frame in segment_video(clip, PAPER_MODEL)] == pytest.approx(np.arange(40) * 0.04)
    save_file(clip, clip.read_bytes()[: clip.stat().st_size * 3 // 4])
    assert f"{name}: damaged or truncated" in get_cli_error("segment", clip, "-o", tmp_path / "out")
    with pytest.raises(SkinsegError, match="truncated"):
        list(segment_video(clip, PAPER_MODEL))


def test_playlist_is_rejected(tmp_path):
    write_scene_clip(tmp_path / "other.mp4")
    playlist = save_file(tmp_path / "a.mp4", b"ffconcat version 1.0\nfile other.mp4\n")
    assert "a.mp4" in get_cli_error("segment", playlist, "-o", tmp_path / "out")


def test_rerun_restores_missing_and_removes_obsolete_frames(tmp_path):
    directory = tmp_path / "in"
    write_scene_clip(directory / "a.mp4")
    command = "segment", directory, "-o", directory, "-m", "paper", "--output", "mask,overlay"
    run_cli(*command)
    expected_files = snapshot_directory(directory)
    assert "0 segmented, 1 up to date" in run_cli(*command).stdout
    (directory / "a/000003.png").unlink()
    (directory / "a/overlay.mp4").unlink()
    assert "1 segmented, 0 up to date" in run_cli(*command).stdout and snapshot_directory(directory) == expected_files
    write_scene_clip(directory / "a.mp4", IRREGULAR_TIMESTAMPS_MS[:2])
    run_cli(*command, "--overwrite")
    assert sorted(snapshot_directory(directory / "a")) == ["000000.png", "000001.png", "overlay.mp4"]


def test_cli_smoothing_matches_api(tmp_path):
    write_scene_clip(tmp_path / "a.mp4", range(0, 240, 40))
    options = "--smooth", "--grow", 0.03, "--output", "mask,score"
    run_cli("segment", tmp_path / "a.mp4", "-o", tmp_path, "-m", "paper", *options)
    smoothed, unsmoothed = (
        list(segment_video(tmp_path / "a.mp4", PAPER_MODEL, smooth=smooth, grow=0.03)) for smooth in (True, False)
    )
    assert np.array_equal(read_pixels(tmp_path / "a/000005.png") > 0, smoothed[5].mask)
    assert np.array_equal(read_pixels(tmp_path / "a/000005.score.png"), smoothed[5].result.levels)
    assert np.array_equal(smoothed[0].mask, unsmoothed[0].mask)
    assert any(
        (smoothed_frame.result.levels != unsmoothed_frame.result.levels).any()
        for smoothed_frame, unsmoothed_frame in zip(smoothed, unsmoothed, strict=True)
    )
