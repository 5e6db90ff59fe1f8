"""A baseline of a site's clean traffic, and each row's anomaly score. docs/detection.md gives the method."""

from dataclasses import dataclass

import numpy as np

from models.anomaly.clusters import GaussianClusters
from models.anomaly.volume import VolumeLimits
from models.arrays import FloatArray, IndexArray
from models.categories import build_category_tables
from models.errors import DataError
from models.schema import MAX_CATEGORY_CODE, MAX_TEXT_CODE, Schema
from models.sensor_columns import find_extended_features

MIN_CLEAN_ROWS = 200
MIN_UNKNOWN_ROWS = 20  # unknown rows in an incident before it alerts
MAX_TOP_FEATURES = 3

# These features increase for the lifetime of a connection or sensor, so only small values are informative.
FEATURE_UPPER_BOUNDS = {"tcp.seq": 64, "tcp.ack": 64, "dns.retransmit_request_in": 1}

_CODE_COUNT = max(MAX_TEXT_CODE + 1, MAX_CATEGORY_CODE + 2)
_PERIOD_COUNT = 4
_THRESHOLD_FACTOR = 1.5
# In standard deviations. The minimum equals a 16-fold change in one constant feature. The second value caps the
# effect of a single outlier period, such as a start-up: a port scan scores 55 or more.
_MIN_THRESHOLD, _MAX_SINGLE_PERIOD_THRESHOLD = 16.0, 40.0
_DEFAULT_UPPER_BOUND = 2.0**40


class _CodeReader:
    """Reads the codes of the text columns, followed by those of the category columns."""

    def __init__(self, schema: Schema) -> None:
        self._tables = build_category_tables(schema.features)
        self._text_columns = _find_columns(schema, "text")
        self.columns = self._text_columns + _find_columns(schema, "category")

    def read_codes(self, x: FloatArray) -> IndexArray:
        """Return values below _CODE_COUNT, with 0 for an absent cell."""
        cells = x[:, self._tables.columns]
        # Category codes are offset by 1, since code 0 is a present value.
        category_codes = (self._tables.encode_cells(cells, self._tables.columns) + 1) * (np.abs(cells) > 0)
        return np.hstack([_clip_text_codes(x[:, self._text_columns]), category_codes])


class _FeatureScaler:
    """Maps numbers to logarithms, and text and category codes to their surprisal: -log of their clean frequency."""

    def __init__(self, schema: Schema, surprisal: FloatArray) -> None:
        self.surprisal = surprisal
        self._code_reader, self._presence_columns = _CodeReader(schema), _find_columns(schema, "presence")
        upper_bounds = [FEATURE_UPPER_BOUNDS.get(name, _DEFAULT_UPPER_BOUND) for name in schema.feature_names]
        self._upper_bounds = np.array(upper_bounds, np.float32)
        # Clean rows and scored rows may come from sensors of different releases, which is not an anomaly.
        self._ignored_columns = list(map(schema.feature_names.index, find_extended_features(schema.feature_names)))

    @classmethod
    def from_rows(cls, schema: Schema, x: FloatArray) -> _FeatureScaler:
        codes = _CodeReader(schema).read_codes(x)
        counts = np.array([np.bincount(column, minlength=_CODE_COUNT) for column in codes.T])
        return cls(schema, np.log((len(x) + 1) / (counts + 1), dtype=np.float32).reshape(-1, _CODE_COUNT))

    def transform_rows(self, x: FloatArray) -> FloatArray:
        points: FloatArray = np.fmax(np.abs(x), np.float32(0))  # NaN is absent
        np.log1p(np.minimum(points, self._upper_bounds, out=points), out=points)
        np.copysign(points, x, out=points)
        points[:, self._presence_columns] = points[:, self._presence_columns] != 0
        columns = self._code_reader.columns
        points[:, columns] = self.surprisal[np.arange(len(columns)), self._code_reader.read_codes(x)]
        points[:, self._ignored_columns] = 0
        return points


@dataclass(frozen=True, eq=False)
class AnomalyBaseline:
    schema: Schema
    scaler: _FeatureScaler
    clusters: GaussianClusters
    threshold: float  # in standard deviations
    volume_limits: VolumeLimits | None

    @classmethod
    def from_clean_rows(cls, schema: Schema, x: FloatArray) -> AnomalyBaseline:
        """Fit a baseline to the clean rows `x`, in time order. Raises DataError below MIN_CLEAN_ROWS rows."""
        if len(x) < MIN_CLEAN_ROWS:
            raise DataError(
                f"A baseline needs at least {MIN_CLEAN_ROWS} clean rows, and there are {len(x)}. "
                "Provide a longer period of clean traffic."
            )
        scaler = _FeatureScaler.from_rows(schema, x)
        points = scaler.transform_rows(x)
        return cls(
            schema,
            scaler,
            GaussianClusters.from_points(points),
            _estimate_threshold(points),
            VolumeLimits.from_clean_rows(schema, x),
        )

    def compute_scores(self, x: FloatArray) -> FloatArray:
        """Return each row's distance divided by the threshold. A score above 1 is anomalous."""
        _, distances = self.clusters.find_nearest(self.scaler.transform_rows(x))
        return (np.sqrt(distances) / self.threshold).astype(np.float32)

    def find_top_features(self, row: FloatArray) -> list[str]:
        """Return the features above their volume limits, or else those that deviate by over one standard deviation."""
        if self.volume_limits and (columns := self.volume_limits.find_exceeded_columns(row)):
            return [self.schema.features[column].name for column in columns[:MAX_TOP_FEATURES]]
        contributions = self.clusters.compute_feature_contributions(self.scaler.transform_rows(row[None])[0])
        top_columns = np.argsort(-contributions, kind="stable")[:MAX_TOP_FEATURES]
        return [self.schema.features[column].name for column in top_columns if contributions[column] > 1]


def _estimate_threshold(points: FloatArray) -> float:
    """Estimate the threshold by holding out each period, as a proxy for the drift of future traffic.

    The few highest distances of a period are ignored, since so few rows would raise no alert.
    """
    thresholds = []
    for period in np.array_split(np.arange(len(points)), _PERIOD_COUNT):
        _, distances = GaussianClusters.from_points(np.delete(points, period, axis=0)).find_nearest(points[period])
        thresholds.append(_THRESHOLD_FACTOR * float(np.sqrt(np.sort(distances)[-(MIN_UNKNOWN_ROWS // _PERIOD_COUNT)])))
    *_, second_highest, highest = sorted(thresholds)
    return max(_MIN_THRESHOLD, second_highest, min(highest, _MAX_SINGLE_PERIOD_THRESHOLD))


def _find_columns(schema: Schema, kind: str) -> list[int]:
    return [column for column, feature in enumerate(schema.features) if feature.kind == kind]


def _clip_text_codes(cells: FloatArray) -> IndexArray:
    return np.fmin(np.fmax(cells, 0), MAX_TEXT_CODE).astype(np.intp)
