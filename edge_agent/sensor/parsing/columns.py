"""The column index of each packet field, as compile-time constants."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_agent.sensor.fields import COLUMN_INDEX_BY_NAME

# One packet's exact field values, from which the float32 features are rounded.
FieldRow = NDArray[np.float64]

PACKET_FIELD_COUNT = len(COLUMN_INDEX_BY_NAME)

# `COLUMNS.tcp_seq` is the column of tcp.seq. Numba constant-folds a module's attributes, but not a dict's items.
COLUMNS: Any = ModuleType("columns")
vars(COLUMNS).update({name.replace(".", "_"): column for name, column in COLUMN_INDEX_BY_NAME.items()})
