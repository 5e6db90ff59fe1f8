"""Type aliases for the arrays that cross module boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.int32]
IndexArray = NDArray[np.intp]
CountArray = NDArray[np.int64]
AnyArray = NDArray[Any]
