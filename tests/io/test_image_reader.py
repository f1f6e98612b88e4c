import io
import os
import struct
import sys
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps, PngImagePlugin

from skinseg import SkinsegError, read_image
from skinseg.io.image.encoding import encode_png
from skinseg.io.image.reader import load_image
from tests.helpers.colours import compute_mean_difference
from tests.helpers.common import encode_image, import_or_skip, read_pixels, save_file
from tests.io.test_image_colour import SWAPPED_PROFILE, build_png


def encode_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


@pytest.mark.compatibility
@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp", ".ppm", ".webp", ".jpg", ".gif", ".avif"])
def test_format_detection_ignores_extension(tmp_path, face, suffix):
    path = save_file(tmp_path / f"a{suffix}", face)
    with Image.open(path) as reference:
        expected = np.array(reference.convert("RGB"))
    image = read_image(path.rename(tmp_path / "misnamed.jpeg"))
    assert np.array_equal(image, expected) and image.flags.writeable


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation(tmp_path, face, suffix, orientation):
    path = save_file(tmp_path / f"a{suffix}", face, exif=encode_exif(orientation))
    with Image.open(io.BytesIO(path.read_bytes())) as reference:
        assert np.array_equal(read_image(path), ImageOps.exif_transpose(reference))


def test_16_bit_samples_are_scaled(tmp_path, face):
    samples = face.astype(np.uint16) * 257
    assert np.array_equal(
        read_image(save_file(tmp_path / "a.png", cv2.imencode(".png", samples[..., ::-1])[1].tobytes())), face
    )
    assert np.array_equal(read_image(save_file(tmp_path / "b.png", samples[..., 0])), face[..., [0, 0, 0]])


@pytest.mark.parametrize("mode", ["CMYK", "L"])
def test_cmyk_and_greyscale_jpeg(tmp_path, face, mode):
    source_image = Image.fromarray(face).convert(mode)
    image = read_image(save_file(tmp_path / "a.jpg", source_image, quality=98))
    assert np.abs(image.astype(int) - np.array(source_image.convert("RGB"))).mean() < 2


def test_extra_pages_warn(tmp_path, face):
    for first_page in (face, face[..., 0] * np.uint16(257)):
        path = save_file(tmp_path / "a.tif", first_page, save_all=True, append_images=[Image.new("RGB", (5, 5))])
        with pytest.warns(UserWarning, match=r"a\.tif.*first"):
            assert np.array_equal(read_image(path)[..., 0], face[..., 0])


@pytest.mark.compatibility
def test_source_types_give_equal_pixels(tmp_path, face):
    path = save_file(tmp_path / "a.jpg", face, exif=encode_exif(6), icc_profile=SWAPPED_PROFILE)
    expected, data = read_image(path), path.read_bytes()
    with open(path, "rb") as file, Image.open(path) as unloaded, Image.open(path) as loaded:
        loaded.load()
        for source in (data, bytearray(data), memoryview(data), file, unloaded, loaded, loaded.copy()):
            assert np.array_equal(read_image(source), expected)
        assert not file.closed and unloaded.tile
        assert np.array_equal(unloaded, loaded) and loaded.getexif()[0x0112] == 6
    assert type(expected) is np.ndarray and expected.shape == (*face.shape[1::-1], 3)


@pytest.mark.compatibility
@pytest.mark.parametrize("mode", Image.MODES)
def test_pil_image_modes(face, mode):
    original = Image.fromarray(face)
    if mode in ("1", "P", "PA"):
        original = original.convert(mode[0])
    elif Image.getmodebase(mode) == "L":
        original = original.convert("L")
    source_image = original.convert({"La": "LA", "RGBa": "RGBA"}.get(mode, mode)) if ";" not in mode else None
    if source_image is None:
        order = {"B": ">", "N": "="}.get(mode[-1], "<")
        source_image = Image.frombytes(
            mode, original.size, (np.array(original, int) * 257).astype(f"{order}u2").tobytes()
        )
    image = read_image(source_image if source_image.mode == mode else source_image.convert(mode))
    assert compute_mean_difference(image, np.array(original.convert("RGB"))) < (
        1.5 if mode in ("HSV", "LAB", "YCbCr") else 0.01
    )


@pytest.mark.compatibility
def test_pil_image_state_is_respected(tmp_path, face):
    with Image.open(
        save_file(tmp_path / "a.tif", face, save_all=True, append_images=[Image.fromarray(~face)])
    ) as pages:
        pages.seek(1)
        assert np.array_equal(read_image(pages), ~face) and pages.tell() == 1
    with Image.open(save_file(tmp_path / "a.png", build_png(face, cICP=b"\1\x08\0\1"))) as edited:
        edited.putpixel((0, 0), (55, 55, 55))
        assert read_image(edited)[0, 0].tolist() == [128] * 3
    with Image.open(save_file(tmp_path / "a.jpg", face)) as draft:
        draft.draft("RGB", (10, 10))
        assert read_image(draft).shape[1::-1] == draft.size != face.shape[1::-1]


def test_in_memory_sources_are_validated(face):
    complete = encode_image(face, "JPEG")
    zeroed = complete[: len(complete) // 2].ljust(len(complete), b"\0")
    for source in (zeroed, io.BytesIO(zeroed), Image.open(io.BytesIO(zeroed)), bytes(1 << 20)):
        with pytest.raises(SkinsegError, match=r"^the image: damaged.{,120}$"):
            read_image(source)
    for source in (complete, encode_image(face, "TIFF"), Image.fromarray(face)):
        with pytest.raises(SkinsegError, match=r"^upload: .*over the limit"):
            load_image(source, 0.001, name="upload")


def test_invalid_source_raises_value_error(tmp_path, face):
    with Image.open(save_file(tmp_path / "a.png", face)) as closed:
        pass
    wrong_types = [(source, "expected a path") for source in (None, face, 3)]
    for source, cause in (*wrong_types, (io.StringIO("text"), "open as text"), (closed, "was closed")):
        with pytest.raises(ValueError, match=cause):
            read_image(source)


def test_transparency_returns_alpha_channel(face):
    alpha = np.full(face.shape[:2], 128, np.uint8)
    assert np.array_equal(read_image(encode_image(np.dstack([face, alpha]), "PNG")), face)
    alpha[:5] = 127
    image = read_image(encode_image(np.rot90(np.dstack([face, alpha])).copy(), "PNG", exif=encode_exif(6)))
    assert np.array_equal(image[..., 3], alpha) and not image[:5, :, :3].any()
    assert np.array_equal(image[5:, :, :3], face[5:])


def transform_scan_header(data, transform):
    start = data.index(b"\xff\xda")
    end = start + 2 + data[start + 3]
    return data[:start] + transform(data[start:end]) + data[end:]


JPEG_VARIANTS = {
    "none": lambda data: data,
    "trailer": lambda data: data + bytes(500),
    "padded header": lambda data: data.replace(b"\xff\xdb", bytes(608) + b"\xff\xdb", 1),
    "padded end": lambda data: data[:-2] + bytes(608) + data[-2:],
    "stray bytes": lambda data: data[:-2] + bytes(range(1, 20)) + data[-2:],
    "no end marker": lambda data: data[:-2],
    "zeros for an end marker": lambda data: data[:-2] + bytes(300),
    "JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7"),
    "padded restart": lambda data: data.replace(b"\xff\xd0", bytes(200) + b"\xff\xd0", 1),
    "stray bytes at a restart": lambda data: data.replace(b"\xff\xd0", bytes(range(1, 20)) + b"\xff\xd0", 1),
    "scan fields": lambda data: transform_scan_header(data, lambda scan: scan.replace(b"\0\x3f\0", bytes(3))),
}
JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 2}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_nonconforming_jpeg_decodes_unless_damaged(astronaut, variant, options):
    complete = encode_image(astronaut, "JPEG", quality=90, **options)
    modified = JPEG_VARIANTS[variant](complete)
    assert np.array_equal(read_image(modified), read_pixels(io.BytesIO(complete)))
    for start in (len(modified) // 3, len(modified) * 6 // 10):
        head = modified[:start]
        for damaged in (
            head,
            head + b"\xff\xd9",
            head.ljust(len(modified), b"\0"),
            head.ljust(len(modified), b"\0") + b"\xff\xd9",
            head + bytes(512) + modified[start + 512 :],
        ):
            with pytest.raises(SkinsegError, match="damaged"):
                read_image(damaged)


@pytest.mark.parametrize("progressive", [False, True])
def test_flat_jpeg_with_zero_runs_decodes(face, progressive):
    canvas = np.zeros((1600, 1600, 3), np.uint8)
    canvas[:16, :16] = face[:16, :16]
    complete = encode_image(canvas, "JPEG", optimize=True, progressive=progressive)
    assert bytes(1000) in complete
    for data in (complete, JPEG_VARIANTS["padded header"](complete)):
        assert np.array_equal(read_image(data), read_pixels(io.BytesIO(complete)))


def test_progressive_jpeg_with_missing_scans_raises(face):
    complete = encode_image(face, "JPEG", progressive=True)
    with pytest.raises(SkinsegError, match="scans are missing"):
        read_image(complete[: complete.rindex(b"\xff\xc4")])


@pytest.mark.compatibility
@pytest.mark.parametrize(("bits", "lossless"), [(12, False), (12, True), (16, True)])
@pytest.mark.parametrize("is_grey", [False, True])
def test_high_depth_jpeg_is_decoded_and_checked(face, bits, lossless, is_grey):
    expected = face[..., [1, 1, 1]] if is_grey else face
    samples = np.rint(expected[..., 0 if is_grey else slice(3)] / 255 * (2**bits - 1)).astype(np.uint16, order="C")
    options = {"lossless": True} if lossless else {"level": 99, "subsampling": None if is_grey else "444"}
    data = bytes(imagecodecs.jpeg8_encode(samples, bitspersample=bits, **options))
    assert compute_mean_difference(read_image(data), expected) < 0.1
    metadata = encode_image(face, "JPEG", exif=encode_exif(3), icc_profile=SWAPPED_PROFILE)
    tagged = metadata[: metadata.index(b"\xff\xdb")].replace(metadata[2:20], b"") + data[2:]
    assert compute_mean_difference(read_image(tagged), expected[::-1, ::-1, ::-1]) < 0.1
    head = data[: len(data) // 2]
    for truncated in (head, head + b"\xff\xd9", head.ljust(len(data), b"\0")):
        with pytest.raises(SkinsegError, match="damaged"):
            read_image(truncated)
    with pytest.raises(SkinsegError, match="over the limit"):
        read_image(data, max_megapixels=0.001)


@pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(256)])
def test_bayer_mosaic_warns(astronaut, pattern, scale):
    channels = np.tile(np.reshape(["RGB".index(letter) for letter in pattern], (2, 2)), (256, 256))
    mosaic = np.take_along_axis(astronaut, channels[..., None], axis=2)[..., 0]
    (message,) = load_image(encode_image(mosaic * scale, "PNG")).warnings
    assert "demosaic" in message
    assert not load_image(encode_image(astronaut[..., 1] * scale, "PNG")).warnings


def test_png_idat_crc_mismatch_raises(face):
    data = bytearray(encode_image(face[:8], "PNG", compress_level=0))
    data[500] ^= 1
    # Update the Adler-32 of the zlib stream, so that only the chunk's CRC shows the corruption.
    data[-20:-16] = zlib.adler32(zlib.decompress(data[43:-20], -15)).to_bytes(4)
    with pytest.raises(SkinsegError, match="checksum"):
        read_image(data)


def test_png_with_large_corrupt_or_trailing_metadata_decodes(face):
    history = b"XML:com.adobe.xmp\0\0" + zlib.compress(b"edit" * 500_000)
    untagged, with_history = build_png(face), build_png(face, zTXt=history)
    chunk = with_history[33 : 45 + len(history)]
    previous_limit = PngImagePlugin.MAX_TEXT_CHUNK
    for data in (
        with_history,
        untagged[:-12] + chunk + untagged[-12:],
        with_history.replace(b"adobe", b"ad0be"),
        untagged[:-12],
        untagged + b"x",
    ):
        assert np.array_equal(read_image(data), face)
    assert previous_limit == PngImagePlugin.MAX_TEXT_CHUNK
    exif_chunk = build_png(face, eXIf=encode_exif(3)[6:])[33 : 45 + len(encode_exif(3)) - 6]
    assert np.array_equal(read_image(untagged[:-12] + exif_chunk + untagged[-12:]), face[::-1, ::-1])


@pytest.mark.parametrize(
    ("file_format", "options"),
    [("JPEG", {}), ("PNG", {"compress_level": 0}), ("AVIF", {"speed": 10}), ("GIF", {}), ("HEIF", {})],
)
def test_zero_filled_data_raises(astronaut, file_format, options):
    if file_format == "HEIF":
        import_or_skip("pillow_heif").register_heif_opener()
    padded = Image.Exif()
    padded[0x927C] = bytes(600)
    complete = encode_image(astronaut, file_format, exif=padded, **options)
    assert compute_mean_difference(read_image(complete), astronaut) < 6
    for start in np.linspace(0.3, 0.85, 60 if file_format == "JPEG" else 5) * len(complete):
        head = complete[: int(start)]
        for damaged in (head.ljust(len(complete), b"\0"), head + bytes(512) + complete[len(head) + 512 :]):
            with pytest.raises(SkinsegError, match="damaged"):
                read_image(damaged)


@pytest.mark.compatibility
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "BMP", "PPM", "GIF", "TIFF", "AVIF"])
@pytest.mark.parametrize("retained_fraction", [0.5, 0.9])
def test_truncated_image_raises(tmp_path, face, file_format, retained_fraction):
    complete = encode_image(face, file_format)
    with pytest.raises(SkinsegError, match=r"truncated\.jpg: damaged"):
        read_image(save_file(tmp_path / "truncated.jpg", complete[: int(retained_fraction * len(complete))]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_non_image_file_error_names_cause(tmp_path, content, cause):
    with pytest.raises(SkinsegError, match=cause):
        read_image(save_file(tmp_path / "a.png", content))


def test_max_megapixels_applies_to_header(tmp_path, face):
    data = encode_image(face, "PNG")
    header = b"IHDR" + struct.pack(">II", 30000, 30000) + data[24:29]
    previous_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(SkinsegError, match="900 megapixels, over the limit of 250"):
        read_image(save_file(tmp_path / "a.png", data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]))
    with pytest.raises(SkinsegError, match="max-megapixels"):
        read_image(save_file(tmp_path / "b.png", data), max_megapixels=0.01)
    assert previous_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.compatibility
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_pillow_pixel_limit_is_ignored(tmp_path, face, monkeypatch, suffix):
    path = save_file(tmp_path / f"a{suffix}", face)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(read_image(path), face)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_fifo_raises_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(SkinsegError, match="not a regular file"):
        read_image(tmp_path / "a.jpg")


def test_missing_heic_extra_raises(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(SkinsegError, match=r"a\.heic.*\[heic\]"):
        read_image(save_file(tmp_path / "a.heic", b"\0\0\0\x18ftypheic" + bytes(100)))


@pytest.mark.compatibility
def test_heic_orientation(tmp_path, face):
    import_or_skip("pillow_heif").register_heif_opener()
    rotated = encode_image(np.rot90(face).copy(), "HEIF", quality=95, exif=encode_exif(6))
    assert np.abs(read_image(save_file(tmp_path / "a.heic", rotated)).astype(int) - face).mean() < 4


@given(arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([3, 4]))))
def test_encoded_png_decodes_in_pillow(image):
    assert np.array_equal(read_pixels(io.BytesIO(encode_png(image))), image)


def test_bool_mask_encodes_as_0_and_255():
    mask = np.random.default_rng(0).random((900, 700)) < 0.5
    assert np.array_equal(cv2.imdecode(np.frombuffer(encode_png(mask), np.uint8), cv2.IMREAD_UNCHANGED), mask * 255)


@pytest.mark.compatibility
def test_multi_strip_png_decodes_in_opencv(astronaut):
    grey = np.tile(astronaut[..., 0], (3, 3))[:, ::-1]
    assert np.array_equal(cv2.imdecode(np.frombuffer(encode_png(grey), np.uint8), cv2.IMREAD_UNCHANGED), grey)
