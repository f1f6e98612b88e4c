"""Split lists and groups files, and the name matching that they share with label files."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skinseg import SkinsegError
from skinseg.datasets.file_lists import read_groups, read_list
from skinseg.datasets.name_matching import NameIndex
from skinseg.datasets.pairing import Pair, Pairing
from skinseg.reporter import Reporter
from tests.helpers.common import save_file

IMAGE_NAMES = [f"{number}.jpg" for number in range(10)]


def make_pairing(images):
    return Pairing([Pair(name, name.replace(".jpg", "_gt.png")) for name in images], ["unlabelled.jpg"], [], {})


def parse_list(directory, text, images=IMAGE_NAMES, encoding="utf-8"):
    path = save_file(directory / "list.csv", text.encode(encoding))
    return [pair.image for pair in read_list(path, make_pairing(images), Reporter())]


def parse_groups(directory, text):
    groups = read_groups(save_file(directory / "groups.csv", text.encode()), make_pairing(IMAGE_NAMES), Reporter())
    return {pair.image: group for pair, group in groups.items()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("s1/2.jpg", "s1/2.jpg"),
        ("2", "s1/2.jpg"),
        ("./S1/2.PNG", "s1/2.jpg"),
        ("C:\\data\\s1\\2.jpg", "s1/2.jpg"),
        ("..\\other\\1.jpg", "1.jpg"),
        ("1.jpg", "1.jpg"),
        ("s1/1", "s1/1.jpg"),
        ("7", "007.jpg"),
        ("A.jpg", "A.jpg"),
        ("a.jpg", "a.jpg"),
        ("cafe\u0301", "caf\u00e9.jpg"),
        ("s2/2.jpg", None),
        ("s1/007.jpg", None),
        ("1 (copy).jpg", None),
        ("1.5", None),
        ("0123abcd-1.jpg", None),
        ("x/2.jpg x/1.jpg", None),
    ],
)
def test_name_resolution(name, expected):
    paths = ["1.jpg", "s1/1.jpg", "s1/2.jpg", "007.jpg", "A.jpg", "a.jpg", "caf\u00e9.jpg"]
    assert [paths[index] for index in NameIndex([[path] for path in paths]).find_matches(name)] == [expected] * bool(
        expected
    )


def test_ambiguous_name_raises(tmp_path):
    with pytest.raises(SkinsegError, match=r"line 2: '2.jpg' matches several images \(s1/2.jpg, s2/2.jpg\)"):
        parse_list(tmp_path, "1.jpg\n2.jpg", ["s1/1.jpg", "s1/2.jpg", "s2/2.jpg"])


@pytest.mark.compatibility
@pytest.mark.parametrize(
    "text",
    [
        "4.jpg\r5.jpg",
        "id,file\n1,4.jpg\n2,5.jpg",
        "id,file\n1,4\n2,5",
        "1,4.jpg\n2,5.jpg",
        ",file\n0,4.jpg\n1,5.jpg",
        "#,image_id\n1,4\n2,5",
        "Nr;Datei\n1;4.jpg\n2;5.jpg",
        "sep=;\nnote;file\na, b;4.jpg\nc, d;5.jpg",
        "Test images, 2024\n\n4.jpg\n5.jpg",
        "Test set\n4\n5",
        "Images,,\n,,\nname,photo,age\nAnn,4,7\nBo,5,8\n,,",
        "file,mask\n4.jpg,x.png\n5.jpg,y.png",
        "images/4.jpg masks/4_gt.png\nimages/5.jpg masks/5_gt.png",
        '# not 1.jpg\n4.jpg  # like 2.jpg\n"5.jpg"\n4',
        "file\n4.jpg\nfile\n5.jpg",
        "4,1\n5,1",
    ],
)
def test_list_formats(tmp_path, text):
    assert parse_list(tmp_path, text) == ["4.jpg", "5.jpg"]


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("1 (copy).jpg", 1),
        ("1 (copy)\n2", 1),
        ("Copy of 1.jpg\n2.jpg", 1),
        ("99\n2.jpg", 1),
        ("id,file\n1,99.jpg\n2,5.jpg", 2),
        ("id,file\n1,\n2,", 2),
        ("file,similar to\n4,5.jpg", 2),
        ("1,98.jpg\n2,99.jpg", 1),
        ("1,4\n2,5\n3,99", 1),
        ("id,Datei\n1,4\n2,5", 2),
        ("1.jpg 2.jpg 3.jpg", 1),
        ("file\n4.jpg\n1.jpg,2.jpg,3.jpg", 3),
        ("4\n5\n1;2;3", 3),
        ("4\n1 2 3", 2),
        ("4\nunlabelled.jpg", 2),
        ("0\n4.jpg\n5.jpg", 1),
        (",0\n0,4.jpg\n1,5.jpg", 1),
    ],
)
def test_list_error_names_row(tmp_path, text, line_number):
    with pytest.raises(SkinsegError, match=rf"list\.csv, line {line_number}: "):
        parse_list(tmp_path, text)


def test_mistyped_first_name_raises(tmp_path):
    with pytest.raises(SkinsegError, match="line 1: 'ana'"):
        parse_list(tmp_path, "ana\nbob", ["anna.jpg", "bob.jpg"])


def test_name_with_delimiter(tmp_path):
    images = ["#1.jpg", "John.jpg", "Smith, John.jpg"]
    assert parse_list(tmp_path, "Smith, John.jpg\n#1.jpg", images) == ["#1.jpg", "Smith, John.jpg"]


@pytest.mark.compatibility
@given(
    st.lists(st.sampled_from([*IMAGE_NAMES, "é 1.jpg", "a,b.jpg", "s/x.jpg"]), min_size=1, unique=True),
    st.permutations(["id", "file", "age", "note"]),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_spreadsheet_export_round_trip(tmp_path_factory, expected, columns, delimiter, encoding, quoting, has_title):
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter, quoting=quoting)
    writer.writerows([{columns[0]: "Split of 3 May"}] * has_title)
    writer.writeheader()
    writer.writerows({"id": index, "file": name, "age": 7, "note": "a; b, c"} for index, name in enumerate(expected))
    images = sorted({*IMAGE_NAMES, *expected})
    assert parse_list(tmp_path_factory.mktemp("list"), text.getvalue(), images, encoding) == sorted(expected)


@pytest.mark.parametrize(
    "text",
    [
        "id,file,group\n1,4.jpg,1\n2,5.jpg,2",
        ",file,tone\n0,4,1\n1,5,2",
        "group,id\n1,4\n2,5",
        "1,4.jpg\n2,5.jpg",
        "sep=;\nSkin tones\nBild;Typ\n4.jpg;1\n5.jpg;2\nunlabelled.jpg;3",
    ],
)
def test_groups_formats(tmp_path, text):
    assert parse_groups(tmp_path, text) == {"4.jpg": "1", "5.jpg": "2"}


def test_groups_row_for_missing_image_raises(tmp_path):
    with pytest.raises(SkinsegError, match=r"line 3: '1 \(copy\)\.jpg' matches no image"):
        parse_groups(tmp_path, "file,group\n4.jpg,a\n1 (copy).jpg,b")
