"""What the training process reads from a label store."""

import numpy as np

from edge_agent.labeling.label_store import concatenate_features
from models.rows import LabeledRows


def load_training_rows(label_store, schema):
    """Return the rows of the fleet labels followed by the clean rows, and the labels that do not match `schema`."""
    parts = [(entry.features, entry.class_index) for entry in label_store.load_fleet_labels(schema)]
    parts.append((label_store.load_clean_rows(schema), schema.classes.index(schema.normal[0])))
    features = concatenate_features((x for x, _ in parts), schema)
    targets = np.concatenate([np.full(len(x), class_index, np.int32) for x, class_index in parts])
    unusable_labels = [label for label in label_store.list_labels() if not label_store.load_label_rows(label, schema)]
    return LabeledRows(schema, features, targets), unusable_labels
