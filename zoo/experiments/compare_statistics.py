"""The scores of a comparison's runs, their differences from the baselines, and the confidence intervals of both."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo.evaluation.intervals import Estimate, estimate_mean, pool_variances
from zoo.utils.errors import ZooError

Runs = list[dict[str, Any]]
"""The metrics of one model's runs, in seed order."""


def compare_results(results: dict[str, Runs], baselines: dict[str, str], metric: str, mode_count: int) -> Iterator[Any]:
    """Yield one row for each model of one mode.

    Args:
        results: The runs by model. At least one model has two runs.
        baselines: The baseline of each model. A baseline is its own.
        metric: The name of the primary metric.
        mode_count: The number of modes. The differences' intervals are Bonferroni-corrected for those of all modes.
    """
    confidence = 1 - 0.05 / max(mode_count * sum(name != baseline for name, baseline in baselines.items()), 1)
    values = dict(zip(results, _align_values(list(results.values())), strict=True))
    pooled = pool_variances([table.mean(1) for table in values.values()])
    for name, runs in results.items():
        table, is_baseline = values[name], name == baselines[name]
        difference = _estimate_difference(table, values[baselines[name]], confidence, pooled)
        difference = difference.widen_for_unseen(metric, runs[0]["samples"], confidence)
        verdict = "better" if difference.low > 0 else "worse" if difference.high < 0 else "no clear difference"
        score = estimate_mean(table, seed_variance=pooled if len(table) == 1 else None)
        yield {
            "score": metric,
            metric: score.widen_for_unseen(metric, runs[0]["samples"]).clip_to_range(metric)._asdict(),
            "by_seed": table.mean(1).tolist(),
            "baseline": baselines[name],
            "difference": None if is_baseline else difference._asdict(),
            "verdict": "baseline" if is_baseline else verdict,
            "split": runs[0]["split"],
            "samples": runs[0]["samples"],
        }


def _estimate_difference(
    table: np.ndarray, baseline: np.ndarray, confidence: float, pooled: tuple[float, int]
) -> Estimate:
    """Estimate the mean of `table - baseline`. Seeds are paired if possible; otherwise their variance is `pooled`."""
    if len(table) == len(baseline) > 1:
        return estimate_mean(table - baseline, confidence)
    seed_variance = pooled[0] * (1 / len(table) + 1 / len(baseline)), pooled[1]
    return estimate_mean((table.mean(0) - baseline.mean(0))[None], confidence, seed_variance)


def _align_values(model_runs: list[Runs]) -> list[np.ndarray]:
    """Return one (seeds, images or jackknife blocks) array per model, with paired columns and the metric as mean."""
    if len(sample_counts := {run["samples"] for runs in model_runs for run in runs}) > 1:
        raise ZooError(
            f"The models were scored on different images ({min(sample_counts)} to {max(sample_counts)}), because some "
            "had trained on this data before. Compare them on data that is new to all."
        )
    if "by_block" in model_runs[0][0]:
        if not all(run["by_block"] for runs in model_runs for run in runs):
            raise ZooError("The holdout has too few images to compare the models.")
        return [np.array([run["by_block"] for run in runs]) for runs in model_runs]
    misclassified = sorted({name for runs in model_runs for run in runs for name in run["mistakes"]})
    columns = {name: column for column, name in enumerate(misclassified)}
    tables = [np.full((len(runs), runs[0]["samples"]), 100.0) for runs in model_runs]
    for table, runs in zip(tables, model_runs, strict=True):
        for row, run in zip(table, runs, strict=True):
            row[[columns[name] for name in run["mistakes"]]] = 0
    return tables
