"""Array types. Everything after extraction is NumPy, so that a cached run needs no torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Integers = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Pixels = NDArray[np.uint8]
type Arrays = Mapping[str, NDArray[Any]]
