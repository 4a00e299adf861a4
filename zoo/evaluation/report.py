"""The HTML report of a run or an evaluation: metrics, learning curves, confusion matrix and worst mistakes."""

import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import ImageOps
from torch import Tensor

from zoo.data.images import read_image
from zoo.data.preprocessing import Preprocessing
from zoo.data.remote.streaming import preload_samples
from zoo.data.samples import Sample, UnreadableImage
from zoo.data.splits import ValidatedSplits
from zoo.evaluation.cross_validation import CrossValidation
from zoo.evaluation.inference import EvaluationResult
from zoo.tasks.base import Plot, select_rows
from zoo.tasks.metrics import METRIC_SPECS
from zoo.utils.console import escape_unprintable
from zoo.utils.html_report import encode_data_url, encode_svg_url, use_literal_text, write_html
from zoo.weights.spec import ModelSpec

_SPLIT_TITLES = {"val": "Validation split", "test": "Test split", "train": "Training split", "all": "All images"}
_MAX_MISTAKES, _MAX_LABEL_ERRORS, _MAX_MATRIX_CLASSES = 24, 60, 120
_PLOTS_PER_ROW, _MAX_NAME_LENGTH, _THUMBNAIL_SIZE = 3, 30, 192


def write_report(
    path: Path,
    attention: str,
    spec: ModelSpec,
    results: dict[str, EvaluationResult],
    selection_note: str | None = None,
    history: Sequence[dict[str, float]] = (),
    monitor: str | None = None,
    data: ValidatedSplits | None = None,
    folds: CrossValidation | None = None,
    saved_epoch: float | None = None,
) -> None:
    """Write a self-contained HTML report.

    Args:
        path: The output file.
        attention: The origin of the model's attention weights.
        spec: The model's spec.
        results: The result of each evaluated split.
        selection_note: A sentence on what the validation split was used to select.
        history: The logged values of each epoch, for the learning curves.
        monitor: The metric that selected the best epoch.
        data: The run's splits, for warnings about unreadable and duplicate images.
        folds: The cross-validation results.
        saved_epoch: The epoch of the model, at which the learning curves mark its validation metrics.
    """
    unreadable = dict(data.unreadable) if data else {}
    for result in results.values():
        unreadable |= result.unreadable
    with use_literal_text():
        sections = [_build_section(split, result) for split, result in results.items()]
        metric_names = list(filter(None, (spec.task.primary_metric, monitor)))
        val_metrics = results["val"].metrics if "val" in results and saved_epoch else {}
        saved = {f"val_{name}": (saved_epoch, val_metrics[name]) for name in metric_names if name in val_metrics}
        curves = encode_svg_url(_draw_learning_curves(history, metric_names, saved)) if history else None
    write_html(
        path,
        "evaluation/report.html",
        spec=spec,
        attention=attention,
        metric_specs=METRIC_SPECS,
        sections=sections,
        selection_note=selection_note,
        curves=curves,
        unreadable=unreadable,
        data=data,
        folds=folds and folds.metrics,
        label_errors=folds and _build_gallery(folds.result, folds.suspected_label_errors[:_MAX_LABEL_ERRORS]),
        redact_path=_redact_path,
    )


def _redact_path(name: str) -> str:
    """Shorten an absolute path to its last two components, so that the report does not expose local directories."""
    path = PureWindowsPath(name)
    return str(PurePosixPath(*path.parts[1:][-2:])) if path.anchor else name


def _build_section(split: str, result: EvaluationResult) -> dict[str, Any]:
    task, columns = result.spec.task, result.columns
    pairs = task.get_confusion_pairs(columns)
    return {
        "title": _SPLIT_TITLES[split],
        "metrics": result.metrics,
        "plots": task.is_finite(columns) and encode_svg_url(_draw_plots(task.build_plots(columns))),
        "matrix": pairs is not None and _build_confusion_matrix(pairs, task.labels),
        "mistakes": _build_gallery(result, result.find_errors(min_error=0)[:_MAX_MISTAKES]),
    }


def _build_gallery(result: EvaluationResult, rows: list[int]) -> list[dict[str, str]]:
    captions = result.spec.task.describe_samples(select_rows(result.columns, torch.tensor(rows, dtype=torch.long)))
    return [
        {"thumbnail": _encode_thumbnail(sample), "name": sample.name, "predicted": predicted, "target": target}
        for sample, (predicted, target) in zip(
            preload_samples([result.samples[row] for row in rows]), captions, strict=True
        )
    ]


def _encode_thumbnail(sample: Sample) -> str:
    try:
        image = Preprocessing().limit_aspect_ratio(read_image(sample, _THUMBNAIL_SIZE))
    except UnreadableImage:  # The file was removed after evaluation.
        return ""
    return encode_data_url(ImageOps.contain(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)))


def _build_confusion_matrix(pairs: Tensor, labels: Sequence[str]) -> dict[str, Any]:
    """Build the matrix of the most confused classes only, since the full matrix takes quadratic memory."""
    present = pairs.unique()
    error_counts = pairs[:, pairs[0] != pairs[1]].flatten().bincount(minlength=len(labels))[present]
    classes = present[error_counts.argsort(descending=True, stable=True)[:_MAX_MATRIX_CLASSES]].sort().values
    rows, columns = torch.searchsorted(classes, pairs[:, torch.isin(pairs, classes).all(0)])
    counts = (rows * len(classes) + columns).bincount(minlength=len(classes) ** 2)
    return {
        "names": [labels[index] for index in classes.tolist()],
        "rows": counts.view(len(classes), -1).tolist(),
        "totals": pairs[0].bincount(minlength=len(labels))[classes].tolist(),
        "class_count": len(present),
    }


def _create_subplots(count: int, row_height: float) -> tuple[Figure, list[Any]]:
    """Create `count` subplots with fixed margins in inches: Matplotlib's automatic layout takes half a second."""
    rows, columns = math.ceil(count / _PLOTS_PER_ROW), min(count, _PLOTS_PER_ROW)
    width, height = 4.4 * columns, row_height * rows
    margins = {"left": 0.8 / width, "right": 1 - 0.15 / width, "bottom": 0.55 / height, "top": 1 - 0.35 / height}
    figure = Figure(figsize=(width, height))
    grid = figure.add_gridspec(rows, columns, wspace=0.25, hspace=0.3, **margins)  # type: ignore[arg-type]
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def _draw_learning_curves(
    history: Sequence[dict[str, float]], metric_names: Sequence[str], saved_points: dict[str, tuple[Any, Any]]
) -> Figure:
    panels = {"Loss": {"train_loss": "training, with augmentation", "val_loss": "validation"}}
    panels |= {METRIC_SPECS[name].heading: {f"val_{name}": "validation"} for name in metric_names if name != "loss"}
    logged_keys = {key for row in history for key in row}
    panels = {title: lines for title, lines in panels.items() if logged_keys & lines.keys()}
    figure, subplots = _create_subplots(len(panels), 3.2)
    for axes, (title, lines) in zip(subplots, panels.items(), strict=True):
        for key, label in lines.items():
            if points := [(row["epoch"], row[key]) for row in history if key in row]:
                color = "C1" if key.startswith("val") else "C0"
                axes.plot(*zip(*points, strict=True), marker=".", color=color, label=label)
            if key in saved_points:
                axes.plot(*saved_points[key], "*", color="C2", markersize=11, label="saved model")
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
    return figure


def _draw_plots(plots: Sequence[Plot]) -> Figure:
    figure, subplots = _create_subplots(len(plots), 4)
    for axes, plot in zip(subplots, plots, strict=True):
        lines = [axes.plot(x.numpy(), y.numpy(), plot.style)[0] for x, y in plot.lines.values()]
        axes.set(title=escape_unprintable(plot.title[: 2 * _MAX_NAME_LENGTH]), xlabel=plot.x_label, ylabel=plot.y_label)
        bounds = (*axes.get_xlim(), *axes.get_ylim(), *(0, 1) * (plot.style != "."))
        limits = min(bounds), max(bounds)
        axes.set(xlim=limits, ylim=limits)
        if plot.diagonal:
            axes.plot(limits, limits, color="grey", linewidth=0.8, zorder=0)
        if any(plot.lines):
            # Matplotlib hides names that start with _, and control characters are invalid in SVG.
            names = [f" {escape_unprintable(name[:_MAX_NAME_LENGTH])}" for name in plot.lines]
            axes.legend(lines, names, frameon=False, fontsize=8, loc="best")
    return figure
