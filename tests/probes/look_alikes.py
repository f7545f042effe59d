"""Generators of (image, label) pairs that are all distinct, although they look alike."""

import numpy as np
from PIL import Image, ImageDraw


def make_parts(count, seed=0):
    """Photograph flanges with a fixed, noisy camera. Every second one has a scratch."""
    rng = np.random.default_rng(seed)
    pairs = []
    for index in range(count):
        image = Image.new("L", (112, 112), 50)
        draw = ImageDraw.Draw(image)
        center = 56 + rng.integers(-4, 5, 2)
        draw.regular_polygon((*center.tolist(), 44), 6, fill=190)
        for offset, radius in (((0, 0), 12), ((-27, 3), 5), ((18, -20), 5)):
            draw.circle((center + offset).tolist(), radius, fill=45)
        if index % 2:
            start = center + rng.integers((-15, 15), (15, 28))
            draw.line([*start.tolist(), *(start + rng.integers(2, 8, 2)).tolist()], 90, 2)
        exposed = np.asarray(image) * rng.uniform(0.9, 1.1) + rng.normal(0, 2.5, image.size)
        label = "scratched" if index % 2 else "good"
        pairs.append((Image.fromarray(exposed.clip(0, 255).astype(np.uint8)), label))
    return pairs


def make_forms(count, seed=0):
    """Fill in two printed forms with random numbers. The class is the form."""
    rng = np.random.default_rng(seed)
    pairs = []
    for index in range(count):
        image = Image.new("L", (180, 240), 245)
        draw = ImageDraw.Draw(image)
        draw.rectangle((10, 8, 90 + 70 * (index % 2), 26), fill=20)
        for top in range(40, 220, 36 + 12 * (index % 2)):
            draw.rectangle((10, top + 6, 20 + top % 37, top + 12), fill=60)
            draw.rectangle((70, top, 170, top + 20), outline=0)
            draw.text((74, top + 4), str(rng.integers(10**2, 10**6)), fill=30)
        pairs.append((image, ("invoice", "receipt")[index % 2]))
    return pairs


def make_digits(count, seed=0):
    """Return handwritten digits that scikit-learn ships (Alpaydin and Kaynak), enlarged."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).astype(np.uint8)
    return [
        (Image.fromarray(images[row]).resize((48, 48)), str(digits.target[row]))
        for row in np.random.default_rng(seed).permutation(len(images))[:count]
    ]
