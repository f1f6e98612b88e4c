"""Tests of resuming tables after an interrupt, a killed process or a full disk, and of input list files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from skinseg import Model
from skinseg.cli.main import main
from skinseg.inference.table_outputs import Journal, get_journal_path
from tests.helpers.common import (
    get_cli_error,
    make_scene,
    posix_only,
    read_csv_rows,
    run_cli,
    save_file,
    snapshot_directory,
)

IMAGE_COUNT = 6


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch, face):
    monkeypatch.chdir(tmp_path)
    for index in range(IMAGE_COUNT):
        save_file(tmp_path / f"in/{index}.png", face[index:] if index != 1 else face * 0)


@pytest.fixture
def model_calls(monkeypatch):
    """Counts the calls of `Model.segment_with_options`. The call at `interrupt_index` raises KeyboardInterrupt."""

    class CallCounter:
        count, interrupt_index = 0, None

    def count_call(*arguments, segment=Model.segment_with_options, **options):
        if CallCounter.count == CallCounter.interrupt_index:
            CallCounter.interrupt_index = None
            raise KeyboardInterrupt
        CallCounter.count += 1
        return segment(*arguments, **options)

    monkeypatch.setattr(Model, "segment_with_options", count_call)
    return CallCounter


def build_command(directory, *options):
    tables = [f"--stats={directory}/s.csv", f"--faces={directory}/f.csv", f"--coco={directory}/c.json"]
    return ["segment", "in", "-j1", *tables, *options]


def assert_equals_uninterrupted_run(*options):
    run_cli(*build_command("expected", *options))
    assert snapshot_directory(Path("out")) == snapshot_directory(Path("expected"))


@pytest.mark.parametrize("options", [(), ("-o", "masks")])
def test_rerun_after_interrupt_computes_only_missing_rows(tmp_path, model_calls, options):
    model_calls.interrupt_index = 4
    run_cli(*build_command("out", *options), expected_status=1)
    assert len(read_csv_rows(tmp_path / "out/s.csv")) == len(json.loads(Path("out/c.json").read_text())["images"]) == 4
    for summary in ("2 segmented, 4 up to date", "0 segmented, 6 up to date"):
        assert summary in run_cli(*build_command("out", *options)).stdout and model_calls.count == IMAGE_COUNT
    assert_equals_uninterrupted_run()


def test_interrupt_never_shortens_table(tmp_path, model_calls):
    run_cli(*build_command("out"))
    previous, options = read_csv_rows(tmp_path / "out/s.csv"), ("--threshold", 0.9, "--overwrite")
    model_calls.interrupt_index = IMAGE_COUNT + 2
    run_cli(*build_command("out", *options), expected_status=1)
    assert read_csv_rows(tmp_path / "out/s.csv") == previous
    assert "4 segmented" in run_cli(*build_command("out", *options)).stdout
    assert_equals_uninterrupted_run(*options)


def test_interrupt_keeps_table_without_provenance_and_writes_valid_json_to_stdout(tmp_path, model_calls):
    path, model_calls.interrupt_index = save_file(tmp_path / "s.csv", b"earlier rows"), 2
    result = run_cli("segment", "in", "-j1", "--stats", path, "--coco", "-", "--overwrite", expected_status=1)
    assert path.read_bytes() == b"earlier rows" and len(json.loads(result.stdout)["images"]) == 2


def run_with_prelude(prelude, arguments):
    script = f"{prelude}\nfrom skinseg.cli.main import run; run()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


# The functions that run between the rows, and between the steps that write a table.
@pytest.mark.parametrize(
    ("function", "call_index", "missing_count"),
    [("skinseg.Model.segment_with_options", 4, 2), ("os.link", 0, 0), ("skinseg.io.overwrite.write_bytes", 1, 0)],
)
def test_rerun_after_kill_computes_only_missing_rows(model_calls, function, call_index, missing_count):
    prelude = f"""import itertools, os, skinseg.io.overwrite
def kill(*args, function={function}, indices=itertools.count(), **options):
    return os._exit(9) if next(indices) == {call_index} else function(*args, **options)
{function} = kill"""
    assert run_with_prelude(prelude, build_command("out")).returncode == 9
    run_cli(*build_command("out"))
    assert model_calls.count == missing_count
    assert_equals_uninterrupted_run()


@posix_only
def test_full_disk_keeps_table_and_finished_rows(tmp_path, model_calls):
    command = ["segment", "in", "-j1", "-mpaper", "--stats", "out/s.csv"]
    run_cli(*command)
    previous = Path("out/s.csv").read_bytes()
    for seed in range(10):
        save_file(tmp_path / f"in/new{seed}.png", make_scene(seed)[0])
    size_limit = os.path.getsize(get_journal_path("out/s.csv")) + 1000
    result = run_with_prelude(
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [{size_limit}] * 2)", command
    )
    assert result.returncode == 1 and result.stderr.startswith("error: out/s.csv: cannot write it")
    assert Path("out/s.csv").read_bytes().startswith(previous)
    model_calls.count = 0
    run_cli(*command)
    assert 0 < model_calls.count < 10
    assert Path("out/s.csv").read_bytes() == run_cli(*command[:-1], "-").stdout_bytes


def test_rows_are_reused_by_content_and_settings(tmp_path, model_calls):
    run_cli(*build_command("out"))
    os.rename("in/0.png", "in/renamed.png")
    shutil.copy("in/2.png", "in/copy.png")
    save_file(tmp_path / "in/new.png", make_scene(0)[0])
    assert "1 segmented, 7 up to date" in run_cli(*build_command("out")).stdout
    assert_equals_uninterrupted_run()
    for options in (["--threshold", 0.7], ["--faces", os.devnull], []):
        assert "8 segmented" in run_cli("segment", "in", "--coco", "out/c.json", *options).stdout


def test_finished_video_is_not_decoded_again(model_calls):
    command = "segment", "in", "--fps", 5, "-mpaper", "--stats", "s.csv", "-o", "masks"
    run_cli(*command)
    assert (
        "1 up to date" in run_cli(*command).stdout
        and model_calls.count == len(read_csv_rows(Path("s.csv"))) == IMAGE_COUNT
    )


@pytest.mark.parametrize("options", [(), ("-o", "masks")])
def test_input_modified_after_its_check_gets_no_row(tmp_path, monkeypatch, options):
    run_cli("segment", "in/0.png", "--stats", "s.csv")

    def modify_input(*arguments, segment=Model.segment_with_options, **keywords):
        save_file(tmp_path / "in/5.png", make_scene(0)[0])
        return segment(*arguments, **keywords)

    monkeypatch.setattr(Model, "segment_with_options", modify_input)
    assert "5.png: it was modified" in get_cli_error("segment", "in", "-j1", "--stats", "s.csv", *options)
    assert len(read_csv_rows(tmp_path / "s.csv")) == IMAGE_COUNT - 1


def test_second_process_cannot_write_same_table():
    journal = Journal("s.csv")
    try:
        assert "s.csv" in get_cli_error("segment", "in", "--stats", "s.csv")
    finally:
        journal.close()
    assert os.listdir() == ["in"]


@posix_only
def test_journal_inherits_table_permissions():
    run_cli("segment", "in/0.png", "--stats", "s.csv")
    os.chmod("s.csv", 0o600)
    run_cli("segment", "in", "--stats", "s.csv")
    assert os.stat(get_journal_path("s.csv")).st_mode & 0o777 == 0o600


@given(data=st.data(), is_truncated=st.booleans())
def test_damaged_journal_yields_only_intact_entries(tmp_path_factory, data, is_truncated):
    table_path = str(tmp_path_factory.mktemp("journal") / "s.csv")
    entries = {("settings", str(index)): [b"[%d]\n" % index] * (index + 1) for index in range(4)}
    journal, path, end_offsets = Journal(table_path), Path(get_journal_path(table_path)), []
    for key, lines in entries.items():
        for line in lines:
            journal.append(line)
        journal.commit_entry(key, "a\n#.jpg")
        end_offsets.append(path.stat().st_size)
    journal.close()
    content, offset = path.read_bytes(), data.draw(st.integers(0, end_offsets[-1] - 1))
    path.write_bytes(content[:offset] if is_truncated else content[:offset] + b"\0" + content[offset + 1 :])
    journal = Journal(table_path)
    recovered = {key: list(journal.read_lines(key)) for key in entries if key in journal}
    journal.close()
    assert recovered.items() <= entries.items() and sum(end <= offset for end in end_offsets) <= len(recovered) < len(
        entries
    )


@pytest.mark.parametrize(
    ("template", "encoding"),
    [("{}\n", "utf-8"), ('"{}"\r\n\r\n', "utf-8-sig"), (" {} \r\n", "utf-16"), ("{}\r", "cp1252"), ("{}\0", "utf-8")],
)
def test_list_file_equals_directory(tmp_path, template, encoding):
    save_file(tmp_path / "in/sub/café 1.png", make_scene(0)[0])
    lines = "".join(template.format(path) for path in sorted(Path("in").rglob("*.png")))
    save_file(tmp_path / "list.txt", lines.encode(encoding))
    run_cli("segment", "--files-from", "list.txt", "-mpaper", "-o", "out", "--stats", "out/s.csv")
    run_cli("segment", "in", "-mpaper", "-o", "expected", "--stats", "expected/s.csv")
    assert snapshot_directory(tmp_path / "out") == snapshot_directory(tmp_path / "expected")


def test_list_file_errors(tmp_path):
    result = CliRunner().invoke(main, ["segment", "--files-from", "-", "-o", "out"], input="in/0.png\nmissing.png\n")
    assert "missing.png: no such file" in result.stderr and os.listdir("out") == ["0.png"]
    assert "no paths" in get_cli_error("segment", "--files-from", save_file(tmp_path / "empty.txt", b"\n"), "-o", "out")
    path = save_file(tmp_path / "list.txt", b"in/0.png")
    assert "it is an input" in get_cli_error("segment", "--files-from", path, "--stats", path, "--overwrite")
    assert "--files-from" in run_cli("segment", path, "-o", "out", expected_status=2).stderr
