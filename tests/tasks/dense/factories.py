"""Images of red and green squares on gray, with masks or boxes in common dataset layouts."""

import numpy as np
from PIL import Image

from tests.factories import SIZE, make_images, write_images

COLORS = [(230, 30, 30), (30, 230, 30)]


def make_scenes(count, seed=0):
    """Return images, masks with values 0 to 2, and each image's (class, left, top, size) list."""
    rng = np.random.default_rng(seed)
    images = make_images(count, seed) // 3 + 85
    masks = []
    objects = []
    for image in images:
        mask = np.zeros((SIZE, SIZE), np.uint8)
        box_size = int(rng.integers(8, 13))
        left = rng.permutation(2) * 16 + rng.integers(17 - box_size, size=2)
        image_objects = [
            (class_index, x, rng.integers(SIZE + 1 - box_size), box_size)
            for class_index, x in enumerate(left)
        ]
        for class_index, x, y, _ in image_objects:
            image[y : y + box_size, x : x + box_size] = COLORS[class_index]
            mask[y : y + box_size, x : x + box_size] = class_index + 1
        masks.append(mask)
        objects.append(image_objects)
    return images, masks, objects


def write_dense_dataset(directory, task, count=60, *, shuffled=False, seed=0):
    """Write images with masks or YOLO labels. If `shuffled`, each image gets the next one's."""
    images, masks, objects = make_scenes(count, seed)
    write_images(directory / "images", images)
    (label_directory := directory / ("masks" if task == "segmentation" else "labels")).mkdir()
    for index in range(count):
        source = (index + shuffled) % count
        if task == "segmentation":
            Image.fromarray(masks[source]).save(label_directory / f"{index:03}.png")
            continue
        lines = (
            f"{class_index} {(x + box_size / 2) / SIZE} {(y + box_size / 2) / SIZE} "
            f"{box_size / SIZE} {box_size / SIZE}\n"
            for class_index, x, y, box_size in objects[source]
        )
        (label_directory / f"{index:03}.txt").write_text("".join(lines))
    if task == "detection":
        (directory / "data.yaml").write_text("train: images\nnames: [red, green]\n")
    return directory
