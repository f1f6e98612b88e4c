import io
import json
import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from skinseg import SkinsegError
from skinseg.io.filesystem import remove_stale_temp_files
from skinseg.io.overwrite import OutputGuard
from tests.helpers.common import encode_image, import_or_skip, make_scene, posix_only, save_file, snapshot_directory

GUARD = OutputGuard("mask", ["a", "a", "b"], "options")


def encode_npz():
    file = io.BytesIO()
    np.savez(file, a=np.arange(3))
    return file.getvalue()


def decode_image(data):
    with Image.open(io.BytesIO(data)) as image:
        image.verify()
    return np.array(Image.open(io.BytesIO(data))).tolist()


FILES = {
    "a.png": (encode_image(make_scene(0)[0], "PNG"), decode_image),
    "a.jpg": (encode_image(make_scene(0)[0], "JPEG"), decode_image),
    "a.json": (b'{\n "a": [1, 2, 3]\n}\n', lambda data: json.loads(data)["a"]),
    "a.npz": (encode_npz(), lambda data: np.load(io.BytesIO(data))["a"].tolist()),
    "a.html": (b"<!doctype html><p>a page</p>\n", lambda data: data.split(b"<!--")[0]),
    "a.csv": (b"source,frame\r\na,1\r\n", bytes),
}


@pytest.mark.compatibility
@pytest.mark.parametrize("name", FILES)
def test_provenance_record_preserves_content_and_detects_edits(tmp_path, name):
    (data, decode), path = FILES[name], tmp_path / name
    GUARD.write_file(path, data)
    written = path.read_bytes()
    assert decode(written) == decode(data) and GUARD.check_path(path)
    for edited in (written[:11] + bytes([written[11] ^ 1]) + written[12:], written + b"\n", written[:-1]):
        save_file(path, edited)
        with pytest.raises(SkinsegError, match="--overwrite"):
            GUARD.write_file(path, data)
        GUARD.remove_file(path)
        assert path.read_bytes() == edited
    replace(GUARD, overwrite=True).write_file(path, data)
    assert path.read_bytes() == written


def test_provenance_record_preserves_onnx_graph(tmp_path):
    onnx = import_or_skip("onnx")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], []), doc_string="about")
    GUARD.write_file(tmp_path / "a.onnx", model.SerializeToString())
    loaded = onnx.load(tmp_path / "a.onnx")
    assert (loaded.graph, loaded.doc_string, loaded.metadata_props[0].key) == (model.graph, "about", "stamp")
    assert GUARD.check_path(tmp_path / "a.onnx")


@pytest.mark.parametrize("name", ["a.png", "a.csv"])
@pytest.mark.parametrize(
    ("changes", "is_replaceable"),
    [
        ({"settings": "other options"}, True),
        ({"inputs": ["b", "c", "a", "a"]}, True),
        ({"inputs": ["a", "b"]}, False),
        ({"inputs": ["a", "a", "c"]}, False),
        ({"output_type": "cutout"}, False),
    ],
)
def test_replacement_requires_same_type_and_every_input(tmp_path, name, changes, is_replaceable):
    path, guard = tmp_path / name, replace(GUARD, **changes)
    GUARD.write_file(path, FILES[name][0])
    before = snapshot_directory(tmp_path)
    with nullcontext() if is_replaceable else pytest.raises(SkinsegError, match="--overwrite"):
        guard.write_file(path, FILES[name][0])
    assert (snapshot_directory(tmp_path) != before) == is_replaceable
    guard.remove_file(path)
    assert path.exists() != is_replaceable


@pytest.mark.parametrize("name", ["a.png", "a.csv"])
def test_concurrent_write_keeps_first_published_file(tmp_path, name):
    path, data = tmp_path / name, FILES[name][0]
    with pytest.raises(SkinsegError, match="another source"), OutputGuard("mask", ["c"]).open_file(path) as file:
        file.write(data)
        GUARD.write_file(path, data)
    assert GUARD.check_path(path) and not list(tmp_path.glob("*.tmp"))


def test_only_unlocked_temp_files_are_removed(tmp_path):
    with GUARD.open_file(tmp_path / "a.csv") as file:
        stale = save_file(tmp_path / (os.path.basename(file.name)[:-12] + "00000000.tmp"), b"partial")
        remove_stale_temp_files(tmp_path, ["a.csv"])
        file.write(b"complete")
    assert not stale.exists() and (tmp_path / "a.csv").read_bytes() == b"complete"


def test_failed_write_keeps_previous_file(tmp_path):
    GUARD.write_file(tmp_path / "a.csv", b"old")
    before = snapshot_directory(tmp_path)
    with pytest.raises(KeyboardInterrupt), GUARD.open_file(tmp_path / "a.csv") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert snapshot_directory(tmp_path) == before


@posix_only
def test_write_preserves_mode_and_symlink(tmp_path):
    target, link, guard = tmp_path / "real.csv", tmp_path / "link.csv", replace(GUARD, is_explicit_path=True)
    link.symlink_to(target)
    guard.write_file(link, b"one")
    target.chmod(0o640)
    with guard.open_file(link) as file:
        assert os.stat(file.name).st_mode & 0o077 == 0
        file.write(b"two")
    assert link.is_symlink() and target.read_bytes() == b"two" and target.stat().st_mode & 0o777 == 0o640


@posix_only
def test_overwrite_does_not_follow_implicit_link(tmp_path):
    (tmp_path / "a.png").symlink_to(save_file(tmp_path / "target", b"user data"))
    replace(GUARD, overwrite=True).write_file(tmp_path / "a.png", FILES["a.png"][0])
    assert (tmp_path / "target").read_bytes() == b"user data"


@posix_only
def test_fifo_is_written_only_at_explicit_path(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace(GUARD, is_explicit_path=True).write_file(pipe, b"rows")
        assert reader.read() == b"rows"
    with pytest.raises(SkinsegError, match="not a regular file"):
        replace(GUARD, overwrite=True).write_file(pipe, b"rows")
    assert pipe.is_fifo() and os.listdir(tmp_path) == ["pipe"]


def test_file_deleted_during_check_is_writable(tmp_path, monkeypatch):
    path = save_file(tmp_path / "a.png", b"old")
    monkeypatch.setattr(os.path, "getsize", lambda path: path.unlink() or os.stat(path))
    assert GUARD.check_path(path) is False
