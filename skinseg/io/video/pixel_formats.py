"""Conversion of a decoded video frame to sRGB pixels. Code numbers are those of ITU-T H.273."""

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from skinseg._typing import Array
from skinseg.io.colour.srgb import SRGB, attach_alpha, convert_to_srgb, create_conversion_error, parse_cicp

BT709 = 1
_BT601 = 6
_BT2020 = 9
# The weights of red and of blue in luma.
_LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    6: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
_UNSUPPORTED_MATRICES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp", 15: "Dolby Vision's IPT"}
# Without both flags, swscale rounds down and its output is 1 to 1.5 levels too dark.
_EXACT_CONVERSION = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def compute_ycbcr_matrix(matrix_code: int, bits: int = 8, *, full_range: bool = False) -> Array:
    """Return the 3x4 affine matrix from RGB in 0 to 1 to Y, Cb and Cr samples with a depth of `bits`.

    `matrix_code` is the H.273 matrix coefficients code. The samples have limited range unless `full_range` is set.
    """
    red_weight, blue_weight = _LUMA_WEIGHTS[matrix_code]
    luma = np.array([red_weight, 1 - red_weight - blue_weight, blue_weight])
    rows = np.stack([luma, ([0, 0, 1] - luma) / (2 - 2 * blue_weight), ([1, 0, 0] - luma) / (2 - 2 * red_weight)])
    step = 2 ** (bits - 8)
    spans = [2**bits - 1] * 3 if full_range else [219 * step, 224 * step, 224 * step]
    return np.column_stack([rows * np.array(spans)[:, None], [0 if full_range else 16 * step, 128 * step, 128 * step]])


def is_monochrome(pixel_format: av.VideoFormat) -> bool:
    """Return whether `pixel_format` is greyscale, with or without alpha."""
    return len(pixel_format.components) < 3 and not pixel_format.has_palette


def convert_frame(
    frame: av.VideoFrame, profile: bytes | None, reformatter: VideoReformatter
) -> tuple[Array, list[str]]:
    """Return the pixels of `frame` in the format of `read_image`, but without rotation, and a list of warnings.

    The ICC `profile` overrides the colour tags of the frame unless they declare HDR. `reformatter` caches the swscale
    context between frames. Raises SkinsegError for an unsupported colour encoding.
    """
    pixel_format, encoding = frame.format, parse_cicp(frame.color_primaries, frame.color_trc)
    colour = profile if profile and not encoding.is_hdr else encoding
    bits = pixel_format.components[0].bits
    has_alpha = pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)
    if len(pixel_format.components) > 2 and not pixel_format.is_rgb:
        frame.colorspace = _get_matrix_code(frame)
    is_planar_ycbcr = pixel_format.name.startswith("yuv") and not pixel_format.is_big_endian
    if is_planar_ycbcr and (bits > 8 or has_alpha or "444" in pixel_format.name):
        samples, alpha = _convert_planes(frame, bits)
    elif is_monochrome(pixel_format) and not has_alpha:
        samples, alpha = _convert_monochrome(frame, reformatter), None
    else:
        is_high_depth = bits > 8 and colour != SRGB
        target_format = ("rgba64le" if has_alpha else "rgb48le") if is_high_depth else "rgba" if has_alpha else "rgb24"
        samples = reformatter.reformat(
            frame, format=target_format, interpolation=_EXACT_CONVERSION, threads=1
        ).to_ndarray()
        samples, alpha = np.ascontiguousarray(samples[..., :3]), samples[..., 3] if has_alpha else None
    rgb, warnings = convert_to_srgb(samples, "L" if samples.ndim == 2 else "RGB", colour)
    return attach_alpha(rgb, alpha), warnings


def get_plane_arrays(frame: av.VideoFrame) -> list[Array]:
    """Return a 2-D view of the samples in each plane of the planar `frame`."""
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes]  # type: ignore[call-overload]


def _get_matrix_code(frame: av.VideoFrame) -> int:
    if frame.colorspace in _LUMA_WEIGHTS:
        return frame.colorspace
    if frame.colorspace > 3:
        raise create_conversion_error(_UNSUPPORTED_MATRICES.get(frame.colorspace, f"matrix code {frame.colorspace}"))
    if frame.color_primaries in (BT709, 5, _BT601, _BT2020):
        return frame.color_primaries
    # Video players assume BT.709 for untagged high-definition video, and BT.601 otherwise.
    return BT709 if max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576 else _BT601


def _convert_planes(frame: av.VideoFrame, bits: int) -> tuple[Array, "Array | None"]:
    """Return RGB and alpha of a planar YCbCr `frame`. For these formats swscale is slower and up to 2 levels darker."""
    luma, cb, cr, *alpha = get_plane_arrays(frame)
    ycbcr = cv2.merge([luma, *(cv2.resize(plane, luma.shape[::-1]) for plane in (cb, cr))])
    full_range = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    rgb_to_ycbcr = np.vstack([compute_ycbcr_matrix(frame.colorspace, bits, full_range=full_range), [0, 0, 0, 1]])
    samples = cv2.transform(ycbcr, np.linalg.inv(rgb_to_ycbcr)[:3] * np.iinfo(luma.dtype).max)
    return samples, cv2.convertScaleAbs(alpha[0], alpha=255 / (2**bits - 1)) if alpha else None


def _convert_monochrome(frame: av.VideoFrame, reformatter: VideoReformatter) -> Array:
    """Return (H, W) full-range samples. swscale treats every grey format as full range, whatever the frame declares."""
    bits, is_limited = frame.format.components[0].bits, frame.color_range == ColorRange.MPEG
    samples = reformatter.reformat(frame, format="gray16le" if bits > 8 else "gray", threads=1).to_ndarray()
    if not is_limited:
        return samples
    # swscale has scaled the largest code of `bits` bits to that of the array's type.
    step = 2 ** (bits - 8) / (2**bits - 1)
    gain, white = 1 / (219 * step), 65535 if bits > 8 else 255
    return cv2.addWeighted(samples, gain, samples, 0, -white * 16 / 219)
