"""Selection of the test rows by the order of a column, for `--split-by`."""

from datetime import UTC, datetime

import numpy as np

from models.arrays import AnyArray
from models.errors import DataError
from models.sampling import HOLDOUT_FRACTION
from models.tables import cells
from models.tables.reader import TableBatch, format_names


def read_sort_keys(batch: TableBatch, column: str) -> cells.CellArray:
    """Return the column's numbers, or its ISO 8601 times as Unix seconds. Raises DataError for any other cell."""
    values = batch.parse_column(column)
    texts, inverse_indices = batch.dictionary_encode(column)
    if not cells.has_text(values) and all(map(str.strip, texts)):
        return values
    has_times = cells.has_text(values)
    seconds = []
    for text in texts if has_times else [""]:
        try:
            time = datetime.fromisoformat(text.strip())
        except ValueError:
            raise DataError(
                f'{batch.table.path}: cannot order "{format_names([text])}" in column "{column}". '
                "--split-by needs a number or an ISO 8601 time, such as 2021-03-02 10:15, in every row."
            ) from None
        seconds.append(time.replace(tzinfo=time.tzinfo or UTC).timestamp())
    return np.array(seconds, np.float64).take(inverse_indices)


def mask_last_rows(sort_keys: cells.CellArray) -> AnyArray:
    """Return the mask of the last HOLDOUT_FRACTION of the rows, extended to all rows with the boundary's key."""
    test_count = max(1, round(len(sort_keys) * HOLDOUT_FRACTION))
    test_mask: AnyArray = np.greater_equal(sort_keys, np.partition(sort_keys, -test_count)[-test_count])
    return test_mask
