"""Object detection: box geometry, a center-based head, mean average precision, and the task.

The boxes of n images are one (n, 1 + m, 6) array, in NumPy or torch. A row holds left, top, right
and bottom in [0, 1], the class index, and 1 for a crowd. Row 0 is the unpadded image region. It
has class -1, as do the padding rows.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from depara.core.arrays import Floats, Integers, Mask
from depara.stats.resampling import Jackknife
from depara.tasks.base import LabelArray
from depara.tasks.dense import (
    DenseTask,
    LabeledPoints,
    compute_class_statistics,
    find_best_thresholds,
    make_grid_coordinates,
    sample_systematic,
)
from depara_probes import IGNORED, Boxes, Sample

if TYPE_CHECKING:
    from torch import Tensor

CLASS_COLUMN = 4
CROWD_COLUMN = 5
_HEATMAP_SIGMA_FRACTION = 1 / 5  # the sigma of a box's center Gaussian, relative to its size
MATCH_IOU_THRESHOLD = 0.5
BOX_OUTPUT_COUNT = 4
MAX_DETECTIONS = 100
_NMS_CANDIDATE_COUNT = 400
_NMS_IOU_THRESHOLD = 0.45
_FOCAL_LOSS_WEIGHT = 4
# The values that outputs of zero represent.
_PRIOR_LOGIT = -3.0
_PRIOR_BOX_SIZE = 0.15


def pack_boxes(images: Sequence[Boxes]) -> Floats:
    """Pack the boxes of n images into one padded (n, 1 + m, 6) array."""
    max_box_count = max([1, *(len(boxes.classes) for boxes in images)])
    array = np.tile(np.array([0, 0, 1, 1, -1, 0], np.float32), (len(images), 1 + max_box_count, 1))
    for rows, boxes in zip(array, images, strict=True):
        rows[0, :4] = boxes.region
        rows[1 : 1 + len(boxes.classes)] = np.c_[boxes.corners, boxes.classes, boxes.crowd]
    return array


def is_object(rows: Any) -> Any:
    """Return whether each row is an object to detect, rather than padding or a crowd."""
    return (rows[..., CLASS_COLUMN] >= 0) & (rows[..., CROWD_COLUMN] == 0)


def compute_centers_and_sizes(rows: Any) -> tuple[Any, Any]:
    """Compute the center and size of each box: (..., 6) → two of (..., 2)."""
    return (rows[..., :2] + rows[..., 2:4]) / 2, (rows[..., 2:4] - rows[..., :2]).clip(min=1e-4)


def compute_heatmap_sigmas(sizes: Any, min_sigma: float = 0) -> Any:
    """Compute the standard deviations of the Gaussian at each box's center."""
    return (sizes * _HEATMAP_SIGMA_FRACTION).clip(min=min_sigma)


def contains_points(rows: Any, coordinates: Any) -> Any:
    """Return whether each box contains each point: (..., m, 6) and (k, 2) → (..., m, k)."""
    return ((rows[..., None, :2] <= coordinates) & (coordinates <= rows[..., None, 2:4])).all(-1)


def compute_box_areas(rows: Floats) -> Floats:
    """Compute the area of each box: (m, 4 or more) → (m,)."""
    return np.asarray(compute_centers_and_sizes(rows)[1].prod(axis=-1))


def compute_box_overlaps(detections: Floats, ground_truth: Floats) -> Floats:
    """Compute COCO's overlap of (d, 4 or more) detections with (m, 6) ground truth rows: (d, m).

    That is the IoU or, for a crowd, the fraction of the detection that the crowd covers.
    """
    from pycocotools import mask as coco

    first, second = (
        np.c_[rows[:, :2], rows[:, 2:4] - rows[:, :2]].astype(float)
        for rows in (detections, ground_truth)
    )
    overlaps = coco.iou(first, second, ground_truth[:, CROWD_COLUMN].astype(np.uint8))
    return np.reshape(overlaps, (len(first), len(second)))


def make_ap_rows(*columns: ArrayLike) -> Floats:
    """Broadcast five `columns` into the rows of an average precision table: (..., 5).

    The columns are class, confidence, true positive weight, false positive weight and ground truth
    weight. Ground truth has its own rows, so tables can be concatenated, and rows of zeros have no
    effect.
    """
    return np.stack(np.broadcast_arrays(*columns), axis=-1, dtype=np.float32)


def match_detections(detections: Floats, confidences: Floats, ground_truth: Floats) -> Floats:
    """Match one image's detections to its boxes as in COCO, and return `make_ap_rows` rows.

    Each detection takes the unmatched box of its class with the highest IoU. An unmatched detection
    inside a crowd is ignored.

    Args:
        detections: Corners and class, by decreasing confidence: (d, 5).
        confidences: (d,).
        ground_truth: The image's rows from `pack_boxes`: (1 + m, 6).
    """
    is_same_class = detections[:, CLASS_COLUMN, None] == ground_truth[:, CLASS_COLUMN]
    overlaps = compute_box_overlaps(detections, ground_truth) * is_same_class
    ious = overlaps * is_object(ground_truth)
    in_crowd = (overlaps * ground_truth[:, CROWD_COLUMN] >= MATCH_IOU_THRESHOLD).any(axis=1)
    is_true_positive = np.zeros(len(detections), bool)
    for row in np.flatnonzero(ious.max(axis=1) >= MATCH_IOU_THRESHOLD):
        best = ious[row].argmax()
        if ious[row, best] >= MATCH_IOU_THRESHOLD:
            is_true_positive[row] = True
            ious[:, best] = 0
    predicted = make_ap_rows(
        detections[:, CLASS_COLUMN], confidences, is_true_positive, ~is_true_positive & ~in_crowd, 0
    )
    return np.concatenate(
        [predicted, make_ap_rows(ground_truth[:, CLASS_COLUMN], 0, 0, 0, is_object(ground_truth))]
    )


def compute_mean_average_precision(tables: Floats, subsets: Mask) -> Floats:
    """Compute the mAP of each subset of images, over its classes: (n, rows, 5) and (s, n) → (s,).

    Average precision is the area under the monotone envelope of the precision-recall curve.
    """
    images, row_indices = np.nonzero(tables[..., 2:].any(axis=-1))
    rows = tables[images, row_indices]
    # Break ties in confidence randomly, because row order correlates with the labels.
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), -rows[:, 1], rows[:, 0]))
    total, class_counts = np.zeros((2, len(subsets)))
    for members in np.split(order, np.flatnonzero(np.diff(rows[order, 0])) + 1):
        true_positives, false_positives, positives = (
            rows[members, 2:].T[:, None] * subsets[:, images[members]]
        )
        precision = true_positives.cumsum(axis=1) / (true_positives + false_positives).cumsum(
            axis=1
        ).clip(min=1e-12)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        total += (envelope * true_positives).sum(axis=1) / positives.sum(axis=1).clip(min=1e-12)
        class_counts += positives.any(axis=1)
    return np.asarray(total / class_counts.clip(min=1))


def compute_center_losses(outputs: Tensor, values: Tensor) -> Tensor:
    """Compute each image's loss for a center-based head, after CenterNet and FCOS: (n,).

    The loss is a focal loss against a Gaussian at each box center, plus the L1 box error there.

    Args:
        outputs: (n, classes + 4, grid_size, grid_size). Each cell has a center logit per class, the
            offset to the center in units of the box size, and the log width and height.
        values: The ground truth from `pack_boxes`: (n, 1 + m, 6).
    """
    import torch
    from torch.nn import functional

    grid_size = outputs.shape[-1]
    device = outputs.device
    rows = values[:, 1:]
    logits, box_outputs = outputs.flatten(2).split_with_sizes(
        [outputs.shape[1] - 4, BOX_OUTPUT_COUNT], 1
    )
    steps = (torch.arange(grid_size, device=device) + 0.5) / grid_size
    coordinates = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).view(-1, 2)
    centers, sizes = compute_centers_and_sizes(rows)
    axis_profiles = -(
        ((steps - centers[..., None]) / compute_heatmap_sigmas(sizes, 0.4 / grid_size)[..., None])
        ** 2
    )
    axis_profiles = (
        (axis_profiles - axis_profiles.amax(dim=-1, keepdim=True)) / 2
    ).exp()  # every box has a cell at 1
    gaussians = (axis_profiles[:, :, 1, :, None] * axis_profiles[:, :, 0, None, :]).flatten(2)
    heatmap, box_indices = (gaussians * is_object(rows)[..., None]).max(dim=1)
    assigned_boxes = rows.gather(1, box_indices[..., None].expand(-1, -1, rows.shape[-1]))

    classes = torch.arange(logits.shape[1], device=device)[:, None]
    targets = (assigned_boxes[:, None, :, CLASS_COLUMN] == classes) * heatmap[:, None]
    logits = logits + _PRIOR_LOGIT
    focal = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    focal = (focal * (logits.sigmoid() - targets).square()).sum(dim=1)
    in_crowd = (contains_points(rows, coordinates) & (rows[..., CROWD_COLUMN, None] == 1)).any(
        dim=1
    )
    is_valid = contains_points(values[:, 0], coordinates) & ~in_crowd | (heatmap > 0.1)

    centers, sizes = compute_centers_and_sizes(assigned_boxes)
    box_targets = torch.cat(
        [(centers - coordinates) / sizes, (sizes / _PRIOR_BOX_SIZE).log()], dim=-1
    )
    errors = (box_outputs.mT - box_targets.clamp(-4, 4)).abs().sum(dim=-1)
    weights = heatmap.square() / gaussians.square().sum(dim=2).gather(
        1, box_indices
    )  # 1 for each box
    focal_loss = (focal * is_valid).sum(dim=1) / heatmap.sum(dim=1).mean().clamp(min=1)
    box_loss = (errors * weights).sum(dim=1) / weights.sum(dim=1).mean().clamp(min=1)
    losses: Tensor = _FOCAL_LOSS_WEIGHT * focal_loss + box_loss
    return losses


def decode_detections(outputs: Floats, region: Floats) -> tuple[Floats, Floats]:
    """Decode one image's head outputs, with per-class non-maximum suppression.

    Args:
        outputs: (classes + 4, grid_size, grid_size).
        region: The unpadded image region, to which boxes are clipped.

    Returns:
        Corners and class (d, 5), and confidences (d,), by decreasing confidence.
    """
    import torch
    from torchvision.ops import batched_nms

    cells = outputs.reshape(len(outputs), -1).T
    logits = cells[:, :-BOX_OUTPUT_COUNT]
    box_outputs = cells[:, -BOX_OUTPUT_COUNT:]
    order = np.argsort(-logits.max(axis=1), kind="stable")[:_NMS_CANDIDATE_COUNT]
    sizes = _PRIOR_BOX_SIZE * np.exp(box_outputs[order, 2:].clip(-8, 8))
    centers = make_grid_coordinates(outputs.shape[-1])[order] + box_outputs[order, :2] * sizes
    corners = np.c_[centers - sizes / 2, centers + sizes / 2].astype(np.float32)
    corners = corners.clip(np.tile(region[:2], 2), np.tile(region[2:4], 2))
    classes = logits[order].argmax(axis=1)
    confidences = logits[order].max(axis=1)
    ranks = -torch.arange(len(order), dtype=torch.float32)  # ties keep their order
    unsuppressed = batched_nms(
        torch.from_numpy(corners), ranks, torch.from_numpy(classes), _NMS_IOU_THRESHOLD
    )
    selected = unsuppressed[:MAX_DETECTIONS].numpy()
    return np.asarray(np.c_[corners, classes][selected], float), confidences[selected]


class Detection(DenseTask):
    """Object detection, with labels from `pack_boxes`. Background points have the last class."""

    name = "detection"
    metric = "mean average precision at IoU 0.5"
    heading = "mAP50"
    ranked_metric = "mean average precision of points"
    ranked_heading = "point mAP"
    estimate_note = (
        "Point mAP is how well a closed-form head on that layer finds the points in each "
        "class's boxes, cross-validated. It is not a detector's mAP, which verify measures."
    )
    labels_name = "boxes"

    @property
    def output_count(self) -> int:
        return len(self.classes) + BOX_OUTPUT_COUNT

    @property
    def point_class_count(self) -> int:
        return len(self.classes) + 1

    def encode_sample(self, sample: Sample) -> LabelArray:
        return pack_boxes([item for item in sample.annotations if isinstance(item, Boxes)])

    def compute_class_presence(self, values: LabelArray) -> Mask:
        presence = np.zeros((len(values), len(self.classes)), bool)
        images, rows = np.nonzero(is_object(values))
        presence[images, values[images, rows, CLASS_COLUMN].astype(int)] = True
        return presence

    def sample_points(self, values: LabelArray, count: int, seeds: Sequence[int]) -> LabeledPoints:
        """Sample half of the points uniformly over the image, and half equally among its boxes."""
        per_image = (
            self._sample_image_points(rows, count, seed)
            for rows, seed in zip(values, seeds, strict=True)
        )
        return LabeledPoints(*map(np.array, zip(*per_image, strict=True)))

    def _sample_image_points(self, rows: Floats, count: int, seed: int) -> tuple[LabelArray, ...]:
        rng = np.random.default_rng(seed)
        objects = rows[is_object(rows)]
        sources = np.r_[rows[:1], objects].astype(float)
        fractions = np.r_[max(1, len(objects)), np.ones(len(objects))] / max(1, 2 * len(objects))
        sampled_boxes = sources[
            np.searchsorted(fractions.cumsum()[:-1], sample_systematic(count, rng))
        ]
        coordinates = sampled_boxes[:, :2] + rng.random((count, 2)) * (
            sampled_boxes[:, 2:4] - sampled_boxes[:, :2]
        )
        density = (fractions / compute_box_areas(sources)) @ contains_points(sources, coordinates)
        classes, offsets = self._label_points(rows, coordinates)
        heatmap = np.exp(-((offsets / compute_heatmap_sigmas(np.ones(2))) ** 2).sum(axis=1) / 2)
        geometry = np.c_[heatmap, offsets] * (classes < len(self.classes))[:, None]
        areas = (classes != IGNORED) / density.clip(min=1e-6) / count
        return coordinates, classes.clip(min=0), areas, geometry

    def _label_points(self, rows: Floats, coordinates: Floats) -> tuple[Integers, Floats]:
        """Return each point's class and relative center offset, by its smallest enclosing box."""
        inside = contains_points(rows, coordinates)
        sizes = np.where(inside & is_object(rows)[:, None], compute_box_areas(rows)[:, None], 9)
        assigned_boxes = rows[sizes.argmin(axis=0)]  # row 0 for a point in no box
        centers, extents = compute_centers_and_sizes(assigned_boxes)
        is_unknown = ~inside[0] | inside[rows[:, CROWD_COLUMN] == 1].any(axis=0)
        others = np.where(is_unknown, IGNORED, len(self.classes))
        classes = np.where(is_object(assigned_boxes), assigned_boxes[:, CLASS_COLUMN], others)
        return classes.astype(int), (centers - coordinates) / extents

    def compute_point_weights(self, points: LabeledPoints) -> Floats:
        """Give half of the weight to the background, and the rest equally to non-rare classes."""
        areas, fractions = compute_class_statistics(points, self.point_class_count)
        fractions[-1] = fractions[:-1].sum() or 1
        return np.asarray(points.areas * (fractions / areas.clip(min=1e-12))[points.classes])

    def classify_points(
        self, outputs: Floats, known: Floats, points: LabeledPoints
    ) -> tuple[Integers, Floats]:
        """Return the highest-scoring object class, and its margin over its threshold."""
        margins = outputs - find_best_thresholds(known, points.classes, points.areas)
        classes = outputs[:, :-1].argmax(axis=1)
        return classes, margins[np.arange(len(margins)), classes]

    def score_points(self, classes: Integers, confidences: Floats, points: LabeledPoints) -> Floats:
        """Treat each point as a detection, which is correct if it lies in a box of its class."""
        true_positives = points.areas * (classes == points.classes)
        positives = points.areas * (points.classes < len(self.classes))
        predicted = make_ap_rows(
            classes, confidences, true_positives, points.areas - true_positives, 0
        )
        return np.concatenate([predicted, make_ap_rows(points.classes, 0, 0, 0, positives)], axis=1)

    def rasterize_labels(self, values: LabelArray, grid_size: int) -> Integers:
        classes = np.array(
            [self._label_points(rows, make_grid_coordinates(grid_size))[0] for rows in values]
        )
        return np.where(classes < len(self.classes), classes, IGNORED).reshape(
            -1, grid_size, grid_size
        )

    def compute_resolved_fraction(self, values: LabelArray, grid_size: int) -> float:
        """Count a box fully if it spans two cells. Area-weighted points underweight small boxes."""
        cells = grid_size * np.sqrt(compute_box_areas(values[is_object(values)]))
        return float(np.minimum(cells / 2, 1).mean()) if len(cells) else 1.0

    def select_display_classes(self, classes: Integers, confidences: Floats) -> Integers:
        return np.where(confidences > 0, classes, IGNORED)

    def compute_image_scores(self, predictions: Floats, values: LabelArray) -> Floats:
        """Return each image's average precision table: (n, rows, 5)."""
        tables = np.zeros((len(values), MAX_DETECTIONS + values.shape[1], 5), np.float32)
        for table, outputs, ground_truth in zip(tables, predictions, values, strict=True):
            rows = match_detections(*decode_detections(outputs, ground_truth[0]), ground_truth)
            table[: len(rows)] = rows
        return tables

    def compute_estimates(
        self, image_scores: Floats, weights: Floats, jackknife: Jackknife
    ) -> Floats:
        return compute_mean_average_precision(image_scores, jackknife.subsets)

    def transform_labels(self, values: Tensor, shifts: Tensor, mirrored: Tensor) -> Tensor:
        """Shift and flip the boxes. A box whose center leaves the image becomes a crowd."""
        import torch

        top_left, bottom_right = (
            values[..., column : column + 2] + shifts[:, None] for column in (0, 2)
        )
        is_outside = ((top_left + bottom_right - 1).abs() > 1).any(dim=-1) & (
            values[..., CLASS_COLUMN] >= 0
        )
        left, top = top_left.clamp(0, 1).unbind(-1)
        right, bottom = bottom_right.clamp(0, 1).unbind(-1)
        flip = mirrored[:, None]
        left, right = (
            torch.where(flip, 1 - right, left),
            torch.where(flip, 1 - left, right),
        )
        crowd = values[..., CROWD_COLUMN].masked_fill(is_outside, 1)
        return torch.stack([left, top, right, bottom, values[..., CLASS_COLUMN], crowd], dim=-1)

    def compute_losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        return compute_center_losses(outputs, values)
