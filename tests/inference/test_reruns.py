"""Tests of which outputs a rerun of `segment` replaces and which it preserves."""

import hashlib
import os
import re
import shutil
import subprocess
import zlib

import pytest

from skinseg.io.image.encoding import encode_png, encode_png_chunk
from skinseg.models.model_files import find_model
from tests.helpers.common import (
    COMMAND,
    get_cli_error,
    make_scene,
    read_csv_rows,
    run_cli,
    save_file,
    snapshot_directory,
)


@pytest.fixture(autouse=True)
def input_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, day in enumerate(("day1", "day2")):
        save_file(tmp_path / day / "IMG_1.bmp", make_scene(seed)[0])


def run_segment(*arguments, expected_status=0):
    return run_cli("segment", "-m", "paper", *arguments, expected_status=expected_status)


@pytest.mark.parametrize("first_output_types", ["mask,cutout", "cutout"])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_same_name_from_other_directory_needs_overwrite(tmp_path, first_output_types, is_damaged):
    run_segment("day1", "-o", "m", "--output", first_output_types)
    before = snapshot_directory(tmp_path / "m")
    if is_damaged:
        save_file(tmp_path / "day2/IMG_1.bmp", b"broken")
    message = run_segment("day2", "-o", "m", expected_status=1).stderr
    assert "another source" in message and "--overwrite" in message and snapshot_directory(tmp_path / "m") == before
    run_segment("day2", "-o", "m", "--overwrite", expected_status=int(is_damaged))
    assert snapshot_directory(tmp_path / "m") == before if is_damaged else os.listdir("m") == ["IMG_1.png"]


def test_moved_directory_is_up_to_date(tmp_path):
    run_segment("day1", "-o", "m", "--stats", "s.csv")
    os.rename("day1", "monday")
    assert "1 up to date" in run_segment("monday", "-o", "m", "--stats", "s.csv").stdout
    assert "1 segmented" in run_segment("monday", "-o", "m", "--threshold", 0.8).stdout


def test_failure_from_options_deletes_nothing(tmp_path):
    run_segment("day1", "-o", "m", "--stats", "m/s.csv", "--coco", "m/c.json")
    before = snapshot_directory(tmp_path / "m")
    assert (
        "outside"
        in run_segment(
            "day1", "-o", "m", "--stats", "m/s.csv", "--coco", "m/c.json", "--box", "99,0,5,5", expected_status=1
        ).stderr
    )
    assert snapshot_directory(tmp_path / "m") == before


def test_mask_of_other_input_is_not_sibling_output(tmp_path):
    save_file(tmp_path / "day1/IMG_1.score.bmp", make_scene(3)[0])
    for threshold in (0.5, 0.7):
        run_segment("day1", "-o", "m", "--threshold", threshold, "--overwrite", "-j", 1)
        assert sorted(os.listdir("m")) == ["IMG_1.png", "IMG_1.score.png"]
    run_segment("day1", "-o", "m")


def test_video_keeps_outputs_of_other_sources(tmp_path):
    run_segment("day1", "-o", "m")
    for seed, clip in enumerate(("a/IMG_1", "b/IMG_1")):
        for number in range(3 - seed):
            save_file(tmp_path / clip / f"{number}.bmp", make_scene(seed)[0])
    run_segment("a/IMG_1", "--fps", 5, "-o", "m", "--output", "mask,score")
    before = snapshot_directory(tmp_path / "m")
    assert len(before) == 7
    assert "another source" in run_segment("b/IMG_1", "--fps", 5, "-o", "m", expected_status=1).stderr
    assert snapshot_directory(tmp_path / "m") == before
    run_segment("b/IMG_1", "--fps", 5, "-o", "m", "--overwrite")
    assert sorted(snapshot_directory(tmp_path / "m")) == ["IMG_1.png", "IMG_1/000000.png", "IMG_1/000001.png"]


def test_frames_are_not_written_to_source_directory(tmp_path):
    run_segment("day1", "--fps", 5, "-o", ".")
    assert os.listdir("day1") == ["IMG_1.bmp"]


@pytest.mark.parametrize("option", ["--stats", "--coco"])
def test_table_is_replaced_only_by_superset(tmp_path, option):
    table = tmp_path / "table"
    run_segment("day1/IMG_1.bmp", option, table)
    save_file(tmp_path / "day1/IMG_2.bmp", make_scene(4)[0])
    run_segment("day1", option, table)
    expected = table.read_bytes()
    assert b"IMG_2" in expected
    for other_input in ("day2", "day1/IMG_2.bmp"):
        assert "another source" in get_cli_error("segment", other_input, option, table)
    save_file(table, expected.replace(b"IMG_2", b"Alice"))
    assert "changed since" in get_cli_error("segment", "day1", option, table) and b"Alice" in table.read_bytes()
    run_segment("day1", option, table, "--overwrite")
    assert table.read_bytes() == expected


def test_same_names_and_sizes_are_different_inputs():
    run_segment("day1", "--stats", "s.csv")
    assert "another source" in get_cli_error("segment", "day2", "--stats", "s.csv")


def test_fps_or_smoothing_change_invalidates_frames():
    for options in (["--fps", 5], ["--fps", 5, "--smooth"], ["--fps", 6, "--smooth"]):
        assert "1 segmented" in run_segment("day1", "-o", "m", *options).stdout
        assert "1 up to date" in run_segment("day1", "-o", "m", *options).stdout


def test_duplicate_table_path_is_rejected():
    assert "must be different paths" in run_segment("day1", "--stats", "x", "--coco", "./x", expected_status=2).stderr


def test_failed_video_adds_no_rows(tmp_path):
    save_file(tmp_path / "day2/IMG_2.bmp", b"broken")
    run_segment("day1", "day2", "--fps", 5, "--stats", "s.csv", "--coco", "c.json", expected_status=1)
    assert [row["source"] for row in read_csv_rows(tmp_path / "s.csv")] == ["day1"]
    assert "day2" not in (tmp_path / "c.json").read_text()


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_output_of_earlier_version(tmp_path, version):
    """The provenance record of 0.2 has the input's digest. That of 0.1 does not, so it requires --overwrite."""
    content = hashlib.sha256((tmp_path / "day1/IMG_1.bmp").read_bytes()).hexdigest()
    source = f"source {hashlib.sha256(content.encode()).hexdigest()[:16]} {'a' * 16}; " * (version == "0.2")
    png, chunk_prefix = encode_png(make_scene(0)[0]), f"Software\0{source}".encode()
    checksum = zlib.crc32(png[:-12] + (len(chunk_prefix) + 49).to_bytes(4) + b"tEXt" + chunk_prefix)
    chunk = encode_png_chunk(b"tEXt", chunk_prefix + f"skinseg {'0' * 32} {checksum:08x}".encode())
    previous = save_file(tmp_path / "m/IMG_1.png", png[:-12] + chunk + png[-12:]).read_bytes()
    shutil.copy("m/IMG_1.png", "day1/old.png")
    for directory in ["day2", "day1"][: 1 + (version == "0.1")]:
        assert "--overwrite" in get_cli_error("segment", directory, "-o", "m")
        assert snapshot_directory(tmp_path / "m") == {"IMG_1.png": previous}
    assert "1 segmented" in run_segment("day1", "-o", "m", *["--overwrite"] * (version == "0.1")).stdout
    assert os.listdir("m") == ["IMG_1.png"]


@pytest.mark.parametrize("options", [(), ("--stats", "m/s.csv")])
@pytest.mark.parametrize("is_moved", [False, True])
def test_other_content_at_same_path_replaces_nothing(tmp_path, options, is_moved):
    save_file(tmp_path / "day1/IMG_2.bmp", make_scene(4)[0])
    run_segment("day1", "-o", "m", *options)
    previous = snapshot_directory(tmp_path / "m")
    os.rename("day1", "monday")
    if is_moved:
        assert "2 up to date" in run_segment("monday", "-o", "m", *options).stdout
    os.rename("day2", "day1")
    assert (
        "--overwrite" in run_segment("day1", "-o", "m", *options, expected_status=1).stderr
        and snapshot_directory(tmp_path / "m") == previous
    )


@pytest.mark.parametrize("options", [(), ("--overwrite",)])
def test_truncated_source_keeps_its_mask_and_row(tmp_path, options):
    path, command = save_file(tmp_path / "day1/IMG_2.bmp", make_scene(4)[0]), ("day1", "-o", "m", *options)
    run_segment(*command, "--stats", "m/s.csv")
    previous = snapshot_directory(tmp_path / "m")
    save_file(path, path.read_bytes()[:500])
    assert re.search("IMG_2.png .*is kept", run_segment(*command, expected_status=1).stderr)
    assert re.search(
        "s.csv .*is kept.* IMG_2.bmp", run_segment(*command, "--stats", "m/s.csv", expected_status=1).stderr
    )
    assert snapshot_directory(tmp_path / "m") == previous


@pytest.mark.parametrize("has_journal", [True, False])
def test_truncated_duplicate_keeps_its_row(tmp_path, has_journal):
    shutil.copy("day1/IMG_1.bmp", "day1/IMG_2.bmp")
    run_segment("day1", "--stats", "s.csv")
    save_file(tmp_path / "day1/IMG_1.bmp", b"BM")
    if not has_journal:
        os.unlink(".s.csv.skinseg-rows")
    run_segment("day1", "--stats", "s.csv", "--overwrite", expected_status=1)
    assert len(read_csv_rows(tmp_path / "s.csv")) == 2


def test_failed_input_without_rows_allows_overwrite(tmp_path):
    save_file(tmp_path / "day1/IMG_2.bmp", b"broken")
    run_segment("day1", "--stats", "s.csv", expected_status=1)
    save_file(tmp_path / "day1/IMG_1.bmp", make_scene(4)[0])
    run_segment("day1", "--stats", "s.csv", "--overwrite", expected_status=1)
    assert (tmp_path / "s.csv").read_bytes() == run_segment("day1", "--stats", "-", expected_status=1).stdout_bytes


@pytest.mark.parametrize("options", [(), ("--fps", 5)])
def test_outputs_of_replaced_source_are_never_mixed(tmp_path, options):
    run_segment("day1", "-o", "m", "--output", "mask,cutout", *options)
    previous = snapshot_directory(tmp_path / "m")
    save_file(tmp_path / "day1/IMG_1.bmp", make_scene(4)[0])
    for output_type in ("mask", "score"):
        run_segment("day1", "-o", "m", "--output", output_type, *options, expected_status=1)
        assert snapshot_directory(tmp_path / "m") == previous
    run_segment("day1", "-o", "m", "--overwrite", *options)
    run_segment("day1", "-o", "expected", *options)
    assert snapshot_directory(tmp_path / "m") == snapshot_directory(tmp_path / "expected")


@pytest.mark.parametrize("options", [(), ("--threshold", 0.7)])
def test_edited_mask_does_not_shorten_table(tmp_path, options):
    save_file(tmp_path / "day1/IMG_2.bmp", make_scene(4)[0])
    run_segment("day1", "-o", "m", "--stats", "s.csv")
    previous = read_csv_rows(tmp_path / "s.csv")
    save_file(tmp_path / "m/IMG_2.png", make_scene(4)[1])
    run_segment("day1", "-o", "m", "--stats", "s.csv", *options, expected_status=1)
    assert read_csv_rows(tmp_path / "s.csv") == previous


@pytest.mark.parametrize(
    ("first_options", "second_options"),
    [("--stats t.csv", "--faces t.csv"), ("--coco t", "--stats t"), ("-o t.png --output cutout", "-o t.png")],
)
def test_other_output_type_needs_overwrite(tmp_path, first_options, second_options):
    run_cli("segment", "day1/IMG_1.bmp", *first_options.split())
    previous = snapshot_directory(tmp_path)
    assert (
        "output type" in get_cli_error("segment", "day1/IMG_1.bmp", *second_options.split())
        and snapshot_directory(tmp_path) == previous
    )
    run_cli("segment", "day1/IMG_1.bmp", *second_options.split(), "--overwrite")


@pytest.mark.parametrize(
    "command", ["segment day1 -m mine.npz --stats", "segment day1 -m mine.npz:network --coco", "export mine.npz -o"]
)
@pytest.mark.parametrize("path", ["mine.npz", "link.onnx"])
def test_model_file_is_never_written(tmp_path, command, path):
    shutil.copy(find_model(None)[0].path, "mine.npz")
    os.link("mine.npz", "link.onnx")
    previous = snapshot_directory(tmp_path)
    assert (
        "it is an input" in get_cli_error(*command.split(), path, "--overwrite")
        and snapshot_directory(tmp_path) == previous
    )


def test_file_redirected_to_stdin_is_never_written(tmp_path):
    data = save_file(tmp_path / "a.png", make_scene(0)[0]).read_bytes()
    with open("a.png", "rb") as file:
        result = subprocess.run(
            [*COMMAND, "segment", "-", "-o", "a.png", "--overwrite"], stdin=file, capture_output=True
        )
    assert b"it is an input" in result.stderr and (tmp_path / "a.png").read_bytes() == data


def test_table_of_version_02_needs_overwrite(tmp_path):
    data = save_file(tmp_path / "s.csv", b"source\r\n").read_bytes()
    save_file(
        tmp_path / ".s.csv.skinseg", f"source {'a' * 16} {'b' * 16}; skinseg {'c' * 32} {zlib.crc32(data):08x}".encode()
    )
    assert "skinseg 0.2 wrote it" in get_cli_error("segment", "day1", "--stats", "s.csv")
    run_segment("day1", "--stats", "s.csv", "--overwrite")


def test_table_option_used_as_flag_does_not_replace_image():
    assert "not the image" in get_cli_error("segment", "--faces", "day1/IMG_1.bmp", "day2/IMG_1.bmp", "--overwrite")
