"""Tests of `--faces`, `--part`, `--box` and tracking, with a fake model that detects skin-coloured blobs as faces."""

import json

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

import skinseg as api
from skinseg.core.model_output import FaceMaps, ModelOutput
from skinseg.core.options import Box
from skinseg.models import loading
from skinseg.models.base import ModelData
from skinseg.tracking.tracker import BoxTracker
from tests.helpers.common import get_cli_error, import_or_skip, read_csv_rows, read_pixels, run_cli, save_file

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
LIGHT = (215, 165, 135)
DARK = (125, 80, 55)


class BlobScorer:
    """Detects round blobs as faces and wide bars as body. Each mask is randomly dilated by up to `flicker` pixels."""

    def __init__(self, flicker=0):
        self.flicker, self.call_count = flicker, 0

    def __call__(self, image, _bgr, _detail):
        self.call_count += 1
        skin = (image[..., 0].astype(int) - image[..., 2] > 35).view(np.uint8)
        face, centre, size = np.full((3, *skin.shape), -4, np.float32)
        _, _, boxes, centres = cv2.connectedComponentsWithStats(skin)
        for (_, _, width, height, area), (x, y) in zip(boxes[1:], centres[1:], strict=True):
            if area > 150 and width < 2 * height:
                for feature_map, radius_fraction, value in (
                    (face, 0.75, 4),
                    (centre, 0.1, 4),
                    (size, 0.75, np.log2(height)),
                ):
                    cv2.circle(feature_map, (round(x), round(y)), round(radius_fraction * height), value, -1)
        if self.flicker:
            dilation_radius = np.random.default_rng(int(image.sum())).uniform(0, self.flicker)
            skin = cv2.distanceTransform(1 - skin, cv2.DIST_L2, 5) <= dilation_radius
        return ModelOutput(skin * np.uint8(255), [FaceMaps(Box.from_shape(skin.shape), face, centre, size)])


def make_blob_model(flicker=0):
    """Return a model and its `BlobScorer`."""
    scorer = BlobScorer(flicker)
    return api.Model(ModelData("blobs", "function", {"faces": True}, {}), scorer), scorer


def draw_faces(*faces, shape=(120, 240)):
    """Return an RGB image of `shape` with a shaded disc for each of `faces`, a tuple of x, y, radius and colour."""
    image = np.full((*shape, 3), (70, 100, 130), np.float32)
    y, x = np.indices(shape)
    for centre_x, centre_y, radius, colour in faces:
        coverage = (radius - np.hypot(x - centre_x, y - centre_y)).clip(0, 1)[..., None]
        shade = 1 + 0.1 * np.sin(4 * (x - centre_x) / radius) * np.sin(3 * (y - centre_y) / radius)
        image += coverage * (shade[..., None] * colour - image)
    return np.rint(image).astype(np.uint8)


@pytest.fixture
def scorer(monkeypatch, tmp_path):
    model, scorer = make_blob_model()
    monkeypatch.setattr(loading, "load_model", lambda _name: model)
    monkeypatch.chdir(tmp_path)
    return scorer


@pytest.fixture
def two_face_image(tmp_path):
    image = draw_faces((60, 60, 20, LIGHT), (170, 60, 28, DARK))
    image[108:116, 20:100] = LIGHT
    save_file(tmp_path / "a.png", image)
    return image


def test_each_face_has_row_tint_and_annotation(tmp_path, scorer, two_face_image):
    run_cli("segment", "a.png", "--faces", "f.csv", "--coco", "c.json", "-o", "overlay.png", "--output", "overlay")
    faces, rows = make_blob_model()[0].segment(two_face_image).faces, read_csv_rows(tmp_path / "f.csv")
    assert list(rows[0])[:9] == ["source", "frame", "timestamp", "face", "x", "y", "width", "height", "skin_pixels"]
    for number, (row, face) in enumerate(zip(rows, faces, strict=True)):
        assert list(map(float, list(row.values())[3:])) == [number, *face.box, *api.measure(two_face_image, face.mask)]
    assert [row["monk"] for row in rows] == ["7", "5"]
    coco = COCO("c.json")
    assert [coco.cats[annotation["category_id"]]["name"] for annotation in coco.anns.values()] == [
        "skin",
        "face",
        "face",
    ]
    for annotation, face in zip(list(coco.anns.values())[1:], faces, strict=True):
        assert np.array_equal(coco.annToMask(annotation), face.mask)
    overlay = read_pixels("overlay.png").astype(int)
    tints = [2 * overlay[point] - two_face_image[point] for point in ((60, 60), (60, 170), (112, 60))]
    assert min(np.abs(tints[index] - tints[index - 1]).max() for index in range(3)) > 80
    assert all(overlay[: face.box.y, face.box.slices[1]].sum(axis=2).min() < 100 for face in faces)


def test_rerun_without_faces_updates_coco_and_overlay(tmp_path, scorer, two_face_image):
    command = "segment", "a.png", "-o", "out", "--output", "mask,overlay", "--coco", "c.json"
    run_cli(*command, "--faces", "f.csv")
    assert "1 segmented" in run_cli(*command).stdout
    assert len(json.loads((tmp_path / "c.json").read_text())["categories"]) == 1


@pytest.mark.parametrize(
    ("option", "expected"),
    [(("--part", "face"), [1, 1, 0]), (("--part", "body"), [0, 0, 1]), (("--box", "0,0,120,120"), [1, 0, 1])],
)
def test_part_and_box_limit_outputs_and_measurements(tmp_path, scorer, two_face_image, option, expected):
    run_cli("segment", "a.png", "-o", "out", "--output", "mask,matte", "--stats", "s.csv", *option)
    for name in ("out/a.png", "out/a.matte.png"):
        assert (read_pixels(name)[[60, 60, 112], [60, 170, 60]] > 127).tolist() == expected
    assert int(read_csv_rows(tmp_path / "s.csv")[0]["skin_pixels"]) == np.count_nonzero(read_pixels("out/a.png"))


@pytest.mark.parametrize("option", [("--faces", "f.csv"), ("--part", "face")])
def test_colour_model_rejects_face_options(tmp_path, monkeypatch, two_face_image, option):
    monkeypatch.chdir(tmp_path)
    assert "not faces" in get_cli_error("segment", "a.png", "-o", "out", "-m", "paper", *option)
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


def test_track_ids_survive_short_occlusion_and_are_not_reused():
    tracker = BoxTracker()
    for number in range(150):
        time, is_occluded = number / 30, 20 <= number < 35 or 60 <= number < 66
        rear_box, front_box = Box(6 * number, 100, 60, 70), Box(750 - 6 * number, 104, 60, 70)
        assert tracker([front_box] if is_occluded else [rear_box, front_box], time) == ([1] if is_occluded else [0, 1])
    assert tracker([], 5.0) == [] and tracker([rear_box], 7.0) == [2]


def test_track_ids_survive_crossing_during_occlusion():
    tracker = BoxTracker()
    for number in (*range(15), 30):
        assert tracker([Box(8 * number, 0, 60, 70), Box(350 - 8 * number, 0, 60, 70)], number / 30) == [0, 1]


@pytest.mark.parametrize(
    ("radius", "visibility"), [(12, "1" * 18 + "00" + "111"), (70, "00111")], ids=["reappearing", "large"]
)
def test_reappearing_or_large_face_is_detected_immediately(radius, visibility):
    face_image, empty_image = draw_faces((150, 150, radius, LIGHT), shape=(300, 400)), draw_faces(shape=(300, 400))
    frames = api.segment_frames(
        [face_image if flag == "1" else empty_image for flag in visibility], make_blob_model()[0], tracks=True
    )
    assert "".join(str(len(frame.tracks)) for frame in frames) == visibility


def test_track_ids_at_low_frame_rate():
    tracker = BoxTracker()
    assert [tracker([Box(x, 0, 50, 50)], 10.0 * index) for index, x in enumerate([0, 20, 900])] == [[0], [0], [1]]


def generate_moving_faces(frame_count=60):
    """Yield `frame_count` frames of two faces whose size order reverses. The first is absent for half a second."""
    for number in range(frame_count):
        first = [] if 20 <= number < 35 else [(40 + number, 60, 22, LIGHT)]
        yield draw_faces(*first, (190, 50 + number / 3, 18 + number / 8, DARK))


def test_cli_tracks_match_api_regardless_of_outputs(tmp_path, scorer):
    for number, image in enumerate(generate_moving_faces()):
        save_file(tmp_path / f"frames/{number}.bmp", image)
    run_cli("segment", "frames", "--fps", 30, "--faces", "faces_only.csv")
    assert scorer.call_count < 45
    run_cli("segment", "frames", "--fps", 30, "--faces", "with_masks.csv", "-o", "out", "-j", 1)
    assert len(list(tmp_path.glob("out/frames/*.png"))) == 60
    expected = []
    for frame in api.segment_frames(generate_moving_faces(), make_blob_model()[0], tracks=True):
        assert list(frame.tracks) == ([1] if 20 <= frame.number < 35 else [0, 1])
        for number, face in frame.tracks.items():
            expected_mask = frame.mask & ((np.arange(240) < 140) == (number == 0))
            assert (face.mask & expected_mask).sum() > 0.88 * (face.mask | expected_mask).sum()
            expected.append([frame.number, frame.time, number, *face.box, *api.measure(frame.image, face.mask)])
            face.skin[:] = False
    for name in ("faces_only.csv", "with_masks.csv"):
        assert [list(map(float, list(row.values())[1:])) for row in read_csv_rows(tmp_path / name)] == expected


def test_occlusion_between_keyframes_is_excluded_from_mask():
    images = [draw_faces((60, 60, 30, LIGHT), shape=(300, 400)) for _ in range(4)]
    images[3][40:56, 30:90] = (20, 20, 200)
    *_, last = api.segment_frames(images, make_blob_model()[0], tracks=True)
    assert last.tracks and not any(face.mask[40:56].any() for face in last.tracks.values())


def estimate_pulse_rate(values, rate):
    frequencies = np.fft.rfftfreq(8192, 1 / rate) * 60
    power = np.abs(np.fft.rfft(np.diff(values) * np.hanning(len(values) - 1), 8192)) / frequencies.clip(1)
    band = (frequencies > 45) & (frequencies < 150)
    return frequencies[band][power[band].argmax()]


def test_synthetic_pulse_is_recovered_despite_mask_flicker(tmp_path, monkeypatch):
    av = import_or_skip("av")
    rng, rates = np.random.default_rng(0), (96, 66)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "12", "preset": "veryfast"}, width=240, height=120)
        for time in np.arange(360) / 30:
            first_gain, second_gain = (1 + 0.003 * np.sin(2 * np.pi * time * rate / 60) for rate in rates)
            faces = [(60 + 12 * np.sin(time), 60, 40, np.multiply(LIGHT, first_gain))]
            faces += [(175, 60 + 9 * np.cos(time * 1.3), 36, np.multiply((190, 140, 110), second_gain))]
            image = (draw_faces(*faces) + rng.normal(0, 1.5, (120, 240, 3))).round().astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode(None))
    monkeypatch.setattr(loading, "load_model", lambda _name: make_blob_model(flicker=1.6)[0])
    run_cli("segment", tmp_path / "a.mp4", "--faces", tmp_path / "f.csv")
    rows = read_csv_rows(tmp_path / "f.csv")
    for number, rate in enumerate(rates):
        trace = [float(row["mean_g"]) for row in rows if row["face"] == str(number)]
        assert len(trace) == 360 and estimate_pulse_rate(trace, 30) == pytest.approx(rate, abs=2)
