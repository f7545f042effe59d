"""Small synthetic images with known objects, and writers for each annotation format."""

import json

import numpy as np
from PIL import Image

from depara_probes import ResizeConfig, list_labeled_images, stream_images

WIDTH = 64
HEIGHT = 48
IMAGE_COUNT = 6
PAD = ResizeConfig("pad")
TOP_PADDING = (WIDTH - HEIGHT) // 2


def make_boxes(index):
    """Return a cat box for every `index`, and a dog box for odd ones."""
    cat = ("cat", 4 + index % 8, 4, 24 + index % 8, 20)
    return [cat, ("dog", 36, 24, 60, 40 + index % 4)] if index % 2 else [cat]


def make_mask(index):
    """Return the true mask: 0 is the background, 1 the cat and 2 the dog."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for class_index, (_, left, top, right, bottom) in enumerate(make_boxes(index), start=1):
        mask[top:bottom, left:right] = class_index
    return mask


def make_image(index):
    noise = np.random.default_rng(index).integers(0, 100, (HEIGHT, WIDTH, 3))
    return Image.fromarray(np.uint8(noise + 70 * make_mask(index)[..., None]))


def write_file(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, content)
        return path
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content)
    if isinstance(content, Image.Image):
        content.save(path, **options)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_files(root, pattern, make, indices=range(IMAGE_COUNT)):
    for index in indices:
        write_file(root / pattern.format(index), make(index))
    return root


def load_dataset(source, *task, **options):
    """Return the dataset index, and a sample of all its images in index order."""
    dataset = list_labeled_images(source, *task, **options)
    (sample,) = stream_images(dataset, PAD)
    return dataset, sample


def list_unused_files(dataset):
    """Return the reason for each file that the dataset does not use, by file name."""
    return {file.name: file.reason for file in dataset.unclaimed}


def remove_padding(mask):
    return mask[TOP_PADDING : TOP_PADDING + HEIGHT]


def assert_masks(sample, expected=make_mask, indices=range(IMAGE_COUNT), max_error_rate=0.0):
    assert len(sample) == len(indices), sample.skipped
    for index, mask in zip(indices, sample.annotations, strict=True):
        assert (mask.dtype, set(mask[:TOP_PADDING].flat)) == (np.int16, {-1})
        assert np.mean(remove_padding(mask) != expected(index)) <= max_error_rate


def assert_boxes(dataset, sample, indices=range(IMAGE_COUNT)):
    assert (dataset.task, len(sample)) == ("detection", len(indices)), sample.skipped
    for index, annotation in zip(indices, sample.annotations, strict=True):
        assert [dataset.classes[class_index] for class_index in annotation.classes] == [
            b[0] for b in make_boxes(index)
        ]
        pixels = annotation.corners * WIDTH - [0, TOP_PADDING, 0, TOP_PADDING]
        np.testing.assert_allclose(pixels, [box[1:] for box in make_boxes(index)], atol=0.01)
        assert annotation.region == (0, 0.125, 1, 0.875)


def make_polygon(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def make_coco(indices=range(IMAGE_COUNT), name="{}.jpg"):
    """Build a COCO document with gaps in its ids, and one category without objects."""
    objects = [
        {
            "image_id": 100 + index,
            "category_id": {"cat": 3, "dog": 17}[class_name],
            "bbox": [left, top, right - left, bottom - top],
            "segmentation": [make_polygon(left, top, right, bottom)],
            "iscrowd": 0,
        }
        for index in indices
        for class_name, left, top, right, bottom in make_boxes(index)
    ]
    names = {0: "animals", 3: "cat", 17: "dog"}
    return {
        "images": [
            {"id": 100 + n, "file_name": name.format(n), "width": WIDTH, "height": HEIGHT}
            for n in indices
        ],
        "annotations": objects,
        "categories": [{"id": key, "name": name} for key, name in names.items()],
    }


def make_voc(index, objects=None, size=(WIDTH, HEIGHT)):
    """Write `objects` as they are, or else the true boxes as 1-based, inclusive pixel indices."""
    item = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax>"
        "<ymax>{}</ymax></bndbox></object>"
    )
    true_boxes = [(name, x + 1, y + 1, *rest) for name, x, y, *rest in make_boxes(index)]
    items = "".join(item.format(*box) for box in (true_boxes if objects is None else objects))
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><path>C:\\old\\x.jpg</path>{sides}{items}</annotation>"


def make_yolo(index):
    return "".join(
        f"{int(class_name == 'dog')} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for class_name, x1, y1, x2, y2 in make_boxes(index)
    )
