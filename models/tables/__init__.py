"""Table input: `load_dataset` for training, and `stream_chunks` for an existing model."""

from models.tables.chunks import TableChunk, stream_chunks
from models.tables.column_selection import DroppedItem, TableOptions
from models.tables.dataset import Dataset, load_dataset
from models.tables.leaks import LeakingColumn

__all__ = ["Dataset", "DroppedItem", "LeakingColumn", "TableChunk", "TableOptions", "load_dataset", "stream_chunks"]
