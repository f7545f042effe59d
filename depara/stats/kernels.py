"""Gram matrices, principal components, and comparisons of two affinity matrices.

The standardization and Gram functions accept NumPy arrays and torch tensors."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from depara.core.arrays import Floats, Integers, Mask

Centering = Literal["none", "images", "units"]
"""``images`` subtracts each image's mean over its units; ``units`` standardizes each unit."""
_RELATIVE_STD_TOLERANCE = 1e-5
type Comparison = Callable[[Floats], Floats]
"""Maps a candidate's (n, n) affinities to the estimates of their agreement with one target."""


def standardize_columns(features: Any) -> Any:
    """Scale each column of ``features`` (n, d) to mean 0 and standard deviation 1.

    A column that varies only by rounding error becomes zero.
    """
    mean, inverse_std = compute_standardization(features)
    centered = features - mean
    centered *= inverse_std
    return centered


def compute_standardization(features: Any) -> tuple[Any, Any]:
    """Compute each column's mean and inverse standard deviation: (n, d) → two (d,)."""
    mean, std = compute_moments(features)
    return mean, invert_std(mean, std)


def compute_moments(features: Any) -> tuple[Any, Any]:
    """Compute each column's mean and standard deviation: (n, d) → two (d,)."""
    mean = features.mean(0)
    squares = features - mean
    squares *= squares
    return mean, squares.mean(0) ** 0.5


def invert_std(mean: Any, std: Any, std_floor: float = 0) -> Any:
    """Compute 1 / ``std``, or 0 for a column that varies only by rounding error.

    Args:
        mean: Each column's mean: (d,).
        std: Each column's standard deviation: (d,).
        std_floor: A fraction of the mean of ``std`` that is added to each, so that a few images do
            not amplify a nearly constant column.
    """
    is_varying = std > _RELATIVE_STD_TOLERANCE * abs(mean)
    return is_varying / (std + std_floor * std.mean() + ~is_varying)


def compute_gram(features: Any, centering: Centering) -> Any:
    """Compute the inner products between the centered rows of ``features``: (n, d) → (n, n)."""
    if centering == "units":
        features = standardize_columns(features)
    products = features @ features.T
    if centering == "images":
        return remove_row_means(products, features.sum(1), features.shape[1])
    return products


def remove_row_means(products: Any, row_sums: Any, width: int) -> Any:
    """Convert a Gram matrix to that of the same rows with their own means subtracted.

    Args:
        products: The uncentered Gram matrix, (n, n).
        row_sums: The sum of each feature row, (n,).
        width: The number of feature columns.
    """
    return products - row_sums[:, None] * row_sums[None, :] / width


def compute_principal_components(features: Floats) -> Floats:
    """Project standardized ``features`` on their principal components: (n, d) → (n, min(n, d)).

    The columns are orthogonal, and the inner products between rows are unchanged.
    """
    return _project_on_components(standardize_columns(features.astype(float)))


def compute_centered_components(rows: Floats) -> Floats:
    """Center ``rows`` without scaling them, and project them on their principal components."""
    return _project_on_components(rows - rows.mean(axis=0))


def compute_kernel_components(kernel: Floats) -> Floats:
    """Factor ``kernel`` K into W with W Wᵀ = K: (n, n) → (n, n)."""
    spectrum, basis = np.linalg.eigh(kernel)
    return np.asarray(basis * np.sqrt(np.maximum(spectrum, 0)))


def _project_on_components(centered: Floats) -> Floats:
    if centered.shape[1] < len(centered):
        return np.asarray(centered @ np.linalg.eigh(centered.T @ centered)[1])
    return compute_kernel_components(centered @ centered.T)


def compute_cosines(gram_matrix: Floats) -> Floats:
    """Convert a Gram matrix K to K_pq / √(K_pp K_qq); 0 for an all-zero feature vector."""
    norms = np.sqrt(np.maximum(np.diag(gram_matrix), 0))
    norms[norms == 0] = np.inf
    result: Floats = gram_matrix / norms[:, None] / norms
    return result


def make_spearman_comparison(target: Floats, subsets: Mask) -> Comparison:
    """Create a comparison by Spearman's ρ over the edges p < q, with average ranks for ties.

    Args:
        target: The target's affinities, (n, n).
        subsets: A mask of the images in each estimate, (1 + fold_count, n).
    """
    rows, columns = np.triu_indices(len(target), k=1)
    edge_masks = [subset[rows] & subset[columns] for subset in subsets]

    order, rank_target = _make_subset_ranker(target[rows, columns])
    unsorted = np.argsort(order)
    targets = [_to_unit_norm(rank_target(mask)).astype(np.float32)[unsorted] for mask in edge_masks]

    def compare(affinities: Floats) -> Floats:
        order, rank_subset = _make_subset_ranker(affinities[rows, columns])

        def correlate_subset(mask: Mask, target_ranks: Floats) -> float:
            return _compute_dot(_to_unit_norm(rank_subset(mask)), target_ranks.take(order))

        with ThreadPoolExecutor(os.process_cpu_count()) as pool:  # NumPy releases the GIL
            return np.array(list(pool.map(correlate_subset, edge_masks, targets)))

    return compare


def _make_subset_ranker(values: Floats) -> tuple[Integers, Callable[[Mask], Floats]]:
    """Return the sort order of ``values``, and a function from a subset to its ranks in that order.

    The ranks are doubled and centered, and 0 outside the subset. One sort serves all subsets,
    because a rank is the count of smaller values in the subset.
    """
    order = np.argsort(values)
    values = values[order]
    is_step = np.diff(values, prepend=-np.inf, append=np.inf) > 0
    tied = np.flatnonzero(~(is_step[:-1] & is_step[1:]))
    starts, stops = (np.searchsorted(values, values[tied], side) for side in ("left", "right"))

    def rank_subset(subset: Mask) -> Floats:
        is_member = subset.take(order)
        smaller_counts = np.zeros(len(order) + 1, np.int32)
        np.cumsum(is_member, out=smaller_counts[1:])
        doubled = smaller_counts[:-1] + smaller_counts[1:]
        doubled[tied] = smaller_counts[starts] + smaller_counts[stops]
        return np.asarray((doubled - smaller_counts[-1]) * is_member, dtype=float)

    return order, rank_subset


def make_kernel_alignment(target: Floats, subsets: Mask) -> Comparison:
    """Create a comparison by the cosine of U-centered matrices: debiased CKA, or DDS on cosines.

    Args:
        target: The target's affinities, (n, n).
        subsets: A mask of the images in each estimate, (1 + fold_count, n).
    """
    members = subsets.T.astype(float)
    sizes = subsets.sum(axis=1).clip(min=3)

    def compute_products(first: Floats, second: Floats) -> Floats:
        """Compute the inner product after U-centering each subset, from row sums alone."""
        first_sums, second_sums, product_sums = (
            x @ members * members for x in (first, second, first * second)
        )
        rows = 2 * (first_sums * second_sums).sum(axis=0) / (sizes - 2)
        means = first_sums.sum(axis=0) * second_sums.sum(axis=0) / ((sizes - 1) * (sizes - 2))
        return np.asarray((product_sums.sum(axis=0) - rows + means) * (sizes > 3))

    centered_target = apply_u_centering(target)  # only reduces cancellation error in the sums
    target_squares = compute_products(centered_target, centered_target)

    def compare(affinities: Floats) -> Floats:
        centered = apply_u_centering(affinities)
        norms = np.sqrt(np.maximum(compute_products(centered, centered) * target_squares, 0))
        return np.asarray(
            compute_products(centered, centered_target) / np.where(norms, norms, np.inf)
        )

    return compare


def apply_u_centering(matrix: Floats) -> Floats:
    """Compute K_ij − (r_i + r_j)/(n − 2) + s/((n − 1)(n − 2)), with a zero diagonal.

    r holds the row sums of K without its diagonal, and s is their total.
    """
    n = len(matrix)
    if n < 4:  # U-centering is degenerate below 4 images
        return np.zeros_like(matrix)
    sums = matrix.sum(axis=1) - np.diag(matrix)
    centered: Floats = matrix - (sums[:, None] + sums) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))
    np.fill_diagonal(centered, 0)
    return centered


def _compute_dot(first: Floats, second: Floats) -> float:
    return float(np.einsum("i,i", first, second))  # BLAS's threads cost more than they save


def _to_unit_norm(vector: Floats) -> Floats:
    return vector / (_compute_dot(vector, vector) ** 0.5 or 1)
