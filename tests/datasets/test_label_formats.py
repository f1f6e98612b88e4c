"""Exported label formats: each must decode to the pixels of the equivalent mask file, or raise a specific error."""

import base64
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from skinseg import Model, SkinsegError, load_model
from skinseg.datasets.dataset import Dataset
from skinseg.datasets.formats.annotations import decode_run_lengths
from skinseg.datasets.label_source import LabelOptions
from skinseg.datasets.label_spec import parse_ignore_spec, parse_label_spec
from skinseg.evaluation.comparison import evaluate
from tests.helpers.common import encode_image, make_scene, run_cli, save_file

IMAGE = make_scene(0)[0]
NO_SKIN_MODEL = Model.from_function(lambda rgb: np.zeros(rgb.shape[:2]))


def make_box_mask(left, top, right, bottom):
    mask = np.zeros((48, 64), bool)
    mask[top:bottom, left:right] = True
    return mask


def make_box_polygon(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def encode_run_lengths(mask):
    return {"size": list(mask.shape), "counts": coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()}


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


SKIN = make_box_mask(10, 8, 30, 20)
HAIR = make_box_mask(40, 8, 50, 20)


def read_labels(directory, masks="masks", skin="auto", ignore=None, orientation="auto", pattern=None):
    options = LabelOptions(parse_label_spec(skin), parse_ignore_spec(ignore), orientation)
    dataset = Dataset(directory / "images", directory / masks, options, mask_pattern=pattern)
    return {pair.image: dataset.read_pair(pair)[1].labels for pair in dataset.pair_files().pairs}


def write_coco(directory, regions, names=("a.jpg",), path="masks/labels.json"):
    """Write a COCO file and the images `names`. `regions` are the first image's (category, segmentation) tuples."""
    categories = ["unused", *dict.fromkeys(category for category, _ in regions)]
    for name in names:
        save_file(directory / "images" / name.replace("\\", "/").split("/")[-1], IMAGE)
    content = {
        "images": [{"id": index, "file_name": name, "width": 64, "height": 48} for index, name in enumerate(names)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(categories)],
        "annotations": [
            {"image_id": 0, "category_id": categories.index(name), "segmentation": region} for name, region in regions
        ],
    }
    return save_file(directory / path, json.dumps(content).encode("utf-8-sig"))


def write_labelme(directory, *shapes, labels_directory="masks"):
    save_file(directory / "images/a.jpg", IMAGE)
    shapes = [dict(zip(("label", "shape_type", "points", "mask"), shape, strict=False)) for shape in shapes]
    save_file(
        directory / labels_directory / "a.json",
        json.dumps({"shapes": shapes, "imageHeight": 48, "imageWidth": 64}).encode(),
    )


@pytest.mark.compatibility
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=90)))
def test_run_length_decoding_inverts_pycocotools_encoding(mask):
    assert np.array_equal(decode_run_lengths(encode_run_lengths(mask)["counts"], mask.shape), mask)


@pytest.mark.compatibility
@pytest.mark.parametrize("masks", ["masks", "masks/labels.json"])
@pytest.mark.parametrize(
    "regions",
    [
        [[make_box_polygon(10, 8, 30, 20)]],
        [[make_box_polygon(10, 8, 22, 20), make_box_polygon(18, 8, 30, 20), [1, 1, 5, 5]]],
        [[make_box_polygon(10, 8, 22, 20)], encode_run_lengths(make_box_mask(22, 8, 30, 20))],
        [{"size": [48, 64], "counts": [10 * 48 + 8, *[12, 36] * 19, 12, 28 + 34 * 48]}],
    ],
)
def test_coco_segmentation_formats(tmp_path, regions, masks):
    write_coco(
        tmp_path, [("Skin", region) for region in regions], names=("C:\\export\\a.jpg", "C:\\export\\no_skin.jpg")
    )
    labels = read_labels(tmp_path, masks)
    assert np.array_equal(labels["a.jpg"].skin, SKIN) and not labels["no_skin.jpg"].skin.any()


@pytest.mark.parametrize("labels_directory", ["images", "export"])
def test_coco_file_in_image_directory(tmp_path, labels_directory):
    write_coco(tmp_path, [("skin", encode_run_lengths(SKIN))], path=f"{labels_directory}/_annotations.coco.json")
    save_file(tmp_path / labels_directory / "a.jpg", IMAGE)
    assert np.array_equal(read_labels(tmp_path, labels_directory)["a.jpg"].skin, SKIN)


@pytest.mark.parametrize("other_class", ["hair", "face"])
@pytest.mark.parametrize("label_format", ["coco", "labelme", "parts"])
def test_multiple_classes_require_selection(tmp_path, label_format, other_class):
    if label_format == "coco":
        write_coco(tmp_path, [("skin", encode_run_lengths(SKIN)), (other_class, encode_run_lengths(HAIR))])
    elif label_format == "labelme":
        write_labelme(
            tmp_path, ("skin", "rectangle", [[29, 19], [10, 8]]), (other_class, "rectangle", [[40, 8], [49, 19]])
        )
    else:
        for name, content in {
            "images/a.jpg": IMAGE,
            "masks/a_skin.png": SKIN,
            f"masks/a_{other_class}.png": HAIR,
        }.items():
            save_file(tmp_path / name, content)
    with pytest.raises(SkinsegError, match=rf"\({other_class}, skin\).*--skin"):
        read_labels(tmp_path)
    with pytest.raises(SkinsegError, match="did you mean 'skin'"):
        read_labels(tmp_path, skin="skinn")
    assert np.array_equal(read_labels(tmp_path, skin="Skin")["a.jpg"].skin, SKIN)
    assert np.array_equal(read_labels(tmp_path, skin=f"skin, {other_class}")["a.jpg"].skin, SKIN | HAIR)
    labels = read_labels(tmp_path, ignore=other_class)["a.jpg"]
    assert np.array_equal(labels.skin, SKIN) and np.array_equal(labels.known, ~HAIR)


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ({"size": [48, 64], "counts": [5, 5]}, "do not add up"),
        (encode_run_lengths(SKIN) | {"counts": encode_run_lengths(SKIN)["counts"][:-4]}, "do not add up"),
        (encode_run_lengths(SKIN.T), "size"),
        ([make_box_polygon(0, 0, 1e9, 9)], "far outside"),
        ([[1, 2, 3, 4, 5, 6, 7]], "damaged"),
    ],
)
def test_invalid_coco_segmentation_error_names_image(tmp_path, region, message):
    write_coco(tmp_path, [("skin", region)])
    with pytest.raises(SkinsegError, match=rf"labels\.json: a\.jpg.*{message}"):
        read_labels(tmp_path)


def write_coco_names(directory, images, names):
    """Write `images` and a COCO file in which only the first of `names` is annotated, with SKIN."""
    path = write_coco(directory / "export", [("skin", encode_run_lengths(SKIN))], names)
    for name in images:
        save_file(directory / "images" / name, IMAGE)
    return path


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["images\\0a1b2c3d-a_1.jpg", "images/7/12345678-b.jpg"], None),
        (["a-1-_jpg.rf." + "0f" * 16 + ".jpg", "b_jpg.rf." + "1e" * 16 + ".jpg"], None),
        (["a (1)_0a1b2c3d4e.jpg", "123e4567-e89b-12d3-a456-426614174000-b.jpg"], None),
        (["..\\label\\a (1).jpg", "b.jpg"], None),
        (["C:\\data\\a (1).jpg", "/data/sub/b.jpg"], None),
        (["a (1)~xy.jpg", "b~zw.jpg"], "*~??"),
    ],
)
def test_coco_name_variants(tmp_path, names, pattern):
    labels = read_labels(tmp_path, write_coco_names(tmp_path, ["a (1).jpg", "sub/b.jpg"], names), pattern=pattern)
    assert {name: entry.skin.sum() for name, entry in labels.items()} == {"a (1).jpg": SKIN.sum(), "sub/b.jpg": 0}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("s3/2.jpg", "matches no image"),
        ("1 (copy).jpg", "matches no image"),
        ("20240101-3.jpg", "matches no image"),
        ("2.jpg", "matches several images"),
        ("0a1b2c3d-2.jpg", "matches several images"),
        ("x/s1/1.jpg", "both match s1/1.jpg"),
    ],
)
def test_unresolved_coco_name_raises(tmp_path, name, message):
    path = write_coco_names(tmp_path, ["s1/1.jpg", "s1/2.jpg", "s2/2.jpg", "s2/3.jpg"], ["s1/1.jpg", name])
    with pytest.raises(SkinsegError, match=f"labels.json: .*'{re.escape(name)}' {message}"):
        read_labels(tmp_path, path)


def test_coco_entry_with_missing_prediction_or_excluded_image(tmp_path):
    path = write_coco_names(tmp_path, ["a.jpg", "b.jpg"], ["a.jpg", "b.jpg"])
    save_file(tmp_path / "predictions/a.mask.png", SKIN)
    result = evaluate(predictions=tmp_path / "predictions", masks=path)
    assert result.pooled.f1 == 1 and result.record["unpaired"]["masks"] == ["b.jpg"]
    assert evaluate(NO_SKIN_MODEL, images=tmp_path / "images", masks=path, image_pattern="*a.jpg").record["images"] == [
        "a.jpg"
    ]


@pytest.mark.parametrize("empty_segmentation", [[], [[]], None, {}])
def test_empty_coco_annotation_is_skipped(tmp_path, empty_segmentation):
    write_coco(
        tmp_path, [("arm", encode_run_lengths(SKIN)), ("arm", empty_segmentation), ("other", empty_segmentation)]
    )
    labels = read_labels(tmp_path)["a.jpg"]
    assert np.array_equal(labels.skin, SKIN) and labels.get_known_mask().all()


def test_coco_box_without_segmentation_is_excluded(tmp_path):
    path = write_coco(tmp_path, [("skin", []), ("skin", encode_run_lengths(SKIN))])
    content = json.loads(path.read_bytes())
    content["annotations"][0]["bbox"] = [20, 8, 30, 12]
    path.write_text(json.dumps(content))
    labels = read_labels(tmp_path)["a.jpg"]
    assert np.array_equal(labels.skin, SKIN) and np.array_equal(labels.known, ~make_box_mask(30, 8, 50, 20))
    del content["annotations"][1]
    path.write_text(json.dumps(content))
    with pytest.raises(SkinsegError, match="bounding boxes without a segmentation"):
        read_labels(tmp_path)


@pytest.mark.parametrize("pattern", [None, "task-*-annotation-*"])
@pytest.mark.parametrize(
    "tasks",
    [
        [{"id": 7, "data": {"image": "/data/upload/1/0a1b2c3d-8.jpg"}}, {"id": 8, "data": {"img": "s3://b/7.jpg?x=1"}}],
        [{"id": 7, "image": "/data/local-files/?d=photos%2F8.jpg"}, {"id": 8, "image": "7.jpg"}],
    ],
)
def test_label_studio_masks_pair_through_json_export(tmp_path, tasks, pattern):
    for task, index, mask in ((7, 0, SKIN), (7, 1, HAIR), (8, 0, HAIR)):
        save_file(tmp_path / f"images/{task}.jpg", IMAGE)
        save_file(tmp_path / f"masks/task-{task}-annotation-{task + 2}-by-1-tag-Skin-{index}.png", mask)
    with pytest.raises(SkinsegError, match="7 is a Label Studio task id"):
        read_labels(tmp_path, pattern=pattern)
    save_file(tmp_path / "masks/project.json", json.dumps(tasks).encode())
    labels = read_labels(tmp_path, skin="skin", pattern=pattern)
    assert np.array_equal(labels["8.jpg"].skin, SKIN | HAIR) and np.array_equal(labels["7.jpg"].skin, HAIR)
    save_file(tmp_path / "masks/task-8-annotation-99-by-2-tag-Skin-0.png", SKIN)
    with pytest.raises(SkinsegError, match="two annotations"):
        read_labels(tmp_path, pattern=pattern)


@pytest.mark.parametrize("masks", ["masks", "masks/SegmentationClass"])
def test_cvat_segmentation_mask_export(tmp_path, masks):
    def colourise_mask(mask, colour):
        return mask[..., None] * np.array(colour, np.uint8)

    save_file(
        tmp_path / "masks/labelmap.txt", b"# label:color_rgb:parts:actions\nbackground:0,0,0::\nSkin:250,50,83::\n"
    )
    for name in ("1", "sub/1"):
        save_file(tmp_path / f"images/{name}.jpg", IMAGE)
        save_file(tmp_path / f"masks/JPEGImages/{name}.jpg", IMAGE)
        save_file(tmp_path / f"masks/SegmentationClass/{name}.png", colourise_mask(SKIN, (250, 50, 83)))
        save_file(tmp_path / f"masks/SegmentationObject/{name}.png", colourise_mask(HAIR, (128, 0, 0)))
    assert [np.array_equal(labels.skin, SKIN) for labels in read_labels(tmp_path, masks).values()] == [True, True]
    save_file(
        tmp_path / "masks/SegmentationClass/1.png",
        colourise_mask(SKIN, (250, 50, 83)) + colourise_mask(HAIR, (9, 9, 200)),
    )
    assert np.array_equal(read_labels(tmp_path, masks, skin="skin")["1.jpg"].skin, SKIN)


def test_coco_export_round_trip(tmp_path, astronaut):
    images = {"a.jpg": astronaut[:256, 100:356], "a.png": astronaut[::2, ::2], "sub/none.png": astronaut[300:, 300:]}
    for name, image in images.items():
        save_file(tmp_path / "images" / name, np.ascontiguousarray(image))
    save_file(tmp_path / "images/rotated.jpg", astronaut[::-2, ::-2].copy(), exif=make_exif(3))
    faces = ["--faces", tmp_path / "faces.csv"] if load_model().finds_faces else []
    run_cli("segment", tmp_path / "images", "--coco", tmp_path / "coco.json", *faces)
    scores = evaluate(images=tmp_path / "images", masks=tmp_path / "coco.json")["network"]
    assert len(scores.per_image) == 4 and scores.tp > 5000 and scores.fp == scores.fn == 0


def test_coco_nested_faces_select_skin_class(tmp_path):
    write_coco(
        tmp_path, [("skin", encode_run_lengths(SKIN)), ("face", encode_run_lengths(make_box_mask(12, 8, 20, 16)))]
    )
    assert np.array_equal(read_labels(tmp_path)["a.jpg"].skin, SKIN)


@pytest.mark.compatibility
@pytest.mark.parametrize("labels_directory", ["masks", "images"])
def test_labelme_shape_types_and_draw_order(tmp_path, labels_directory):
    patch = base64.b64encode(encode_image(np.ones((12, 10), bool), "PNG")).decode()
    write_labelme(
        tmp_path,
        ("skin", "polygon", np.reshape(make_box_polygon(10, 8, 29, 19), (4, 2)).tolist()),
        ("_background_", "rectangle", [[12, 10], [14, 12]]),
        ("skin", "mask", [[40, 8], [49, 19]], patch),
        ("nose tip", "point", [[3, 3]]),
        ("skin", "circle", [[20, 36], [20, 44]]),
        labels_directory=labels_directory,
    )
    skin = read_labels(tmp_path, labels_directory)["a.jpg"].skin
    assert np.array_equal(skin[:24], ((SKIN & ~make_box_mask(12, 10, 15, 13)) | HAIR)[:24])
    assert skin[24:].sum() == 221 and skin[28:45, 20].all()  # The count is from labelme 6.3's shape_to_mask.


@pytest.mark.parametrize(
    ("image", "parts", "pattern"),
    [
        ("7.jpg", ["0/00007_skin_0.png", "0/00007_skin_1.png"], None),
        ("7.jpg", ["7/1.png", "7/2.png"], None),
        ("my_7.jpg", ["my_7_mask_0.png", "my_7 mask (1).png"], None),
        ("1.jpg", [f"job-1-part-{number}.png" for number in (0, 1)], "job-*-part-*"),
    ],
)
def test_mask_part_merging(tmp_path, image, parts, pattern):
    for name in (image, "2.jpg"):
        save_file(tmp_path / "images" / name, IMAGE)
    for name, part in zip(parts, (SKIN, HAIR), strict=True):
        save_file(tmp_path / "masks" / name, part)
    if image == "7.jpg":
        (tmp_path / "images/2.jpg").unlink()
    ((name, labels),) = read_labels(tmp_path, pattern=pattern).items()
    assert name == image and np.array_equal(labels.skin, SKIN | HAIR)


@pytest.mark.compatibility
@pytest.mark.parametrize("mask", [SKIN[::2, ::2], SKIN.repeat(3, 0).repeat(3, 1)])
def test_scaled_mask_resizes_and_warns(tmp_path, mask):
    save_file(tmp_path / "images/7.jpg", IMAGE)
    save_file(tmp_path / "masks/0007.png", mask.copy())
    save_file(tmp_path / "predictions/7.png", SKIN)
    assert np.array_equal(read_labels(tmp_path)["7.jpg"].skin, SKIN)
    result = evaluate(predictions=tmp_path / "predictions", masks=tmp_path / "masks")
    assert result.pooled.f1 == 1 and "scaled 1 masks" in str(result)


@pytest.mark.compatibility
def test_rotated_image_requires_mask_orientation(tmp_path):
    save_file(tmp_path / "images/a.jpg", IMAGE, exif=make_exif(3))
    save_file(tmp_path / "masks/a.png", SKIN)
    with pytest.raises(SkinsegError, match=r"image has an EXIF orientation.*mask has none.*--mask-orientation"):
        evaluate(NO_SKIN_MODEL, images=tmp_path / "images", masks=tmp_path / "masks")
    assert np.array_equal(read_labels(tmp_path, orientation="upright")["a.jpg"].skin, SKIN)
    assert np.array_equal(read_labels(tmp_path, orientation="stored")["a.jpg"].skin, SKIN[::-1, ::-1])
    save_file(tmp_path / "masks/a.png", SKIN, exif=make_exif(3))
    assert np.array_equal(read_labels(tmp_path)["a.jpg"].skin, SKIN[::-1, ::-1])


@pytest.mark.compatibility
def test_90_degree_orientation_inferred_from_shape(tmp_path):
    save_file(tmp_path / "images/a.jpg", IMAGE, exif=make_exif(6))
    save_file(tmp_path / "masks/a.png", np.rot90(SKIN, -1).copy())
    assert np.array_equal(read_labels(tmp_path)["a.jpg"].skin, np.rot90(SKIN, -1))
    save_file(tmp_path / "masks/a.png", SKIN)
    with pytest.raises(SkinsegError, match=r"64x48.*48x64.*--mask-orientation"):
        read_labels(tmp_path)
    assert np.array_equal(read_labels(tmp_path, orientation="stored")["a.jpg"].skin, np.rot90(SKIN, -1))


def test_rare_ambiguous_orientation_excludes_image(tmp_path):
    for number in range(60):
        save_file(tmp_path / f"images/{number}.jpg", IMAGE, exif=make_exif(1 if number else 3))
        save_file(tmp_path / f"masks/{number}.png", SKIN)
    result = evaluate(NO_SKIN_MODEL, images=tmp_path / "images", masks=tmp_path / "masks")
    assert result[result.main].fn == 59 * SKIN.sum() and "Excluded 1" in result.notes[0]


def test_coco_digest_changes_only_for_edited_image(tmp_path):
    digests = []
    for region in (SKIN, HAIR):
        dataset = Dataset(
            tmp_path / "images", write_coco(tmp_path, [("skin", encode_run_lengths(region))], ("a.jpg", "b.jpg"))
        )
        digests.append([dataset.compute_mask_digest(pair) for pair in dataset.pair_files().pairs])
    assert [before == after for before, after in zip(*digests, strict=True)] == [False, True]
