"""`zoo finetune`: fine-tune a model and print a summary of the run."""

import json
from functools import partial, wraps
from typing import Any

from zoo.classifier.model import Classifier
from zoo.tasks.metrics import METRIC_SPECS
from zoo.training.finetune import finetune
from zoo.training.run_directory import METRICS_FILE, REPORT_FILE
from zoo.utils import distributed, hardware
from zoo.utils.console import escape_unprintable
from zoo.utils.errors import format_truncated_list


@wraps(finetune)
def finetune_command(*args: Any, **kwargs: Any) -> None:
    """Call `finetune`, and print a summary of the run."""
    hardware.reuse_freed_memory()
    print_run_summary(finetune(*args, **kwargs))


def print_run_summary(model: Classifier) -> None:
    """On rank 0, print the metrics, cross-validation results, thresholds and output paths of a trained `model`."""
    if distributed.get_rank() != 0 or model.run_folder is None:
        return
    primary, *secondary = model.spec.task.reported_metrics
    title, format_primary = METRIC_SPECS[primary].title, partial(METRIC_SPECS[primary].format_with_unit, decimals=2)
    for split, metrics in model.spec.metrics.items():
        failure = f"; failed, as {metrics['failure']}" if metrics["failure"] else ""
        print(f"{split} {title}: {format_primary(metrics[primary])} of {metrics['samples']} images{failure}")
        values = (
            f"{METRIC_SPECS[name].title} {METRIC_SPECS[name].format_with_unit(metrics[name])}" for name in secondary
        )
        print("  " + ", ".join(values))
    run_metrics = json.loads((model.run_folder / METRICS_FILE).read_bytes())
    if (summary := run_metrics.get("distillation", {})).get("teacher_score") is not None:
        spec = METRIC_SPECS[summary["metric"]]
        teacher, alone = (spec.format_with_unit(summary[key], 2) for key in ("teacher_score", "baseline_score"))
        selected = "distilled student" if summary["is_distilled"] else "student alone"
        print(f"val {spec.title} of the teacher: {teacher}; of the student alone: {alone}. Kept the {selected}.")
    if folds := run_metrics["folds"]:
        low, high = map(format_primary, folds["interval"] or (None, None))
        print(f"{len(folds['by_fold'])} folds' mean {title}: {format_primary(folds['mean'])} ({low} to {high})")
        print(f"  Likely mislabelled images: {len(folds['likely_mislabelled'])}")
    if thresholds := [f"{label} {value:.3g}" for label, value in model.thresholds.items()]:
        print(escape_unprintable(f"Thresholds: {format_truncated_list(thresholds)}"))
    print(f"Model: {model.run_folder}\nReport: {model.run_folder / REPORT_FILE}")
