"""Render a ranking's attribution maps, affinity graphs and masks for the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image

from depara.core.arrays import Floats, Integers, Pixels
from depara.ranking.records import MaskPictures, Panel, Pictures
from depara.reports.plotting import (
    BLUE,
    GRAY,
    create_figure,
    to_data_url,
    to_svg_url,
    use_plot_style,
)

type Edge = tuple[int, int]
TILE_SIZE = 192  # pixels
_THUMBNAIL_SIZE = 56  # pixels
_NODE_RADIUS = 0.19  # relative to the radius of the graph's circle
_MASK_OPACITY = 0.6


@dataclass(frozen=True)
class RenderedPanel:
    """A panel's attribution maps and graph, as data URLs."""

    name: str
    role: str
    layer: str
    maps: list[str]
    map_layer: str
    graph: str
    shared: int
    """The number of edges that the graph shares with the target's."""


@dataclass(frozen=True)
class Gallery:
    """The context of the template ``gallery.html``. The target's panel is first."""

    count: int
    images: list[tuple[str, str]]
    """The caption and data URL of each image that has attribution maps."""
    panels: list[RenderedPanel]
    template = "gallery.html"


def render_gallery(pictures: Pictures) -> Gallery:
    """Render ``pictures``. Each graph shows as many edges as the target's."""
    thumbnails = [np.asarray(resize_square(pixels, _THUMBNAIL_SIZE)) for pixels in pictures.images]
    target_edges = select_strongest_edges(pictures.target.edges, len(thumbnails))
    map_images = [pictures.images[i] for i in pictures.map_indices]

    def render_panel(panel: Panel) -> RenderedPanel:
        edges = select_strongest_edges(panel.edges, len(target_edges))
        role = "target" if panel is pictures.target else "candidate"
        maps = () if panel.maps is None else zip(map_images, panel.maps, strict=True)
        return RenderedPanel(
            name=panel.name,
            role=role,
            layer=panel.layer,
            maps=[encode_tile(blend_heatmap(image, heatmap)) for image, heatmap in maps],
            map_layer=panel.map_layer,
            graph=_render_graph(thumbnails, edges, target_edges),
            shared=len(edges & target_edges),
        )

    with use_plot_style():
        return Gallery(
            count=len(thumbnails),
            images=[
                (pictures.captions[i], encode_tile(pictures.images[i]))
                for i in pictures.map_indices
            ],
            panels=[render_panel(panel) for panel in (pictures.target, *pictures.candidates)],
        )


def select_strongest_edges(affinities: Floats, count: int) -> set[Edge]:
    """Return the ``count`` pairs of highest affinity, plus ties, excluding the minimum affinity.

    Args:
        affinities: A symmetric matrix: (image_count, image_count).
        count: The number of pairs to select.
    """
    rows, columns = np.triu_indices(len(affinities), k=1)
    values = affinities[rows, columns]
    threshold = np.sort(values)[-count:][0]
    is_selected = (values >= threshold) & (values > values.min())
    return set(zip(rows[is_selected].tolist(), columns[is_selected].tolist(), strict=True))


def _render_graph(thumbnails: Sequence[Pixels], edges: set[Edge], target_edges: set[Edge]) -> str:
    figure, axes = create_figure(3, 3)
    angles = np.linspace(0, 2 * np.pi, len(thumbnails), endpoint=False)
    positions = np.column_stack([np.sin(angles), np.cos(angles)])
    radius = _NODE_RADIUS
    for edge in sorted(edges):
        color = BLUE if edge in target_edges else GRAY
        width = 1.8 if edge in target_edges else 0.9
        axes.plot(*_compute_arc(*positions[list(edge)]).T, color=color, linewidth=width)
    for (x, y), pixels in zip(positions, thumbnails, strict=True):
        axes.imshow(
            pixels,
            extent=(x - radius, x + radius, y - radius, y + radius),
            interpolation="none",
            zorder=3,
        )
    axes.set(xlim=(-1 - radius, 1 + radius), ylim=(-1 - radius, 1 + radius))
    axes.set_axis_off()
    return to_svg_url(figure)


def _compute_arc(start: Floats, end: Floats) -> Floats:
    """Return a Bézier curve bent towards the center, so edges between neighbors stay visible."""
    t = np.linspace(0, 1, 24)[:, None]
    points: Floats = (1 - t) ** 2 * start + t**2 * end
    return points


def blend_heatmap(pixels: Pixels, evidence: Floats) -> Pixels:
    """Render the image in dim gray, colored where the map ``evidence`` exceeds its median."""
    upsampled = Image.fromarray(evidence.astype(np.float32)).resize(
        (TILE_SIZE, TILE_SIZE), Image.Resampling.BICUBIC
    )
    levels = np.maximum(np.asarray(upsampled) - np.median(evidence), 0)
    levels = np.minimum(levels / (np.quantile(levels, 0.98) or 1), 1)
    gray = 0.15 + 0.6 * np.asarray(resize_square(pixels, TILE_SIZE).convert("L"))[..., None] / 255
    color = colormaps["autumn"](levels)[..., :3]
    opacity = 0.6 * np.sqrt(levels)[..., None]
    return np.asarray(255 * (gray * (1 - opacity) + color * opacity), dtype=np.uint8)


def resize_square(pixels: Pixels, image_size: int) -> Image.Image:
    """Resize a square image to ``image_size`` pixels."""
    return Image.fromarray(pixels).resize((image_size, image_size), Image.Resampling.BICUBIC)


def encode_tile(pixels: Pixels) -> str:
    """Encode an image as the data URL of a JPEG of ``TILE_SIZE`` pixels."""
    buffer = BytesIO()
    resize_square(pixels, TILE_SIZE).save(buffer, "JPEG", quality=85)
    return to_data_url("image/jpeg", buffer.getvalue())


@dataclass(frozen=True)
class MaskGallery:
    """The context of the template ``masks.html``. Images are data URLs."""

    count: int
    images: list[tuple[str, str]]
    """The caption and data URL of each image."""
    strips: list[tuple[str, str, list[str]]]
    """For each row: its name, a subtitle, and an overlay per image. The true labels are first."""
    legend: list[tuple[str, str]]
    """The name and color of each class that appears."""
    template = "masks.html"


def render_mask_gallery(pictures: MaskPictures) -> MaskGallery:
    """Render ``pictures``. Colors are assigned by true area, so the largest classes differ."""
    all_masks = pictures.true_masks, *pictures.predicted_masks.values()
    class_indices = np.concatenate([masks.ravel() for masks in all_masks])
    areas = np.bincount(
        pictures.true_masks[pictures.true_masks >= 0], minlength=len(pictures.classes)
    )
    visible_classes = sorted(
        np.unique(class_indices[class_indices >= 0]), key=lambda index: -areas[index]
    )
    ranks = np.arange(len(visible_classes))
    colors = np.zeros((len(pictures.classes), 3))
    colors[visible_classes] = colormaps["tab20"](2 * ranks % 20 + ranks // 10 % 2)[:, :3]

    def render_strip(masks: Integers) -> list[str]:
        return [
            encode_tile(_blend_mask(pixels, mask, colors))
            for pixels, mask in zip(pictures.images, masks, strict=True)
        ]

    strips = [("True labels", "", render_strip(pictures.true_masks))]
    strips += [
        (model, f"at {layer}", render_strip(masks))
        for (model, layer), masks in pictures.predicted_masks.items()
    ]
    return MaskGallery(
        count=len(pictures.images),
        images=list(zip(pictures.captions, map(encode_tile, pictures.images), strict=True)),
        strips=strips,
        legend=[
            (pictures.classes[index], to_hex(tuple(colors[index]))) for index in visible_classes
        ],
    )


def _blend_mask(pixels: Pixels, mask: Integers, colors: Floats) -> Pixels:
    upsampled = Image.fromarray(mask.astype(np.int32)).resize(
        (TILE_SIZE, TILE_SIZE), Image.Resampling.NEAREST
    )
    classes = np.asarray(upsampled)
    gray = np.asarray(resize_square(pixels, TILE_SIZE).convert("L"))[..., None]
    opacity = _MASK_OPACITY * (classes >= 0)[..., None]
    return np.asarray(gray * (1 - opacity) + 255 * colors[classes] * opacity, dtype=np.uint8)
