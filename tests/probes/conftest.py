import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_images(tmp_path):
    """Return a function that writes a distinct 8×8 image per name and returns their root."""
    seed_counter = itertools.count()

    def write_files(*names):
        for name in names:
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng(next(seed_counter)).integers(
                0, 256, (8, 8, 3), dtype=np.uint8
            )
            Image.fromarray(noise).save(path, "PNG")
        return tmp_path

    return write_files
