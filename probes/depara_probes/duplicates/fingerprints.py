"""Fingerprints: all that is stored of a training image, to recognize its near-duplicates later.

A fingerprint is `HASH[KEY][/RADIUS|=DIGEST]`, or `=DIGEST` alone:

- `HASH` holds the signs of the 128 lowest spatial frequencies, or zeros if they identify nothing.
- `KEY` hashes a file name that identifies the source image.
- `RADIUS` is the largest Hamming distance of a near-duplicate, where that is below the default
  because distinct images of the set have similar hashes.
- `DIGEST` matches exactly: the thumbnails, which no resize setting changes, or the resized pixels.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from depara_probes.dataset import compute_digest
from depara_probes.duplicates.grouping import ensure_grouped
from depara_probes.duplicates.matching import compute_source_key
from depara_probes.duplicates.similarity import (
    ORIENTATION_COUNT,
    THUMBNAIL_SIZE,
    Floats,
    Indices,
    NeighborIndex,
    flip_and_transpose,
)
from depara_probes.errors import ProbeError
from depara_probes.samples import NEAR_DUPLICATE_THRESHOLD, ImageSignature, Sample

DIGEST_PREFIX = "="
"""Precedes the digest in a fingerprint."""
_HASH_BITS = 128
_DEFAULT_RADIUS = 16
_NEIGHBOR_COUNT = 4
_LOOK_ALIKE_QUANTILE = 0.05
_QUERY_BATCH_SIZE = 4096
_MIN_COEFFICIENT = 1.0  # the sign of a smaller coefficient is rounding noise
_FINGERPRINT_FORMAT = re.compile(
    r"(?:(?P<hash>[0-9a-f]{32})(?P<key>[0-9a-f]{16})?(?:/(?P<radius>\d\d?))?)?"
    rf"(?:{DIGEST_PREFIX}(?P<digest>[0-9a-f]{{16}}))?"
)
_NO_HASH = "0" * (_HASH_BITS // 4)
_DCT_BASIS = (
    np.cos(np.outer(np.arange(16), np.arange(THUMBNAIL_SIZE) + 0.5) * np.pi / THUMBNAIL_SIZE) / 4
)
_LOW_FREQUENCY_INDICES = np.argsort(np.add.outer(*[np.arange(16) ** 2] * 2), None, kind="stable")[
    1 : _HASH_BITS + 1
]


def compute_fingerprints(sample: Sample) -> tuple[str, ...]:
    """Compute each image's fingerprint, for `DuplicateIndex.from_samples`.

    Fingerprints match copies that were re-encoded, resized, flipped, rotated by multiples of 90°,
    brightened or named by Roboflow. They match few that were shifted, cropped or slightly rotated.
    """
    if not len(sample):
        return ()
    signatures = ensure_grouped(sample).signatures
    spectra = np.array([_compute_spectra(x.luma.astype(np.float32)) for x in signatures])
    radii = _compute_radii(signatures, spectra)
    radii[np.median(abs(spectra), axis=1) <= _MIN_COEFFICIENT] = -1
    fingerprints = []
    for entry, signature, spectrum, radius in zip(
        sample.entries, signatures, spectra, radii, strict=True
    ):
        key = compute_source_key(entry) or ""
        if radius < 0 or not signature.is_matchable:
            fingerprints.append(_NO_HASH + key + DIGEST_PREFIX + _hash_thumbnails(signature))
        else:
            suffix = f"/{radius}" if radius < _DEFAULT_RADIUS else ""
            fingerprints.append(np.packbits(spectrum > 0).tobytes().hex() + key + suffix)
    return tuple(fingerprints)


class FingerprintIndex:
    """A search index of stored fingerprints.

    Attributes:
        keys: Their file name hashes.
        digests: Their digests.
    """

    def __init__(self, fingerprints: Iterable[str]) -> None:
        self.keys: set[str] = set()
        self.digests: set[str] = set()
        hashes = bytearray()
        radii = []
        for text in fingerprints:
            match = _FINGERPRINT_FORMAT.fullmatch(text)
            if not match:
                raise ProbeError(f"{text!r} is no image's fingerprint: 32 or 48 hex digits.")
            self.keys.update(filter(None, [match["key"]]))
            self.digests.update(filter(None, [match["digest"]]))
            if match["hash"] not in (None, _NO_HASH):
                hashes += bytes.fromhex(match["hash"])
                radii.append(int(match["radius"] or _DEFAULT_RADIUS))
        bits = np.unpackbits(np.frombuffer(hashes, np.uint8)).reshape(-1, _HASH_BITS)
        self._index = NeighborIndex(2 * bits.astype(np.float32) - 1)
        self._radii = np.array(radii)

    def find_matching(self, signatures: Sequence[ImageSignature]) -> list[int]:
        """Return the indices of images that match a stored hash, in any orientation, or digest."""
        is_match = np.array([_hash_thumbnails(x) in self.digests for x in signatures], dtype=bool)
        if len(self._radii) and signatures:
            neighbors, distances = _find_nearest_hashes(self._index, signatures)
            is_match |= (distances <= self._radii[neighbors]).any(axis=1)
        return np.flatnonzero(is_match).tolist()


def _hash_thumbnails(signature: ImageSignature) -> str:
    return compute_digest(signature.detail.tobytes() + signature.chroma.tobytes())


def _compute_radii(signatures: Sequence[ImageSignature], spectra: Floats) -> Indices:
    """Return under half the Hamming distance from each image to the nearest distinct one: (n,).

    Among look-alike images, a new image may fall closer than any known one did. They therefore
    also use a low quantile of each other's distances. A negative radius matches nothing.
    """
    neighbors, distances = _find_nearest_hashes(NeighborIndex(np.sign(spectra)), signatures)
    originals = np.unique([str(x.original) for x in signatures], return_inverse=True)[1]
    is_distinct = originals[neighbors] != originals[:, None]
    nearest = distances.min(axis=1, initial=_HASH_BITS, where=is_distinct)
    is_look_alike = np.array([x.min_similarity > NEAR_DUPLICATE_THRESHOLD for x in signatures])
    if is_look_alike.any():
        limit = np.quantile(nearest[is_look_alike], _LOOK_ALIKE_QUANTILE)
        nearest[is_look_alike] = nearest[is_look_alike].clip(max=limit)
    return np.asarray(nearest // 2 - 1, np.intp)


def _find_nearest_hashes(
    index: NeighborIndex, signatures: Sequence[ImageSignature]
) -> tuple[Indices, Floats]:
    """Return each image's nearest hashes in all orientations, and their distances: (n, k)."""
    neighbors = []
    distances = []
    for start in range(0, len(signatures), _QUERY_BATCH_SIZE):
        lumas = np.array(
            [x.luma for x in signatures[start : start + _QUERY_BATCH_SIZE]], np.float32
        )
        spectra = np.hstack(
            [_compute_spectra(flip_and_transpose(lumas, code)) for code in range(ORIENTATION_COUNT)]
        )
        indices, products = index.search(np.sign(spectra).reshape(-1, _HASH_BITS), _NEIGHBOR_COUNT)
        neighbors.append(indices.reshape(len(lumas), -1))
        distances.append((_HASH_BITS - products.reshape(len(lumas), -1)) / 2)
    return np.vstack(neighbors), np.vstack(distances)


def _compute_spectra(lumas: Floats) -> Floats:
    """Compute the lowest DCT coefficients, without the DC term: (..., 32, 32) → (..., 128)."""
    spectra = (_DCT_BASIS @ lumas @ _DCT_BASIS.T).reshape(*lumas.shape[:-2], -1)
    return np.asarray(spectra[..., _LOW_FREQUENCY_INDICES], np.float32)
