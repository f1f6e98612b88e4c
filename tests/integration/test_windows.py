"""The behaviour of Windows, simulated with mocks on any platform."""

import errno
import io
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from skinseg import Model
from skinseg.cli.main import main
from skinseg.io.streams import peek_stream
from tests.helpers.common import (
    COMMAND,
    get_cli_error,
    make_scene,
    read_csv_rows,
    run_cli,
    save_file,
    snapshot_directory,
)

SEGMENT_ARGUMENTS = ["segment", "-m", "paper"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a.png", "b.png")):
        save_file(tmp_path / name, make_scene(seed)[0])


def simulate_windows(monkeypatch, *modules):
    """Patch `sys.platform` only in `modules`, since other libraries would otherwise call the Windows API."""

    class WindowsSys:
        platform = "win32"

        def __getattr__(self, name):
            return getattr(sys, name)

    for module in modules:
        monkeypatch.setattr(f"skinseg.{module}.sys", WindowsSys())


def test_pipe_reported_as_seekable_loses_no_bytes():
    class WindowsPipe(io.FileIO):
        def seekable(self):
            return True

        def seek(self, *_):
            return 0

    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, data := bytes(range(100)))
    os.close(write_descriptor)
    with WindowsPipe(read_descriptor) as pipe:
        stream = peek_stream(pipe)[1]
        assert not stream.seekable() and stream.read() == data


@pytest.mark.compatibility
def test_wildcards_are_expanded_only_in_inputs(tmp_path, monkeypatch):
    simulate_windows(monkeypatch, "cli.main", "cli.segment")
    monkeypatch.setattr("click.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    for name in ("a.png", "b.png"):
        for directory in ("masks", "predicted"):
            save_file(tmp_path / directory / name, make_scene(0)[1])
    evaluate_arguments = ["evaluate", "--masks", "masks", "--predictions", "predicted", "--mask-pattern", "*.png"]
    for arguments in (evaluate_arguments, [*SEGMENT_ARGUMENTS, "*.png", "--stats", "s.csv"]):
        monkeypatch.setattr(sys, "argv", ["skinseg", *arguments])
        assert not main(standalone_mode=False)
    assert [row["source"] for row in read_csv_rows(tmp_path / "s.csv")] == ["a.png", "b.png"]


def test_redirected_output_is_utf8(tmp_path):
    for name in ("皮肤/a.png", "b/b.png"):
        for directory in ("masks", "predicted"):
            save_file(tmp_path / directory / name, make_scene(0)[1])
    command = [*COMMAND, "evaluate", "--masks", "masks", "--predictions", "predicted", "--by-folder"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0 and "皮肤" in result.stdout.decode()


def test_table_open_in_spreadsheet_fails_before_batch(tmp_path, monkeypatch):
    run_cli(*SEGMENT_ARGUMENTS, "a.png", "--stats", "s.csv")
    previous = snapshot_directory(tmp_path)

    def replace_unless_open(source, target, replace=os.replace):
        if os.path.basename(target) == "s.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    simulate_windows(monkeypatch, "io.filesystem")
    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(Model, "segment_with_options", lambda *_, **__: pytest.fail("the batch started"))
    assert "close any program" in get_cli_error(*SEGMENT_ARGUMENTS, ".", "--stats", "s.csv")
    assert snapshot_directory(tmp_path) == previous


@pytest.mark.skipif(sys.platform != "linux", reason="lists open files in /proc")
def test_files_are_closed_before_rename(monkeypatch):
    renamed_paths = []

    def replace_closed_file(source, target, replace=os.replace):
        open_paths = {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
        assert not open_paths & {os.path.realpath(source), os.path.realpath(target)}
        renamed_paths.append(target)
        replace(source, target)

    simulate_windows(monkeypatch, "io.filesystem")
    monkeypatch.setattr(os, "replace", replace_closed_file)
    for threshold in (0.5, 0.6):
        run_cli(*SEGMENT_ARGUMENTS, "a.png", "-o", "out", "--coco", "c.json", "--threshold", threshold)
    assert {"out/a.png", "c.json"} <= set(renamed_paths)


@pytest.mark.compatibility
@pytest.mark.parametrize(
    "arguments", [("a.png", "--stats", "-"), (".", "--fps", "5", "--coco", "-"), ("a.png", "-o", "-")]
)
def test_closed_pipe_reported_as_einval_exits_quietly(monkeypatch, capsys, arguments):
    class ClosedPipe(io.FileIO):
        def write(self, _):
            raise OSError(errno.EINVAL, "Invalid argument")

    simulate_windows(monkeypatch, "exceptions")
    with ClosedPipe("stdout", "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", SimpleNamespace(buffer=pipe, fileno=pipe.fileno, isatty=pipe.isatty))
        assert main([*SEGMENT_ARGUMENTS, *arguments], standalone_mode=False) == 141
    assert capsys.readouterr().err == ""


def test_null_device_is_distinguished_from_piped_stdout():
    script = f"""import os, stat
def clear_identity(function):
    def get_status(*args, **options):
        status = function(*args, **options)
        is_device = stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode)
        return os.stat_result((status.st_mode, 0, 0, *status[3:])) if is_device else status
    return get_status
os.stat, os.fstat, os.devnull = clear_identity(os.stat), clear_identity(os.fstat), {os.devnull.upper()!r}
from skinseg.cli.main import run; run()"""
    result = subprocess.run(
        [sys.executable, "-c", script, *SEGMENT_ARGUMENTS, "a.png", "--stats", os.devnull], capture_output=True
    )
    assert result.stdout.strip() == b"1 segmented, 0 up to date, 0 failed"
