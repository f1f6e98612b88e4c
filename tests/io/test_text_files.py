import pytest
from hypothesis import given
from hypothesis import strategies as st

from skinseg import SkinsegError
from skinseg.io.text_files import decode_text, read_text
from tests.helpers.common import encode_image, make_scene, save_file


@pytest.mark.compatibility
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "1", "é.jpg\n", "file;group\r\n1.jpg;très clair\r\n", "a.jpg\n" * 50_000 + "ñ"], ids=len
)
def test_decode_round_trip(text, encoding):
    assert decode_text(text.encode(encoding), "list") == text


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"])), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_round_trip(text, encoding):
    assert decode_text(text.encode(encoding), "list") == text


@pytest.mark.compatibility
def test_binary_file_raises(tmp_path):
    with pytest.raises(SkinsegError, match=r"list\.txt: not a text file"):
        read_text(save_file(tmp_path / "list.txt", encode_image(make_scene(0)[0], "PNG")))
