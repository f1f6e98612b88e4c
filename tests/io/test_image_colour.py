"""Tests that every colour encoding, bit depth and sample layout of a scene decodes to the same sRGB pixels."""

import io
import struct

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from skimage.color import rgb2hsv, rgb2lab, rgb2ycbcr

from skinseg import SkinsegError, read_image
from skinseg.io.colour import srgb
from tests.helpers.colours import (
    CICP_ENCODINGS,
    TO_ADOBE,
    compute_mean_difference,
    encode_pq,
    linearise_image,
    quantise_signal,
)
from tests.helpers.common import encode_image, import_or_skip, save_file

ADOBE_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The red and blue primaries are swapped, so the expected conversion is known exactly.
SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.fixture
def scene(face):
    """The face image, scaled below the knee of HDR tone mapping."""
    return (face * 0.9).astype(np.uint8)


def build_png(samples, **chunks):
    data = imagecodecs.png_encode(np.ascontiguousarray(samples))
    file = io.BytesIO()
    for chunk_type, content in chunks.items():
        PngImagePlugin.putchunk(file, chunk_type.encode(), content)
    return bytes(data[:33]) + file.getvalue() + bytes(data[33:])


def build_tiff(samples, photometric, **options):
    file = io.BytesIO()
    if options.get("planarconfig") == "separate":
        samples = np.moveaxis(samples, -1, 0)
    tifffile.imwrite(file, np.ascontiguousarray(samples), photometric=photometric, **options)
    return file.getvalue()


def convert_to_adobe_rgb(scene):
    return quantise_signal((linearise_image(scene) @ TO_ADOBE.T) ** (1 / 2.2))


def encode_fixed_point(*values):
    return struct.pack(f">{len(values)}I", *(round(value * 100_000) for value in values))


@pytest.mark.parametrize("space", CICP_ENCODINGS)
def test_png_cicp_overrides_icc_profile(scene, space):
    primaries, transfer, encode_signal = CICP_ENCODINGS[space]
    profile = b"name\0\0" + imagecodecs.zlib_encode(SWAPPED_PROFILE)
    data = build_png(
        quantise_signal(encode_signal(linearise_image(scene)), 16),
        cICP=bytes([primaries, transfer, 0, 1]),
        iCCP=profile,
    )
    assert compute_mean_difference(read_image(data), scene) < 0.1


@pytest.mark.parametrize("primaries", [4, 5, 6, 8, 11, 22])
def test_white_point_adaptation_preserves_grey(scene, primaries):
    grey = scene[..., [0, 0, 0]]
    assert np.array_equal(read_image(build_png(grey, cICP=bytes([primaries, 13, 0, 1]))), grey)


@pytest.mark.compatibility
def test_white_point_adaptation_matches_littlecms(scene):
    white, *colours = [(0.3457, 0.3585), (0.7347, 0.2653), (0.1596, 0.8404), (0.0366, 0.0001)]
    profile = imagecodecs.cms_profile(
        "rgb", whitepoint=(*white, 1), primaries=[value for xy in colours for value in (*xy, 1)], gamma=1.8
    )
    tagged = build_png(scene, gAMA=encode_fixed_point(1 / 1.8), cHRM=encode_fixed_point(*white, *np.ravel(colours)))
    assert (
        compute_mean_difference(read_image(tagged), read_image(encode_image(scene, "PNG", icc_profile=profile))) < 0.3
    )


def test_limited_range_png(scene):
    data = build_png(quantise_signal((16 + scene / 255 * 219) / 255), cICP=b"\1\x0d\0\0")
    assert compute_mean_difference(read_image(data), scene) < 0.4


@pytest.mark.compatibility
@pytest.mark.parametrize("space", ["pq", "hlg", "p3", "linear"])
@pytest.mark.parametrize("file_format", ["avif", "heic"])
def test_nclx_conversion(scene, file_format, space):
    primaries, transfer, encode_signal = CICP_ENCODINGS[space]
    if file_format == "avif":
        samples = quantise_signal(encode_signal(linearise_image(scene)), 10)
        data = imagecodecs.avif_encode(samples, level=100, speed=10, bitspersample=10, pixelformat="yuv444")
        data = bytearray(data)
        struct.pack_into(">HH", data, data.index(b"nclx") + 4, primaries, transfer)
    else:
        data = io.BytesIO()
        import_or_skip("pillow_heif").from_bytes(
            "RGB;16", scene.shape[1::-1], quantise_signal(encode_signal(linearise_image(scene)), 16).tobytes()
        ).save(
            data,
            quality=-1,
            chroma=444,
            color_primaries=primaries,
            transfer_characteristics=transfer,
            matrix_coefficients=6,
            full_range_flag=1,
            enc_params={"preset": "ultrafast"},
        )
        data.seek(0)
    assert compute_mean_difference(read_image(data), scene) < 0.5


def test_tone_mapping_preserves_hue_and_monotonicity():
    skin = np.array([[[224, 160, 130]]])
    ramp = np.hstack([encode_pq(linearise_image(skin), nits) for nits in (100, 203, 300, 600, 2000)])
    image = read_image(build_png(quantise_signal(ramp, 16), cICP=b"\x09\x10\0\1"))
    assert np.abs(rgb2hsv(image) - rgb2hsv(skin / 255))[..., :2].max() < 0.015
    assert (np.diff(image[0, :, 0].astype(int)) > 0).all() and np.array_equal(image[0, 1], skin[0, 0])


def test_icc_profile_with_hdr_cicp_tag(scene):
    profile = SRGB_PROFILE + b"cicp\0\0\0\0\x09\x10\0\1"
    data = build_tiff(quantise_signal(encode_pq(linearise_image(scene)), 16), "rgb", iccprofile=profile)
    assert compute_mean_difference(read_image(data), scene) < 0.1


@pytest.mark.parametrize(("cicp", "cause"), [(b"\1\x09\0\1", "logarithmic"), (b"\x0a\x0d\0\1", "XYZ")])
def test_unsupported_cicp_raises(scene, cicp, cause):
    with pytest.raises(SkinsegError, match=f"{cause}.*cannot be converted"):
        read_image(build_png(scene, cICP=cicp))


def test_png_gamma_and_chromaticities(scene):
    data = build_png(quantise_signal(linearise_image(scene), 16), gAMA=encode_fixed_point(1))
    assert compute_mean_difference(read_image(data), scene) == 0
    grey = build_png(quantise_signal(linearise_image(scene[..., 0]) ** (1 / 1.8)), gAMA=encode_fixed_point(1 / 1.8))
    assert compute_mean_difference(read_image(grey), scene[..., [0, 0, 0]]) < 0.4
    wide_gamut = build_png(
        convert_to_adobe_rgb(scene), gAMA=encode_fixed_point(1 / 2.2), cHRM=encode_fixed_point(*ADOBE_CHROMATICITIES)
    )
    assert compute_mean_difference(read_image(wide_gamut), scene) < 0.4


@pytest.mark.parametrize("chromaticities", [(0,) * 8, (0.3, 0.3) * 4, (0.31, 0.33, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)])
def test_invalid_chromaticities_are_ignored(scene, chromaticities):
    exif = Image.Exif()
    exif.update({318: chromaticities[:2], 319: chromaticities[2:], 0x8769: {0xA001: 0xFFFF, 0xA500: 1.0}})
    assert np.array_equal(read_image(encode_image(scene, "PNG", exif=exif)), scene)
    assert np.array_equal(
        read_image(build_png(scene, cHRM=encode_fixed_point(*chromaticities), gAMA=encode_fixed_point(45.455))), scene
    )


def test_srgb_metadata_preserves_pixels(scene):
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R98"}}
    exif.update({318: (0.372, 0.371), 319: (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)})
    for data in (
        build_png(
            scene,
            gAMA=encode_fixed_point(1 / 2.2),
            cHRM=encode_fixed_point(0.31269, 0.32899, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
        ),
        build_png(scene, sRGB=b"\0", gAMA=encode_fixed_point(1)),
        build_png(scene, cICP=b"\1\1\0\1"),
        encode_image(scene, "PNG", icc_profile=SRGB_PROFILE),
        encode_image(scene, "PNG", exif=exif),
    ):
        assert np.array_equal(read_image(data), scene)


@pytest.mark.compatibility
@pytest.mark.parametrize(
    "tags",
    [
        {0x8769: {0xA001: 0xFFFF, 0xA005: {1: "R03"}}},
        {0x8769: {0xA001: 2}},
        {318: ADOBE_CHROMATICITIES[:2], 319: ADOBE_CHROMATICITIES[2:], 0x8769: {0xA001: 0xFFFF, 0xA500: 2.2}},
    ],
)
@pytest.mark.parametrize("byte_order", "<>")
def test_exif_adobe_rgb_conversion(scene, tags, byte_order):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update(tags)
    data = encode_image(convert_to_adobe_rgb(scene), "JPEG", quality=100, subsampling=0, exif=exif)
    assert compute_mean_difference(read_image(data), scene) < 1
    assert compute_mean_difference(read_image(encode_image(convert_to_adobe_rgb(scene), "PNG", exif=exif)), scene) < 0.4
    if 0xA005 not in tags[0x8769]:  # Pillow cannot write the interoperability IFD to a TIFF.
        assert (
            compute_mean_difference(
                read_image(encode_image(convert_to_adobe_rgb(scene), "TIFF", exif=exif.tobytes())), scene
            )
            < 0.4
        )
    assert np.array_equal(read_image(encode_image(scene, "PNG", exif=exif, icc_profile=SRGB_PROFILE)), scene)


@pytest.mark.compatibility
@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
def test_icc_profile_conversion(scene, file_format):
    data = encode_image(scene[..., ::-1].copy(), file_format, icc_profile=SWAPPED_PROFILE, lossless=True)
    assert compute_mean_difference(read_image(data), scene) < 0.1


def test_bmp_icc_profile_conversion(scene):
    untagged = encode_image(scene[..., ::-1].copy(), "BMP")
    header = bytearray(untagged[:54].ljust(138, b"\0"))
    struct.pack_into("<II", header, 10, 138, 124)
    struct.pack_into("<II", header, 126, len(untagged) + 84 - 14, len(SWAPPED_PROFILE))
    header[70:74] = b"DEBM"
    assert compute_mean_difference(read_image(header + untagged[54:] + SWAPPED_PROFILE), scene) < 0.1


@pytest.mark.compatibility
def test_icc_conversion_precedes_quantisation(scene):
    grey = imagecodecs.cms_profile("gray", whitepoint=(0.3127, 0.329, 1), gamma=1.0)
    image = read_image(build_tiff(quantise_signal(linearise_image(scene[..., 0]), 16), "minisblack", iccprofile=grey))
    assert compute_mean_difference(image, scene[..., [0, 0, 0]]) < 0.1
    swapped = build_tiff((scene[..., ::-1] / 255).astype(np.float32), "rgb", iccprofile=SWAPPED_PROFILE)
    assert compute_mean_difference(read_image(swapped), scene) < 0.1


def test_invalid_icc_profile_warns(tmp_path, scene):
    with pytest.warns(UserWarning, match=r"a\.png.*profile"):
        assert np.array_equal(
            read_image(save_file(tmp_path / "a.png", scene, icc_profile=b"chromaticities" * 50)), scene
        )


def test_lut_matches_direct_conversion(scene):
    convert = srgb._LutConverter(lambda samples: samples[..., [1, 2, 0]])
    convert._pixel_count = 1 << 25
    assert np.array_equal(convert(scene), scene[..., [1, 2, 0]]) and convert._lut is not None


DEPTH_CONVERTERS = {
    "uint8": lambda normalised: quantise_signal(normalised),
    "uint16": lambda normalised: quantise_signal(normalised, 16),
    "big-endian": lambda normalised: quantise_signal(normalised, 16).astype(">u2"),
    "int16": lambda normalised: np.rint(normalised * 32767).astype(np.int16),
    "signed": lambda normalised: np.rint(normalised * 65535 - 32768).astype(np.int16),
    "uint32": lambda normalised: np.rint(normalised * (2**32 - 1)).astype(np.uint32),
    "8 bits in 32": lambda normalised: quantise_signal(normalised).astype(np.int32),
    "float16": lambda normalised: normalised.astype(np.float16),
    "float32": lambda normalised: normalised.astype(np.float32),
    "float64 to 255": lambda normalised: normalised * 255,
    "float32 to 65535": lambda normalised: (normalised * 65535).astype(np.float32),
}
LAYOUTS = [{}, {"planarconfig": "separate", "compression": "lzw"}, {"tile": (32, 32), "compression": "zstd"}]


@pytest.mark.compatibility
@pytest.mark.parametrize("depth", DEPTH_CONVERTERS)
def test_tiff_depths_and_layouts(scene, depth):
    samples = DEPTH_CONVERTERS[depth](scene / 255)
    for layout in LAYOUTS:
        assert np.array_equal(read_image(build_tiff(samples, "rgb", **layout)), scene)
    assert np.array_equal(read_image(build_tiff(samples[..., 0], "minisblack", bigtiff=True)), scene[..., [0, 0, 0]])


@pytest.mark.parametrize("depth", ["uint8", "uint16", "float32"])
def test_tiff_colour_models(scene, depth):
    normalised, convert_depth = scene / 255, DEPTH_CONVERTERS[depth]
    assert np.array_equal(
        read_image(build_tiff(convert_depth(1 - normalised[..., 0]), "miniswhite")), scene[..., [0, 0, 0]]
    )
    assert np.array_equal(
        read_image(build_tiff(convert_depth(np.dstack([1 - normalised, 0 * normalised[..., 0]])), "separated")), scene
    )
    extra_channel_tiff = build_tiff(
        convert_depth(np.dstack([normalised, 0 * normalised[..., 0]])), "rgb", extrasamples=["unspecified"]
    )
    assert np.array_equal(read_image(extra_channel_tiff), scene)


@pytest.mark.compatibility
def test_tiff_lab_ycbcr_palette_and_packed_bits(scene):
    lab = rgb2lab(scene, illuminant="D65")
    for bits, dtype in ((8, np.uint8), (16, np.uint16)):
        samples = np.rint(lab * [(2**bits - 1) / 100, 2 ** (bits - 8), 2 ** (bits - 8)]).astype(int).astype(dtype)
        assert compute_mean_difference(read_image(build_tiff(samples, "cielab")), scene) < 2
    ycbcr = cv2.cvtColor(scene, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    assert compute_mean_difference(read_image(build_tiff(ycbcr, "ycbcr", subsampling=(1, 1))), scene) < 0.5
    data = build_tiff(scene, "rgb", compression="jpeg", compressionargs={"level": 98})
    assert compute_mean_difference(read_image(data), scene) < 3
    colours = np.random.default_rng(0).integers(0, 256, (3, 1 << 16), np.uint16)
    indices = scene[..., 0] * np.uint16(200)
    assert np.array_equal(read_image(build_tiff(indices, "palette", colormap=colours * 257)), colours.T[indices])
    packed = bytearray(build_tiff(np.array([[0x0F, 0x50]], np.uint8), "minisblack", metadata=None))
    for tag, value in ((256, 4), (258, 4)):
        struct.pack_into("<H", packed, tifffile.TiffFile(io.BytesIO(packed)).pages[0].tags[tag].valueoffset, value)
    assert read_image(packed)[0, :, 0].tolist() == [0, 255, 85, 0]


@pytest.mark.compatibility
@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_ycbcr_tiff_applies_reference_black_white(scene, compression, planarconfig):
    # scikit-image's YCbCr has the studio range of BT.601.
    samples = np.rot90(np.rint(rgb2ycbcr(scene)).astype(np.uint8))
    options = {"compression": compression, "planarconfig": planarconfig, "extratags": [(274, "H", 1, 6)]}
    file = io.BytesIO(build_tiff(samples, "ycbcr", subsampling=(1, 1), **options))
    with tifffile.TiffFile(file) as parsed:
        parsed.pages[0].tags["ReferenceBlackWhite"].overwrite((16, 1, 235, 1, 128, 1, 240, 1, 128, 1, 240, 1))
    assert compute_mean_difference(read_image(file.getvalue()), scene) < 1


@pytest.mark.parametrize("depth", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("alpha_type", ["assocalpha", "unassalpha"])
def test_tiff_alpha_and_orientation(scene, depth, alpha_type):
    alpha = np.full((*scene.shape[:2], 1), 0.8)
    alpha[:10] = 0
    normalised = np.dstack([scene / 255 * (alpha if alpha_type == "assocalpha" else 1), alpha])
    data = build_tiff(
        DEPTH_CONVERTERS[depth](np.rot90(normalised)), "rgb", extrasamples=[alpha_type], extratags=[(274, "H", 1, 6)]
    )
    assert compute_mean_difference(read_image(data), np.dstack([scene * (alpha > 0), alpha * 255])) < 0.4


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw", "packbits"])
def test_pillow_tiff_round_trip(scene, mode, compression):
    image = Image.fromarray(scene).convert(mode)
    data = encode_image(image, "TIFF", compression=compression)
    assert compute_mean_difference(read_image(data), np.array(image.convert("RGB"))) < 1


def test_float_white_level_ignores_outliers(scene):
    floats = (scene[..., 0] / 255).astype(np.float32)
    floats[0, :3] = 1.01, 40, np.nan
    image = read_image(build_tiff(floats, "minisblack"))[..., 0]
    assert image[0, :3].tolist() == [255, 255, 0] and np.array_equal(image[1:], scene[1:, :, 0])


@pytest.mark.parametrize("bits", [10, 12])
def test_low_bit_depth_in_uint16_scales_and_warns(scene, bits):
    samples = quantise_signal(scene / 255, bits)
    for data in (build_png(samples), build_tiff(samples, "rgb")):
        with pytest.warns(UserWarning, match=f"read as {bits}-bit"):
            assert np.array_equal(read_image(data), scene)
    assert np.array_equal(read_image(build_tiff(samples, "rgb", extratags=[(281, "H", 1, 2**bits - 1)])), scene)


def test_dark_high_depth_image_is_not_rescaled(scene):
    with pytest.warns(UserWarning, match="read as 16-bit"):
        assert np.array_equal(read_image(build_png(scene // 5 * np.uint16(257) + 1)), scene // 5)
    overexposed = build_tiff(np.float32([[[0.2] * 3, [50] * 3]]), "rgb", iccprofile=SRGB_PROFILE)
    assert read_image(overexposed)[0, :, 0].tolist() == [51, 255]
    dark = scene // 20
    assert np.array_equal(read_image(build_png(dark * np.uint16(257))), dark)
    assert np.array_equal(read_image(build_png(dark * np.uint16(257) + 1, sRGB=b"\0")), dark)


@pytest.mark.compatibility
def test_16_bit_png_transparency(scene):
    samples = scene * np.uint16(257)
    samples[:4] = 7
    assert read_image(build_png(samples, tRNS=b"\0\7" * 3))[:, 0, 3].tolist()[:6] == [0, 0, 0, 0, 255, 255]
    grey = read_image(build_png(np.dstack([samples[..., 0], (samples[..., 0] != 7) * np.uint16(65535)])))
    assert not grey[:4].any() and np.array_equal(grey[4:, :, 0], scene[4:, :, 0])


def test_camera_raw_file_raises(scene):
    with pytest.raises(SkinsegError, match="raw file"):
        read_image(build_tiff(scene, "rgb", extratags=[(50706, "B", 4, (1, 4, 0, 0))]))
