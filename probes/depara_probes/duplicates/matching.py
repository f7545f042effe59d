"""Find pairs of similar images by content, and source images by file name."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from depara_probes.dataset import ImageRecord, compute_digest
from depara_probes.duplicates.similarity import (
    CHROMA_SIZE,
    ORIENTATION_COUNT,
    THUMBNAIL_SIZE,
    Floats,
    Indices,
    NeighborIndex,
    apply_blur,
    center_and_normalize,
    compare_details,
    compute_norm,
    compute_similarity,
    flip_and_transpose,
)
from depara_probes.paths import parse_split_name
from depara_probes.samples import NEAR_DUPLICATE_THRESHOLD, ImageSignature

_MIN_SIMILARITY = 0.5
_CANDIDATE_COUNT = 8
_QUERY_BATCH_SIZE = 4096
_THUMBNAIL_BATCH_SIZE = 256  # fits in the CPU cache
_GRID = slice(5, THUMBNAIL_SIZE - 4, 3)  # eight points, symmetric about the center
_CHROMA_NORM_OFFSET = 10
_CHROMA_WEIGHTS = np.exp(
    -((np.arange(THUMBNAIL_SIZE)[_GRID, None] - np.arange(1.5, THUMBNAIL_SIZE, 4)) ** 2) / 12
)
_CHROMA_TO_GRID = (_CHROMA_WEIGHTS / _CHROMA_WEIGHTS.sum(axis=1, keepdims=True)).astype(np.float32)
_ROBOFLOW_NAME = re.compile(r"(.+?)\.rf\.[0-9a-z]{6,}.*", re.IGNORECASE)


class Match(NamedTuple):
    """The indices of a query and a known image, and how closely they match.

    Attributes:
        similarity: That of the aligned thumbnails, up to 1.
        detail: The correlation at a higher resolution; 0 if they differ anywhere.
    """

    query: int
    known: int
    similarity: float
    detail: float

    def is_duplicate(self, first: ImageSignature, second: ImageSignature) -> bool:
        """Return whether either measure reaches its threshold for both images."""
        is_similar = self.similarity >= max(first.min_similarity, second.min_similarity)
        return is_similar or self.detail >= max(first.min_detail, second.min_detail)


class DuplicateMatcher:
    """Searches the `known` images for similar ones."""

    def __init__(self, known: Sequence[ImageSignature]) -> None:
        self._known = known
        self._index = NeighborIndex(_flatten_maps(_compute_descriptors(known)))

    def find_matches(self, queries: Sequence[ImageSignature] | None = None) -> Iterator[Match]:
        """Yield the pairs that are at least loosely similar; see `Match.is_duplicate`.

        Args:
            queries: The images to look up. If None, search within the known images.
        """
        query_signatures = self._known if queries is None else queries
        if not (query_signatures and self._known):
            return
        starts = range(0, len(query_signatures), _QUERY_BATCH_SIZE)
        pairs = np.hstack(
            [self._find_candidates(query_signatures, start, queries is None) for start in starts]
        )
        if queries is None:  # verify (i, j) and (j, i) only once
            keys = pairs[:2].min(axis=0) * len(query_signatures) + pairs[:2].max(axis=0)
            pairs = pairs[:, np.unique(keys, return_index=True)[1]]
        for orientation in range(ORIENTATION_COUNT):
            indices = pairs[:2, pairs[2] == orientation].T.tolist()
            for start in range(0, len(indices), _THUMBNAIL_BATCH_SIZE):
                yield from self._verify_pairs(
                    query_signatures, indices[start : start + _THUMBNAIL_BATCH_SIZE], orientation
                )

    def _find_candidates(
        self, queries: Sequence[ImageSignature], start: int, is_self_search: bool
    ) -> Indices:
        """Return (3, pairs) for one batch: the query index, known index and query orientation."""
        descriptors = _compute_descriptors(queries[start : start + _QUERY_BATCH_SIZE])
        variants = np.stack(
            [
                _flatten_maps(flip_and_transpose(descriptors, orientation))
                for orientation in range(ORIENTATION_COUNT)
            ],
            1,
        )
        neighbors, products = self._index.search(
            variants.reshape(-1, variants.shape[2]), _CANDIDATE_COUNT
        )
        neighbor_count = neighbors.shape[1]
        codes = neighbors.reshape(len(variants), -1) * ORIENTATION_COUNT
        codes += np.arange(ORIENTATION_COUNT).repeat(neighbor_count)
        order = codes.argsort(axis=1)
        codes = np.take_along_axis(codes, order, 1)
        products = np.take_along_axis(products.reshape(codes.shape), order, 1)
        products[:, 1:][np.diff(codes) == 0] = -np.inf  # found in several trees
        if is_self_search:
            products[codes // ORIENTATION_COUNT == start + np.arange(len(codes))[:, None]] = -np.inf
        best = np.argsort(-products, axis=1)[:, :_CANDIDATE_COUNT]
        indices, ranks = np.nonzero(np.take_along_axis(products, best, 1) > 0)
        return np.stack(
            [start + indices, *np.divmod(codes[indices, best[indices, ranks]], ORIENTATION_COUNT)]
        )

    def _verify_pairs(
        self, queries: Sequence[ImageSignature], pairs: list[list[int]], orientation: int
    ) -> Iterator[Match]:
        first = [queries[i] for i, _ in pairs]
        second = [self._known[j] for _, j in pairs]
        scores = compute_similarity(
            flip_and_transpose(_stack_luma(first), orientation),
            _stack_luma(second),
            flip_and_transpose(_stack_chroma(first), orientation),
            _stack_chroma(second),
        )
        details = np.zeros(len(pairs), np.float32)
        rows = np.flatnonzero(scores >= NEAR_DUPLICATE_THRESHOLD)
        if len(rows):
            details[rows] = compare_details(
                flip_and_transpose(
                    np.array([first[i].detail for i in rows], np.float32), orientation
                ),
                np.array([second[i].detail for i in rows], np.float32),
            )
        for row in np.flatnonzero(scores >= _MIN_SIMILARITY):
            yield Match(pairs[row][0], pairs[row][1], float(scores[row]), float(details[row]))


def _compute_descriptors(signatures: Sequence[ImageSignature]) -> Floats:
    """Compute (n, 4, 8, 8) unit vectors that are robust to small translations and rotations."""
    descriptors = np.empty((len(signatures), 4, CHROMA_SIZE, CHROMA_SIZE), np.float32)
    for start in range(0, len(signatures), _THUMBNAIL_BATCH_SIZE):
        batch = signatures[start : start + _THUMBNAIL_BATCH_SIZE]
        luma = _stack_luma(batch)
        color = _CHROMA_TO_GRID @ (_stack_chroma(batch) - 128) @ _CHROMA_TO_GRID.T
        brightness = apply_blur(luma, 2)
        texture = np.sqrt(apply_blur(abs(luma - apply_blur(luma, 1)), 2.5))
        brightness, texture = (
            center_and_normalize(_flatten_maps(maps[:, _GRID, _GRID]))
            for maps in (brightness, texture)
        )
        color = _flatten_maps(color) / (
            compute_norm(_flatten_maps(color))[:, None] + _CHROMA_NORM_OFFSET
        )
        vectors = np.hstack([brightness, 0.6 * texture, color])
        vectors /= compute_norm(vectors)[:, None] + np.float32(1e-3)
        descriptors[start : start + _THUMBNAIL_BATCH_SIZE] = vectors.reshape(
            -1, *descriptors.shape[1:]
        )
    return descriptors


def _stack_luma(signatures: Sequence[ImageSignature]) -> Floats:
    return np.array([signature.luma for signature in signatures], np.float32)


def _stack_chroma(signatures: Sequence[ImageSignature]) -> Floats:
    return np.array([signature.chroma for signature in signatures], np.float32)


def _flatten_maps(maps: Floats) -> Floats:
    return maps.reshape(len(maps), math.prod(maps.shape[1:]))


def compute_source_key(entry: ImageRecord) -> str | None:
    """Hash the source image's name for a file named `STEM.rf.HASH.jpg`, or else return None.

    Each class may have its own `1.jpg`, so the hash includes the class, or else the directory.
    """
    *directories, name = entry.name.replace("\\", "/").split("/")
    if not (match := _ROBOFLOW_NAME.fullmatch(name)):
        return None
    directories = [directory for directory in directories[-1:] if not parse_split_name(directory)]
    scope = entry.label if isinstance(entry.label, str) else "".join(directories)
    return compute_digest(f"{scope}/{match[1]}".encode())
