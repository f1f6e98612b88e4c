import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from skinseg import load_model, read_image
from tests.helpers.common import (
    COMMAND,
    encode_image,
    get_cli_error,
    make_scene,
    posix_only,
    read_pixels,
    restore_sigint,
    run_cli,
    save_file,
    snapshot_directory,
)

ALL_OUTPUT_ARGUMENTS = ("--output", "mask,overlay,cutout,matte,score")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(directory, *names):
    for seed, name in enumerate(names):
        save_file(directory / name, encode_image(make_scene(seed)[0], "PNG"))


def run_segment(*arguments, expected_status=0):
    return run_cli("segment", "-m", "paper", *arguments, expected_status=expected_status)


@pytest.mark.parametrize("name", ["network", "bayes", "paper"])
def test_cli_outputs_match_api(tmp_path, face, name):
    image_path = save_file(tmp_path / "in/a.jpg", face)
    run_cli(
        "segment", "in", "-o", "out", "-m", name, *ALL_OUTPUT_ARGUMENTS, "--threshold", 0.4, "--cleanup", "--grow", 0.02
    )
    image = read_image(image_path)
    result = load_model(name).segment(image, threshold=0.4, cleanup=True, grow=0.02)
    assert 0.1 < result.mask.mean() < 1
    assert np.array_equal(read_pixels("out/a.png"), result.mask * 255)
    assert np.array_equal(read_pixels("out/a.score.png"), np.rint(result.score * 255))
    assert np.array_equal(
        read_pixels("out/a.cutout.png"), np.dstack([image, result.mask * 255]) * result.mask[..., None]
    )
    assert np.array_equal(read_pixels("out/a.matte.png"), np.rint(result.matte * 255))
    tinted = np.where(result.mask[..., None], image / 2 + (0, 115, 59), image)
    assert np.abs(read_pixels("out/a.overlay.jpg") - tinted).mean() < 6


def test_feather_softens_cutout_and_matte(tmp_path, face):
    save_file(tmp_path / "a.png", face)
    for output_directory, feather in (("hard", 0), ("soft", 0.05)):
        run_segment("a.png", "-o", output_directory, *ALL_OUTPUT_ARGUMENTS, "--feather", feather)
    assert np.array_equal(read_pixels("soft/a.png"), read_pixels("hard/a.png"))
    assert read_pixels("soft/a.cutout.png")[..., 3].sum() < 0.9 * read_pixels("hard/a.cutout.png")[..., 3].sum()
    assert read_pixels("soft/a.matte.png").sum() < 0.9 * read_pixels("hard/a.matte.png").sum()


def test_video_candidates_are_reported_and_text_is_ignored(tmp_path):
    write_images(tmp_path / "in", "a.jpg")
    files = {"a.ts": b"Get<T>();", "LICENSE": b"GNU", "b.ts": bytes(400), "c.braw": b"?", "d.bin": b"\x1aE\xdf\xa3"}
    for name, content in files.items():
        save_file(tmp_path / "in" / name, content)
    messages = run_segment("in", "-o", "out", expected_status=1).stderr
    assert [name for name in files if name in messages] == ["b.ts", "c.braw", "d.bin"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs long paths")
def test_directory_depth_above_recursion_limit(tmp_path):
    deep_path = "d/" * 1100
    subprocess.run(["mkdir", "-p", deep_path], check=True)
    try:
        (tmp_path / deep_path / "a.png").write_bytes(encode_image(make_scene(0)[0], "PNG"))
        assert f"{deep_path[2:]}a.png" in run_segment("d", "--stats", "-").stdout
    finally:
        subprocess.run(["rm", "-rf", "d"], check=True)


def test_outputs_have_no_source_metadata(tmp_path, face):
    exif = Image.Exif()
    exif[0x010F], exif.get_ifd(0x8825)[1] = "SecretCamera", "N"
    save_file(tmp_path / "a.jpg", face, exif=exif)
    run_segment("a.jpg", "-o", "out", *ALL_OUTPUT_ARGUMENTS)
    for path in (tmp_path / "out").iterdir():
        with Image.open(path) as image:
            assert not image.getexif() and b"SecretCamera" not in path.read_bytes()


@pytest.mark.parametrize(
    ("names", "arguments", "expected"),
    [
        (["in/a.jpg", "in/sub/a.jpg"], ["in"], ["a.png", "sub/a.png"]),
        (["in/a.jpg", "in/a.bmp", "in/b.v1.JPG"], ["in"], ["a.jpg.png", "a.bmp.png", "b.v1.png"]),
        (["x/a.jpg", "y/b.jpg"], ["x", "y/"], ["x/a.png", "y/b.png"]),
        (["x/a.jpg", "y/a.jpg", "y/b.jpg"], ["x/a.jpg", "y/a.jpg", "y/b.jpg"], ["x/a.png", "y/a.png", "b.png"]),
        (["in/a.jpg"], ["in", "in/a.jpg", "./in"], ["a.png"]),
        (["in/a.jpg", "out/b.jpg"], ["in", "out"], ["a.png", "b.jpg"]),
        (["in/a.jpg", "in/a.png/b.jpg"], ["in"], ["a.jpg.png", "a.png/b.png"]),
        (["in/a.jpg", "in/._a.jpg", "in/.git/b.jpg", "in/__MACOSX/c.jpg", "in/notes.txt"], ["in"], ["a.png"]),
    ],
)
def test_output_names(tmp_path, names, arguments, expected):
    write_images(tmp_path, *names)
    run_segment(*arguments, "-o", "out")
    assert sorted(snapshot_directory(tmp_path / "out")) == sorted(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that allows any name")
def test_unusual_file_names_get_unique_outputs(tmp_path):
    names = [
        "L" * 251 + ".png",
        "L" * 250 + "M.png",
        "\udce9\n.jpg",
        "-皮肤 100%.jpg",
        "A.jpg",
        "a.jpg",
        "b.jpg",
        "b.score.jpg",
    ]
    write_images(tmp_path / "in", *names)
    run_segment("in", "-o", "out", *ALL_OUTPUT_ARGUMENTS, "--stats", "s.csv", "--coco", "c.json")
    assert len({name.lower() for name in snapshot_directory(tmp_path / "out")}) == 5 * len(names)


@pytest.mark.parametrize("output_directory", ["in", "in/masks", "."])
def test_overlapping_input_and_output_directories(tmp_path, output_directory):
    write_images(tmp_path / "in", "a.png", "b.jpg")
    before = snapshot_directory(tmp_path)
    run_segment("in", "-o", output_directory, *ALL_OUTPUT_ARGUMENTS, "--overwrite")
    after = snapshot_directory(tmp_path)
    assert before.items() <= after.items() and len(after) == 12
    assert "0 segmented, 2 up to date" in run_segment("in", "-o", output_directory, *ALL_OUTPUT_ARGUMENTS).stdout
    assert snapshot_directory(tmp_path) == after


@posix_only
def test_symlinks_cause_no_loop_or_input_overwrite(tmp_path):
    write_images(tmp_path / "out", "a.png")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").symlink_to("../out/a.png")
    (tmp_path / "in/loop").symlink_to(".")
    before = (tmp_path / "out/a.png").read_bytes()
    assert "1 segmented" in run_segment("in", "-o", "out", "--overwrite").stdout
    assert (tmp_path / "out/a.png").read_bytes() == before


@pytest.mark.parametrize("is_edited", [False, True])
def test_external_or_edited_output_needs_overwrite(tmp_path, is_edited):
    write_images(tmp_path, "a.jpg")
    run_segment("a.jpg", "-o", "out")
    generated_bytes = (tmp_path / "out/a.png").read_bytes()
    external_bytes = (
        generated_bytes[:60] + b"edit" + generated_bytes[64:] if is_edited else encode_image(make_scene(5)[1], "PNG")
    )
    save_file(tmp_path / "out/a.png", external_bytes)
    assert "--overwrite" in get_cli_error("segment", "a.jpg", "-o", "out")
    assert (tmp_path / "out/a.png").read_bytes() == external_bytes
    run_segment("a.jpg", "-o", "out", "--overwrite")
    assert (tmp_path / "out/a.png").read_bytes() == generated_bytes


def test_rerun_replaces_stale_mask(tmp_path):
    image_path = save_file(tmp_path / "in/a.bmp", make_scene(0)[0])
    for options in ([], ["-m", "bayes"], ["--threshold", "0.9"], ["--cleanup"], []):
        assert "1 segmented" in run_segment("in", "-o", "out", *options).stdout
        assert "1 up to date" in run_segment("in", "-o", "out", *options).stdout
    stat = image_path.stat()
    os.utime(save_file(image_path, make_scene(1)[0]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "--overwrite" in run_segment("in", "-o", "out", expected_status=1).stderr
    assert "1 segmented" in run_segment("in", "-o", "out", "--overwrite").stdout
    same_stem_path = save_file(tmp_path / "in/a.jpg", make_scene(2)[0])
    run_segment("in", "-o", "out")
    same_stem_path.write_bytes(b"broken")
    run_segment("in", "-o", "out", expected_status=1)
    assert sorted(snapshot_directory(tmp_path / "out")) == ["a.bmp.png", "a.jpg.png"]


def test_batch_continues_after_invalid_inputs(tmp_path):
    write_images(tmp_path / "in", "a.jpg", "z.jpg")
    save_file(tmp_path / "in/m.jpg", b"")
    save_file(tmp_path / "in/grey.png", make_scene(0)[0][..., 0])
    result = run_segment("in", "missing", "-o", "out", expected_status=1)
    assert result.stdout == "3 segmented, 0 up to date, 2 failed\n"
    prefixes = [
        "error: missing: no such",
        "warning: in/grey.png: it has no colour",
        "error: in/m.jpg: the file is empty",
    ]
    assert all(
        line.replace(os.sep, "/").startswith(prefix)
        for line, prefix in zip(result.stderr.splitlines(), prefixes, strict=True)
    )


def test_full_disk_leaves_no_partial_file(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_images(tmp_path, "a.jpg")
    monkeypatch.setattr(os, "replace", raise_disk_full)
    monkeypatch.setattr(os, "link", raise_disk_full)
    assert "No space left" in get_cli_error("segment", "a.jpg", "-o", "out", "-m", "paper")
    assert snapshot_directory(tmp_path / "out") == {}


@posix_only
@pytest.mark.parametrize("image_count", [80, 210], ids=["threads", "processes"])
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_interrupted_batch_resumes_to_identical_outputs(tmp_path, image_count, signal_name):
    write_images(tmp_path / "in", *(f"{index}.png" for index in range(image_count)))
    command = [*COMMAND, "segment", "in", "--jobs", "2", "--stats", "out/s.csv", "-o", "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore_sigint, process_group=0) as process:
        while len(list(tmp_path.glob("out/*.png"))) < 10 and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(getattr(signal, signal_name))
        # Repeated Ctrl-C, which a terminal sends to the entire process group.
        while signal_name == "SIGINT" and process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.005)
        # The pipe closes only after the workers have exited too.
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert all(read_pixels(path).shape == (48, 64) for path in tmp_path.glob("out/*.png"))
    subprocess.run(command, check=True, capture_output=True)
    run_cli("segment", "in", "--jobs", "1", "--stats", "whole/s.csv", "-o", "whole")
    assert snapshot_directory(tmp_path / "out") == snapshot_directory(tmp_path / "whole")
