"""The shapes of LabelMe, CVAT and Label Studio."""

import numpy as np
import pytest

from depara_probes import ProbeError, list_labeled_images
from tests.probes.scenes import (
    HEIGHT,
    IMAGE_COUNT,
    WIDTH,
    assert_boxes,
    assert_masks,
    load_dataset,
    make_boxes,
    make_image,
    make_polygon,
    remove_padding,
    write_file,
    write_files,
)


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path, "images/{}.jpg", make_image)


def test_labelme(root):
    def make_shapes(index, shape_type):
        points = lambda box: box if shape_type == "rectangle" else make_polygon(*box)  # noqa: E731
        return [
            {
                "label": name,
                "points": np.reshape(points(box), (-1, 2)).tolist(),
                "shape_type": shape_type,
            }
            for name, *box in make_boxes(index)
        ]

    assert_masks(
        load_dataset(
            write_files(root, "images/{}.json", lambda n: {"shapes": make_shapes(n, "polygon")})
        )[1]
    )
    assert_boxes(
        *load_dataset(
            write_files(root, "images/{}.json", lambda n: {"shapes": make_shapes(n, "rectangle")})
        )
    )


def test_cvat(root):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    images = (
        f'<image name="{n}.jpg">{"".join(box.format(*b) for b in make_boxes(n))}</image>'
        for n in range(IMAGE_COUNT)
    )
    file = write_file(root / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    assert_boxes(*load_dataset(root))
    assert_boxes(*load_dataset(file))


def test_label_studio(root):
    def make_task(index):
        results = [
            {
                "value": {
                    "rectanglelabels": [name],
                    "x": x1 / 0.64,
                    "y": y1 / 0.48,
                    "width": (x2 - x1) / 0.64,
                    "height": (y2 - y1) / 0.48,
                }
            }
            for name, x1, y1, x2, y2 in make_boxes(index)
        ]
        url = f"/data/upload/3/0a1b2c3d-{index}.jpg"
        return {"annotations": [{"result": results}], "data": {"image": url}}

    write_file(root / "project-3.json", list(map(make_task, range(IMAGE_COUNT))))
    assert_boxes(*load_dataset(root))


def write_labelme(root, *shapes):
    return write_files(root, "images/{}.json", lambda n: {"shapes": shapes})


def write_cvat(root, elements):
    images = "".join(f'<image name="{n}.jpg">{elements}</image>' for n in range(IMAGE_COUNT))
    return write_file(root / "annotations.xml", f"<annotations>{images}</annotations>")


def write_label_studio(root, make_results):
    tasks = [
        {"data": {"image": f"/data/upload/1/{n}.jpg"}, "annotations": [{"result": make_results(n)}]}
        for n in range(IMAGE_COUNT)
    ]
    return write_file(root / "project.json", tasks)


@pytest.mark.parametrize(
    "write",
    [
        lambda root: write_labelme(
            root,
            {"label": "crack", "shape_type": "linestrip", "points": [[15, 20], [30, 20], [45, 20]]},
            {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
        ),
        lambda root: write_cvat(
            root,
            '<polyline label="crack" points="15,20;45,20"/><points label="nose" points="3,3"/>',
        ),
    ],
)
def test_lines_are_drawn_and_keypoints_are_reported(root, write):
    dataset, sample = load_dataset(write(root))
    expected = np.zeros((HEIGHT, WIDTH))
    expected[15:25, 10:50] = 1
    assert dataset.classes == ("background", "crack")
    assert (remove_padding(sample.annotations[0]) == expected).all()
    assert any("Keypoints" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda r: write_labelme(r, {"label": "a", "shape_type": "cube", "points": []}), "'cube'"),
        (lambda r: write_labelme(r, {"label": None, "points": [[1, 1]] * 3}), "no class name"),
        (lambda r: write_cvat(r, '<cuboid label="a"/>'), "'cuboid'"),
        (lambda r: write_cvat(r, '<polygon label="" points="1,1;9,9;1,9"/>'), "no class name"),
        (
            lambda r: write_label_studio(
                r, lambda n: [{"type": "brushlabels", "value": {"rle": [], "brushlabels": ["a"]}}]
            ),
            "'brushlabels'",
        ),
    ],
)
def test_unknown_shapes_and_empty_names_raise(root, write, message):
    with pytest.raises(ProbeError, match=message):
        list_labeled_images(write(root))


def test_labelme_groups_are_one_object(root):
    parts = ([[4, 4], [9, 4], [9, 9]], [[20, 20], [30, 20], [30, 30]])
    write_labelme(root, *({"label": "cat", "points": part, "group_id": 1} for part in parts))
    boxes = load_dataset(root, "detection")[1].annotations[0]
    np.testing.assert_allclose(boxes.corners * WIDTH, [[4, 12, 30, 38]])


def make_rectangle_results(name, x, y, width, height, label_key):
    geometry = {"x": x, "y": y, "width": width, "height": height}
    return [
        {"id": name, "type": "rectangle", "value": geometry},
        {"id": name, "type": label_key, "value": geometry | {label_key: [name]}},
    ]


def make_ellipse_results(name, x, y, width, height):
    # A quarter turn swaps the radii, which are percentages of the width and of the height.
    radii = {"radiusX": height / 2 * HEIGHT / WIDTH, "radiusY": width / 2 * WIDTH / HEIGHT}
    value = {"x": x + width / 2, "y": y + height / 2, "rotation": 90, "ellipselabels": [name]}
    return [{"original_width": WIDTH, "original_height": HEIGHT, "value": value | radii}]


@pytest.mark.parametrize(
    "make_results",
    [
        lambda *region: make_rectangle_results(*region, "labels"),
        lambda *region: make_rectangle_results(*region, "choices"),
        make_ellipse_results,
    ],
)
def test_label_studio_regions(root, make_results):
    def list_results(index):
        return [
            result
            for name, x1, y1, x2, y2 in make_boxes(index)
            for result in make_results(
                name, x1 / 0.64, y1 / 0.48, (x2 - x1) / 0.64, (y2 - y1) / 0.48
            )
        ]

    assert_boxes(*load_dataset(write_label_studio(root, list_results), "detection"))
