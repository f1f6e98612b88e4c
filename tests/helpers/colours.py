"""Reference colour encodings, from the matrices and transfer functions published in the standards."""

import numpy as np

# From linear sRGB: ITU-R BT.2087, SMPTE EG 432-1 and the Adobe RGB (1998) specification.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_ADOBE = np.array([[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]])


def linearise_image(image):
    encoded = np.asarray(image) / 255
    return np.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)


def encode_srgb(linear):
    return np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, linear * 12.92)


def encode_pq(linear, white_nits=203):
    power = (linear @ TO_BT2020.T * white_nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(linear):
    display_light = linear @ TO_BT2020.T * 0.203
    scene = display_light * np.maximum(display_light @ [0.2627, 0.6780, 0.0593], 1e-9)[..., None] ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene > 1 / 12, upper, np.sqrt(3 * scene))


# ITU-T H.273 primaries code, transfer code, and the function that encodes linear sRGB.
CICP_ENCODINGS = {
    "pq": (9, 16, encode_pq),
    "hlg": (9, 18, encode_hlg),
    "p3": (12, 13, lambda linear: encode_srgb(linear @ TO_P3.T)),
    "bt2020": (9, 14, lambda linear: encode_srgb(linear @ TO_BT2020.T)),
    "linear": (1, 8, lambda linear: linear),
    "gamma 2.8": (1, 5, lambda linear: linear ** (1 / 2.8)),
}


def quantise_signal(signal, bits=8):
    return np.rint(signal.clip(0, 1) * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def compute_mean_difference(image, expected):
    """Return the mean absolute difference between the uint8 `image` and `expected`."""
    assert image.shape == expected.shape and image.dtype == np.uint8
    return np.abs(image.astype(float) - expected).mean()
