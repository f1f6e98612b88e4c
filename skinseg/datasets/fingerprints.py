"""Identifying images by their pixels: an exact digest, and a perceptual hash for near-duplicates."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.io.image.reader import read_raw_samples

_THUMBNAIL_SIZE = 16
_HASH_FREQUENCIES = 5
_NEIGHBOUR_COUNT = 16
# Thumbnails of near-duplicates differ by at most this RMS value, in 8-bit levels, plus a fraction of their contrast.
_NOISE_TOLERANCE = 2.0
_CONTRAST_TOLERANCE = 0.2
# A larger difference in one thumbnail pixel indicates a different object on the same background.
_MAX_PIXEL_DIFFERENCE = 64


class Fingerprint(NamedTuple):
    """`digest` is the SHA-256 of the decoded samples, and `thumbnail` is (16, 16, 3) uint8. Metadata is ignored."""

    digest: str
    thumbnail: Array
    shape: tuple[int, ...]


def compute_fingerprint(path: Path, max_megapixels: float) -> Fingerprint:
    """Return the fingerprint of the image at `path`. Raise SkinsegError if it is invalid or over `max_megapixels`."""
    samples = read_raw_samples(path, max_megapixels)
    digest = hashlib.sha256(samples.data)
    digest.update(str(samples.shape).encode())
    channels = np.atleast_3d(cv2.resize(samples, (_THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA))
    thumbnail = channels[..., :3] if channels.shape[2] > 2 else channels.repeat(3, axis=2)
    return Fingerprint(
        digest.hexdigest(), cv2.convertScaleAbs(thumbnail, alpha=255 / np.iinfo(samples.dtype).max), samples.shape[:2]
    )


def find_near_duplicates(thumbnails: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of `thumbnails` whose images are recompressed, resized, rotated or mirrored copies.

    Each thumbnail is compared only with its nearest neighbours by perceptual hash, so the time is not quadratic.
    """
    from scipy.spatial import KDTree

    if not thumbnails:
        return
    images = np.array(thumbnails, np.float32)
    tolerances = _NOISE_TOLERANCE + _CONTRAST_TOLERANCE * images.mean(axis=3).std(axis=(1, 2))
    hashes = _compute_hashes(images)
    distances, neighbours = KDTree(hashes).query(hashes, _NEIGHBOUR_COUNT + 1, distance_upper_bound=tolerances.max())
    for index, rank in zip(*np.nonzero(distances <= tolerances[:, None]), strict=True):
        neighbour = neighbours[index, rank]
        tolerance = min(tolerances[index], tolerances[neighbour])
        if neighbour != index and _are_similar(images[index], images[neighbour], tolerance):
            yield int(index), int(neighbour)


def _compute_hashes(images: Array) -> Array:
    """Return the lowest DCT magnitudes of `images`, made invariant to 90-degree rotation and mirroring.

    The distance between two hashes is at most the RMS difference between their thumbnails.
    """
    from scipy.fft import dctn

    spectra = dctn(images.mean(axis=3), axes=(1, 2), norm="ortho")[:, :_HASH_FREQUENCIES, :_HASH_FREQUENCIES]
    magnitudes = np.abs(spectra) / _THUMBNAIL_SIZE
    transposed = magnitudes.transpose(0, 2, 1)
    hashes = np.triu(np.maximum(magnitudes, transposed)) + np.tril(np.minimum(magnitudes, transposed), -1)
    return hashes.reshape(len(images), -1)


def _are_similar(first: Array, second: Array, tolerance: float) -> bool:
    flips = np.array([second, second[::-1], second[:, ::-1], second[::-1, ::-1]])
    differences = np.abs(np.concatenate([flips, flips.transpose(0, 2, 1, 3)]) - first).reshape(8, -1)
    is_close = np.square(differences).mean(axis=1) <= tolerance**2
    return bool((is_close & (differences.max(axis=1) <= _MAX_PIXEL_DIFFERENCE)).any())
