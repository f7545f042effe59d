"""Thumbnails, approximate nearest-neighbor search, and the similarity of aligned thumbnails.

`NeighborIndex` proposes a few candidates per image. `compute_similarity` fits an affine warp to
each pair, coarse to fine, by inverse compositional Lucas-Kanade steps. It compares only a central
disc, because translation and rotation leave blank borders.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Floats = NDArray[np.float32]
type Indices = NDArray[np.intp]
_LEAF_SIZE = 512
_TREE_COUNT = 8
_QUERY_BLOCK_SIZE = 1024  # queries that are compared with a leaf at once
THUMBNAIL_SIZE = 32
CHROMA_SIZE = 8
DETAIL_SIZE = 64
ORIENTATION_COUNT = 8
_MARGIN = 2
type ByteArray = NDArray[np.uint8]
_CENTER = (THUMBNAIL_SIZE - 1) / 2
_RADIUS = 12.5
_DAMPING = 0.02
_MAX_STRAIN = 0.4
_FREE_STRAIN = 0.1
_MIN_CHROMA_CORRELATION = 0.75
_MIN_CHROMA_STD = 3.0  # a lower chroma standard deviation is treated as noise
# The mismatch penalty by adjacent-pixel correlation: for a photograph, a round cell and a blur.
_SMOOTHNESS = (0.62, 0.7, 0.85, 0.93, 1)
_PENALTY = (1, 2.4, 2.4, 6, 10)
_UNWARPED_MATCH_CORRELATION = 0.995  # exempts a pair from the smoothness penalty
_MIN_ISOTROPY = 0.02
_MAX_LOCAL_DIFFERENCE = 0.3  # in standard deviations of the image


@dataclass(frozen=True)
class _TreeNode:
    direction: Floats
    median: float
    low: _TreeNode | Indices
    high: _TreeNode | Indices


class NeighborIndex:
    """Approximate maximum inner product search in a forest of random projection trees.

    The search is exact for up to `_LEAF_SIZE * _TREE_COUNT` vectors.
    """

    def __init__(self, vectors: Floats) -> None:
        self._vectors = vectors
        indices = np.arange(len(vectors))
        rng = np.random.default_rng(0)
        self._trees: list[_TreeNode | Indices] = [indices]
        if len(indices) > _LEAF_SIZE * _TREE_COUNT:
            self._trees = [self._build_tree(indices, rng) for _ in range(_TREE_COUNT)]

    def search(self, queries: Floats, count: int) -> tuple[Indices, Floats]:
        """Find about `count` neighbors of each query.

        Returns:
            Their indices and inner products, both (queries, k). An index may repeat, and an
            unfilled slot has the product −∞.
        """
        count_per_tree = max(2, count // len(self._trees))
        neighbors = np.zeros((len(self._trees), count_per_tree, len(queries)), np.intp)
        products = np.full(neighbors.shape, -np.inf, np.float32)
        for tree_index, tree in enumerate(self._trees):
            for leaf, query_indices in _iter_leaves(tree, queries, np.arange(len(queries))):
                leaf_products = queries[query_indices] @ self._vectors[leaf].T
                rows = np.arange(len(query_indices))
                for rank in range(min(count_per_tree, len(leaf))):
                    best = leaf_products.argmax(axis=1)
                    neighbors[tree_index, rank, query_indices] = leaf[best]
                    products[tree_index, rank, query_indices] = leaf_products[rows, best]
                    leaf_products[rows, best] = -np.inf
        return np.concatenate(neighbors).T, np.concatenate(products).T

    def _build_tree(self, indices: Indices, rng: np.random.Generator) -> _TreeNode | Indices:
        if len(indices) <= _LEAF_SIZE:
            return indices
        # A step of power iteration aligns the split direction with high variance, so that
        # fewer neighbors are separated.
        subsample = self._vectors[rng.choice(indices, 64)]
        subsample -= subsample.mean(axis=0)
        direction = subsample.T @ (subsample @ (subsample[0] - subsample[1]))
        projections = self._vectors[indices] @ direction
        order = np.argsort(projections)
        half = len(indices) // 2
        low, high = (
            self._build_tree(indices[half_order], rng)
            for half_order in (order[:half], order[half:])
        )
        return _TreeNode(direction, float(projections[order[half]]), low, high)


def _iter_leaves(
    tree: _TreeNode | Indices, queries: Floats, query_indices: Indices
) -> Iterator[tuple[Indices, Indices]]:
    """Yield each leaf's vector indices, with the indices of the queries that it contains."""
    if not isinstance(tree, _TreeNode):
        for start in range(0, len(query_indices), _QUERY_BLOCK_SIZE):
            yield tree, query_indices[start : start + _QUERY_BLOCK_SIZE]
    elif len(query_indices):
        is_low = queries[query_indices] @ tree.direction < tree.median
        yield from _iter_leaves(tree.low, queries, query_indices[is_low])
        yield from _iter_leaves(tree.high, queries, query_indices[~is_low])


def make_thumbnails(image: Image.Image) -> tuple[ByteArray, ByteArray, ByteArray]:
    """Stretch an RGB image to squares: luma (32, 32), chroma (2, 8, 8) and luma (64, 64)."""
    small = image.resize(
        (THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=3
    ).convert("YCbCr")
    chroma = np.asarray(small.reduce(THUMBNAIL_SIZE // CHROMA_SIZE))[..., 1:]
    detail = image.convert("L").resize((DETAIL_SIZE, DETAIL_SIZE), Image.Resampling.BILINEAR)
    return np.array(small.getchannel(0)), chroma.transpose(2, 0, 1).copy(), np.array(detail)


def flip_and_transpose(thumbnails: Floats, orientation: int) -> Floats:
    """Flip and transpose the last two axes. `orientation`, from 0 to 7, has one bit for each."""
    thumbnails = thumbnails.swapaxes(-1, -2) if orientation & 4 else thumbnails
    return thumbnails[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def apply_blur(thumbnails: Floats, sigma: float) -> Floats:
    """Apply a Gaussian blur to (..., 32, 32), down-weighting the margin, which may be blank."""
    kernel = _make_gaussian_kernel(sigma)
    return np.asarray(
        kernel @ (thumbnails.reshape(-1, THUMBNAIL_SIZE) @ kernel.T).reshape(thumbnails.shape)
    )


def extract_detail(thumbnails: Floats, sigma: float) -> Floats:
    """High-pass filter and divide by local contrast, so that no single strong edge dominates.

    Contrast below one gray level is mostly noise, and is not amplified.
    """
    fine = thumbnails - apply_blur(thumbnails, sigma)
    return np.asarray(fine / np.sqrt(apply_blur(fine * fine, 2 * sigma) + 1))


def center_and_normalize(vectors: Floats) -> Floats:
    """Center and L2-normalize along the last axis, so that inner products are correlations."""
    centered = vectors - vectors.mean(axis=-1, keepdims=True)
    return np.asarray(centered / (compute_norm(centered)[..., None] + 1e-3))


def compute_norm(vectors: Floats) -> Floats:
    """Compute the L2 norm along the last axis."""
    return np.asarray(np.sqrt(np.vecdot(vectors, vectors)))


@cache
def _make_gaussian_kernel(sigma: float) -> Floats:
    offsets = np.subtract.outer(np.arange(THUMBNAIL_SIZE), np.arange(THUMBNAIL_SIZE))
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (abs(offsets) <= 4 * sigma)
    weights[:, :_MARGIN] *= 1e-3
    weights[:, -_MARGIN:] *= 1e-3
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


class _PyramidLevel(NamedTuple):
    """One scale of comparison. Pairs below `min_correlation` are rejected at this level."""

    filter: Callable[[Floats], Floats]
    stride: int
    steps: int
    min_correlation: float
    weight: float


_LEVELS = (
    _PyramidLevel(
        lambda thumbnails: apply_blur(thumbnails, 1.5),
        stride=3,
        steps=5,
        min_correlation=0.88,
        weight=1.5,
    ),
    _PyramidLevel(
        lambda thumbnails: extract_detail(apply_blur(thumbnails, 0.8), 2),
        stride=2,
        steps=4,
        min_correlation=0.7,
        weight=0.5,
    ),
    _PyramidLevel(
        lambda thumbnails: extract_detail(apply_blur(thumbnails, 0.6), 1),
        stride=1,
        steps=1,
        min_correlation=0.6,
        weight=0.5,
    ),
)


def compute_similarity(
    first: Floats, second: Floats, first_chroma: Floats, second_chroma: Floats
) -> Floats:
    """Score n thumbnail pairs: 1 minus the weighted mismatch at three scales, or 0 if rejected.

    Args:
        first: Luma of each pair's first image, (n, 32, 32). `second` has the same shape.
        first_chroma: Its chroma, (n, 2, 8, 8). `second_chroma` has the same shape.
    """
    scores = np.zeros(len(first), np.float32)
    pairs = np.arange(len(first))
    mismatch = scores.copy()
    warps = np.tile(np.eye(3, dtype=np.float32), (len(first), 1, 1))
    for level in _LEVELS:
        fixed = level.filter(first[pairs])
        moving = level.filter(second[pairs])
        warps, correlation = _align_images(fixed, moving, warps, level.stride, level.steps)
        mismatch[pairs] += level.weight * (1 - correlation)
        is_kept = correlation >= level.min_correlation
        pairs = pairs[is_kept]
        warps = warps[is_kept]
    # Blobs, gradients and stripes have so little detail that unrelated ones can be aligned.
    smoothness, isotropy = (
        _measure_texture(fixed[is_kept]) + _measure_texture(moving[is_kept])
    ) / 2
    unwarped_correlation = np.vecdot(
        *(
            center_and_normalize(x[pairs].reshape(-1, THUMBNAIL_SIZE * THUMBNAIL_SIZE))
            for x in (first, second)
        )
    )
    penalty = np.where(
        unwarped_correlation > _UNWARPED_MATCH_CORRELATION,
        1,
        np.interp(smoothness, _SMOOTHNESS, _PENALTY),
    )
    mismatch = mismatch[pairs] * penalty
    strain = abs(np.log(np.linalg.svdvals(warps[:, :2, :2]) + 1e-6)).max(axis=1)
    mismatch += 0.5 * (strain - _FREE_STRAIN).clip(0)
    is_possible = (strain < _MAX_STRAIN) & (isotropy > _MIN_ISOTROPY)
    is_possible &= _has_matching_chroma(first_chroma[pairs], second_chroma[pairs], warps)
    scores[pairs] = np.where(is_possible, 1 - mismatch, 0)
    return scores


def compare_details(first: Floats, second: Floats) -> Floats:
    """Correlate the finest detail of n unwarped pairs, (n, 64, 64), or give 0 where they differ.

    Two filled-in copies of a form differ strongly at some pixel. Two photographs of one part do
    not, but their sensor noise is independent, which lowers the correlation.
    """
    from scipy.ndimage import uniform_filter  # slow to import, and most sets have no matches

    pairs = np.stack([first, second])
    pairs -= pairs.mean(axis=(2, 3), keepdims=True)
    deviations = pairs.std(axis=(2, 3), keepdims=True) + np.float32(1e-3)
    pairs /= deviations
    is_equal = abs(pairs[0] - pairs[1]).max(axis=(1, 2)) <= _MAX_LOCAL_DIFFERENCE
    pairs = (pairs * np.sqrt(deviations.prod(axis=0)))[:, is_equal]
    fine = pairs - uniform_filter(pairs, (1, 1, 3, 3))
    fine /= np.sqrt(uniform_filter(fine * fine, (1, 1, 5, 5)) + 1)
    correlations = np.zeros(len(first), np.float32)
    correlations[is_equal] = np.vecdot(*center_and_normalize(fine.reshape(2, -1, DETAIL_SIZE**2)))
    return correlations


def _measure_texture(thumbnails: Floats) -> Floats:
    """Return the adjacent-pixel correlation and the gradient isotropy in [0, 1]: (2, n)."""
    flat = thumbnails.reshape(-1, THUMBNAIL_SIZE * THUMBNAIL_SIZE)
    pixel_indices = _get_disc_pixels(1)[0]
    center, right, left, below, above = (
        center_and_normalize(flat[:, pixel_indices + step])
        for step in (0, 1, -1, THUMBNAIL_SIZE, -THUMBNAIL_SIZE)
    )
    gradients = np.stack([right - left, below - above], axis=1)
    weakest, strongest = np.linalg.eigvalsh(gradients @ gradients.swapaxes(1, 2)).T
    return np.stack([np.vecdot(center, right + below) / 2, weakest / (strongest + 1e-6)])


def _align_images(
    fixed: Floats, moving: Floats, warps: Floats, stride: int, steps: int
) -> tuple[Floats, Floats]:
    """Refine the (n, 3, 3) `warps` from `fixed` to `moving`. Return them and their correlations."""
    pixel_indices, points = _get_disc_pixels(stride)
    flat = fixed.reshape(-1, THUMBNAIL_SIZE * THUMBNAIL_SIZE)
    values = flat[:, pixel_indices]
    target = center_and_normalize(values)
    gradients = np.stack(
        [
            flat[:, pixel_indices + step] - flat[:, pixel_indices - step]
            for step in (1, THUMBNAIL_SIZE)
        ],
        1,
    )
    gradients /= 2 * compute_norm(values - values.mean(axis=1, keepdims=True))[:, None, None] + 1e-3
    scale = np.array([2 / _RADIUS, 2 / _RADIUS, 1], np.float32)  # balances the six parameters
    jacobian = (gradients[:, :, None] * (points * scale[:, None])).reshape(
        -1, 6, len(pixel_indices)
    )
    jacobian -= jacobian.mean(axis=2, keepdims=True)
    hessian = jacobian @ jacobian.swapaxes(1, 2)
    damping = _DAMPING * hessian.trace(axis1=1, axis2=2) / 6 + np.float32(1e-6)
    inverse = np.linalg.inv(hessian + damping[:, None, None] * np.eye(6, dtype=np.float32))
    for _ in range(steps):
        error = center_and_normalize(_sample_bilinear(moving, warps[:, :2] @ points)) - target
        change = (inverse @ (jacobian @ error[..., None])).reshape(-1, 2, 3) * scale
        warps = warps - warps[:, :, :2] @ change
    return warps, np.vecdot(
        center_and_normalize(_sample_bilinear(moving, warps[:, :2] @ points)), target
    )


def _has_matching_chroma(first: Floats, second: Floats, warps: Floats) -> NDArray[np.bool_]:
    """Return whether the aligned chroma patterns correlate. A nearly uniform one always matches."""
    points = _get_disc_pixels(3)[1]
    patterns = []
    for chroma, at in ((first, np.eye(3, dtype=np.float32)[None]), (second, warps)):
        at = np.broadcast_to(at, warps.shape)[:, :2] @ points * (CHROMA_SIZE / THUMBNAIL_SIZE)
        planes = [_sample_bilinear(chroma[:, plane], at) for plane in range(2)]
        patterns.append(np.hstack([plane - plane.mean(axis=1, keepdims=True) for plane in planes]))
    is_achromatic = np.minimum(*(pattern.std(axis=1) for pattern in patterns)) < _MIN_CHROMA_STD
    return np.asarray(
        is_achromatic | (np.vecdot(*map(center_and_normalize, patterns)) >= _MIN_CHROMA_CORRELATION)
    )


def _sample_bilinear(thumbnails: Floats, points: Floats) -> Floats:
    """Sample `thumbnails` at `points`, which are (n, 2, k) x and y offsets from the center."""
    side = thumbnails.shape[-1]
    coordinates = (points + (side - 1) / 2).clip(0, side - 1.001)
    floored = np.floor(coordinates)
    x_fraction, y_fraction = (coordinates - floored).swapaxes(0, 1)
    corner = (floored[:, 1] * side + floored[:, 0]).astype(np.intp)
    corner += np.arange(len(thumbnails))[:, None] * side * side
    flat = thumbnails.ravel()
    a, b, c, d = (flat[step:].take(corner) for step in (0, 1, side, side + 1))
    top = a + (b - a) * x_fraction
    bottom = c + (d - c) * x_fraction
    return np.asarray(top + (bottom - top) * y_fraction)


@cache
def _get_disc_pixels(stride: int) -> tuple[Indices, Floats]:
    """Return the central disc's flat pixel indices and homogeneous coordinates (3, pixels)."""
    y, x = np.mgrid[:THUMBNAIL_SIZE:stride, :THUMBNAIL_SIZE:stride].reshape(2, -1)
    inside = np.hypot(x - _CENTER, y - _CENTER) <= _RADIUS
    points = np.stack([x - _CENTER, y - _CENTER, np.ones_like(x)])
    return (y * THUMBNAIL_SIZE + x)[inside], points[:, inside].astype(np.float32)
