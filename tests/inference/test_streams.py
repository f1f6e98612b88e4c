"""Tests of stdin, stdout and an -o path that is a file."""

import io
import json
import os
import select
import signal
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from click.testing import CliRunner

from skinseg.cli.main import main
from tests.helpers.common import (
    COMMAND,
    import_or_skip,
    make_scene,
    posix_only,
    read_csv_rows,
    read_pixels,
    restore_sigint,
    run_cli,
    save_file,
)

SEGMENT_ARGUMENTS = ["segment", "-m", "paper"]


@pytest.fixture(autouse=True)
def image_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_file(tmp_path / "a.png", make_scene(0)[0]).read_bytes()


def run_with_stdin(data, *arguments):
    return CliRunner().invoke(main, [*SEGMENT_ARGUMENTS, "-", *arguments], input=data, catch_exceptions=False)


@pytest.mark.parametrize(
    ("output_type", "name"), [("mask", "mask.png"), ("overlay", "overlay.jpg"), ("cutout", "c.PNG")]
)
@pytest.mark.compatibility
def test_stdout_and_file_outputs_match_directory_output(tmp_path, image_bytes, output_type, name):
    run_cli(*SEGMENT_ARGUMENTS, "a.png", "-o", "out", "--output", output_type)
    run_cli(*SEGMENT_ARGUMENTS, "a.png", "-o", name, "--output", output_type)
    (expected,) = map(read_pixels, (tmp_path / "out").iterdir())
    result = run_with_stdin(image_bytes, "-o", "-", "--output", output_type)
    assert np.array_equal(read_pixels(io.BytesIO(result.stdout_bytes)), expected) and np.array_equal(
        read_pixels(name), expected
    )
    assert result.stdout_bytes.endswith((b"IEND\xaeB`\x82", b"\xff\xd9")) and (result.exit_code, result.stderr) == (
        0,
        "",
    )


def test_stdout_contains_only_table(tmp_path, image_bytes):
    run_cli(*SEGMENT_ARGUMENTS, "a.png", "--stats", "s.csv")
    assert run_with_stdin(image_bytes, "--stats", "-").stdout_bytes == (tmp_path / "s.csv").read_bytes().replace(
        b"a.png", b"stdin"
    )
    save_file(tmp_path / "b.png", image_bytes)
    assert len(json.loads(run_cli(*SEGMENT_ARGUMENTS, ".", "--coco", "-").stdout)["images"]) == 2
    failed_result = run_with_stdin(b"not an image", "--stats", "-")
    assert (failed_result.exit_code, failed_result.stdout) == (1, "") and failed_result.stderr.startswith(
        "error: stdin: "
    )


def test_different_stdin_image_needs_overwrite(tmp_path, image_bytes):
    assert [
        run_with_stdin(data, "-o", "m.png", "--stats", "s.csv").exit_code for data in (image_bytes, image_bytes)
    ] == [0, 0]
    assert (
        "another source"
        in run_with_stdin(save_file(tmp_path / "b.png", make_scene(1)[0]).read_bytes(), "-o", "m.png").stderr
    )
    assert "another source" in run_with_stdin((tmp_path / "b.png").read_bytes(), "--stats", "s.csv").stderr
    assert (
        "it is an input"
        in run_cli(*SEGMENT_ARGUMENTS, "a.png", "-o", "./a.png", "--overwrite", expected_status=1).stderr
    )


@posix_only
def test_symlink_to_stdout_is_preserved(tmp_path):
    (tmp_path / "link").symlink_to("/dev/stdout")
    with open("captured", "wb") as captured_file:
        subprocess.run([*COMMAND, *SEGMENT_ARGUMENTS, "a.png", "--stats", "link"], stdout=captured_file, check=True)
    assert (tmp_path / "link").is_symlink() and [row["source"] for row in read_csv_rows(tmp_path / "captured")] == [
        "a.png"
    ]


@posix_only
def test_image_output_to_terminal_is_rejected():
    master_fd, slave_fd = os.openpty()
    result = subprocess.run(
        [*COMMAND, *SEGMENT_ARGUMENTS, "a.png", "-o", "-"], stdout=slave_fd, stderr=subprocess.PIPE, text=True
    )
    os.close(master_fd), os.close(slave_fd)
    assert result.returncode == 2 and "terminal" in result.stderr


@contextmanager
def start_stream_process(*arguments):
    """Yield a `segment -` process with `arguments`, and a function that writes one video frame to its stdin."""
    av = import_or_skip("av")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*COMMAND, *SEGMENT_ARGUMENTS, "-", *arguments], bufsize=0, preexec_fn=restore_sigint, **pipes
    ) as process:
        container = av.open(f"pipe:{process.stdin.fileno()}", "w", "nut", options={"flush_packets": "1"})
        stream = container.add_stream("rawvideo", 25, width=64, height=48, pix_fmt="rgb24")

        def send_frame():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_scene(0)[0], "rgb24")))

        try:
            yield process, send_frame
        finally:
            process.kill()
            with suppress(av.FFmpegError):
                container.close()


def read_row_with_timeout(process):
    assert select.select([process.stdout], [], [], 60)[0]
    return process.stdout.readline().split(b",")


@posix_only
def test_live_stream_writes_rows_immediately_and_publishes_on_sigint(tmp_path):
    with start_stream_process("--stats", "-", "--coco", "c.json", "-o", "overlay.mp4", "--output", "overlay") as (
        process,
        send_frame,
    ):
        send_frame()
        assert read_row_with_timeout(process)[0] == b"source"
        for number in range(3):
            assert read_row_with_timeout(process)[:2] == [b'"stdin"', b"%d" % number]
            if number < 2:
                send_frame()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and b"Traceback" not in process.stderr.read()
    assert len(json.loads((tmp_path / "c.json").read_text())["images"]) == 3
    with import_or_skip("av").open("overlay.mp4") as overlay:
        assert len(list(overlay.decode())) == 3


@posix_only
def test_closed_pipe_exits_without_message():
    with start_stream_process("--stats", "-") as (process, send_frame):
        process.stdout.close()
        send_frame()
        assert (process.wait(60), process.stderr.read()) == (141, b"")
