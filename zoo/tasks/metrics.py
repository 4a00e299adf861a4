"""The registry of metrics: display name, unit and direction. Each task computes its own metrics."""

import math
from typing import NamedTuple


class MetricSpec(NamedTuple):
    """How a metric is displayed and compared.

    Attributes:
        title: The display name.
        unit: "%", or "" for a metric without a fixed unit.
        sign: 1 if higher is better, -1 if lower is better.
    """

    title: str
    unit: str = "%"
    sign: int = 1

    @property
    def heading(self) -> str:
        """The capitalized title with its unit, for a table header."""
        title = self.title if self.title == "mAP" else self.title[0].upper() + self.title[1:]
        return f"{title} {self.unit}".strip()

    def format_value(self, value: float | None, decimals: int = 1) -> str:
        """Format `value` without its unit, or return "undefined" for None."""
        if value is None:
            return "undefined"
        return f"{value:.{decimals}f}" if self.unit else f"{value:.{decimals + 2}g}"

    def format_with_unit(self, value: float | None, decimals: int = 1) -> str:
        """Format `value` with its unit."""
        return self.format_value(value, decimals) + self.unit * (value is not None)

    def round_value(self, value: float | None) -> float | None:
        """Round `value` for JSON, which has no NaN: a non-finite value becomes None."""
        if value is None or not math.isfinite(value):
            return None
        return round(value, 3) if self.unit else float(f"{value:.5g}")


METRIC_SPECS = {
    "loss": MetricSpec("loss", "", -1),
    "top1": MetricSpec("top-1"),
    "top5": MetricSpec("top-5"),
    "balanced_top1": MetricSpec("balanced top-1"),
    "macro_f1": MetricSpec("macro-F1"),
    "auroc": MetricSpec("AUROC"),
    "average_precision": MetricSpec("average precision"),
    "map": MetricSpec("mAP"),
    "ece": MetricSpec("calibration error", "%", -1),
    "r2": MetricSpec("R²", ""),
    "mae": MetricSpec("MAE", "", -1),
    "rmse": MetricSpec("RMSE", "", -1),
}
