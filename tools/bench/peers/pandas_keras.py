"""pandas and Keras, with the model that `blockhfl export` writes: COMMAND MODEL.keras TABLE.csv [ENGINE].

`engine` prints the faster of pandas's engines on this table, which `evaluate` and `detect` then take.
Only the columns in use are read, with their types given. Keras predicts large batches, without XLA,
which was slower on this network.
"""

import json
import sys
import time
import zipfile
from typing import Any

import numpy as np
import pandas as pd

BATCH_ROWS = 32768
LABEL_COLUMN = "Attack_type"


def read_table(path: str, engine: str, features: list[str], include_labels: bool) -> tuple[Any, Any]:
    if engine == "pyarrow":  # It would apply types only afterwards, at a cost.
        options: dict[str, Any] = {"dtype_backend": "pyarrow"}
    else:
        options = {"dtype": {**dict.fromkeys(features, "float32"), LABEL_COLUMN: "category"}, "na_filter": False}
    table = pd.read_csv(path, engine=engine, usecols=features + [LABEL_COLUMN] * include_labels, **options)
    return np.stack([table[name].to_numpy(np.float32) for name in features], axis=1), table.get(LABEL_COLUMN)


def measure_read_seconds(path: str, engine: str, features: list[str]) -> float:
    start = time.perf_counter()
    read_table(path, engine, features, include_labels=True)
    return time.perf_counter() - start


def predict_scores(model_path: str, features: Any) -> Any:
    import keras

    return keras.saving.load_model(model_path).predict(features, batch_size=BATCH_ROWS, verbose=0)


def main(command: str, model_path: str, path: str, engine: str = "") -> None:
    with zipfile.ZipFile(model_path) as archive:
        features, classes, normal = (
            json.loads(archive.read(f"{key}.json")) for key in ("features", "classes", "normal")
        )
    if command == "engine":
        print(min(2 * ["c", "pyarrow"], key=lambda engine: measure_read_seconds(path, engine, features)))
        return
    values, labels = read_table(path, engine, features, include_labels=command == "evaluate")
    scores = predict_scores(model_path, values)
    predicted_classes = scores.argmax(axis=1)
    if command == "evaluate":
        true_classes = labels.astype("category").cat.set_categories(classes).cat.codes
        print(json.dumps({"rows": len(values), "accuracy": np.mean(predicted_classes == true_classes)}))
    else:
        alert_indices = np.flatnonzero(~np.isin(classes, normal)[predicted_classes])
        alerts = {
            "row": alert_indices + 1,
            "class": pd.Categorical.from_codes(predicted_classes[alert_indices], classes),
            "confidence": scores[alert_indices, predicted_classes[alert_indices]],
        }
        pd.DataFrame(alerts).to_json(sys.stdout, orient="records", lines=True, double_precision=4)


if __name__ == "__main__":
    main(*sys.argv[1:])
