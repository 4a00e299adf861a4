"""`zoo predict`: print predictions as text or JSON, or write them to a CSV file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from zoo.classifier.inference import Predictions, build_predictions, resolve_top_k
from zoo.cli.inference import InferenceOptions, OutputStream
from zoo.cli.output import print_json
from zoo.tasks import Task
from zoo.utils import files
from zoo.utils.console import escape_unprintable, track_progress
from zoo.utils.errors import ZooError
from zoo.utils.overwrite_check import PREDICTIONS, check_overwrite
from zoo.utils.signatures import accept_fields

_TEXT_TOP_K = 5


@accept_fields(InferenceOptions)
def predict_command(
    paths: list[str],
    top_k: int | None = None,
    json: bool = False,
    csv: str | None = None,
    overwrite: bool = False,
    **inference_options: Any,
) -> None:
    """Predict classes, multiple labels or regression targets for images.

    Args:
        paths: Files, directories or glob patterns.
        top_k: The number of labels per image. Defaults to 5, or to all labels of a multi-label model in JSON and CSV.
        json: Print one JSON object per line.
        csv: Write the predictions to this CSV file instead.
        overwrite: Replace earlier predictions in the CSV file.
    """
    if top_k is not None and top_k < 1:
        raise ZooError(f"--top-k must be 1 or more, not {top_k}.")
    if csv and json:
        raise ZooError("Pass either --csv or --json, not both.")
    if csv:
        check_overwrite(Path(csv), PREDICTIONS, overwrite)
    outputs = OutputStream(paths, InferenceOptions(**inference_options))
    task = outputs.spec.task
    top_k = resolve_top_k(task, top_k or (None if csv or json else _TEXT_TOP_K))
    results = (build_predictions(task, path, output, top_k) for path, output in outputs)
    has_decision = bool(task.thresholds) or task.name == "multi"
    if csv:
        _write_predictions(Path(csv), track_progress(results, "Predicting"), task, top_k, has_decision)
    for result in () if csv else results:
        if json:
            record = {"path": result.path, "predictions": [prediction._asdict() for prediction in result]}
            record |= {"decision": result.decision} if has_decision else {}
            print_json(record | {"ood_score": result.ood_score, "is_ood": result.is_ood})
        else:
            decision = f": {', '.join(result.decision) or 'no tag'}" if has_decision else ""
            flag = f" (out of distribution, ood_score {result.ood_score:.2f})" if result.is_ood else ""
            lines = (f"  {task.format_value(value, 1):>6}  {escape_unprintable(label)}" for label, value in result)
            print(escape_unprintable(f"{result.path}{decision}{flag}"), *lines, sep="\n", flush=True)
    outputs.check_failures()


def _write_predictions(path: Path, results: Iterator[Predictions], task: Task, top_k: int, has_decision: bool) -> None:
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["path", *(field + suffix for suffix in suffixes for field in task.prediction_type._fields)]
    first = next(results)  # `OutputStream` raises if there is none.
    ood_fields = [] if first.ood_score is None else ["ood_score", "is_ood"]

    def format_row(result: Predictions) -> list[Any]:
        decision = ["|".join(result.decision)] * has_decision
        return [result.path, *chain(*result), *decision, *(getattr(result, field) for field in ood_fields)]

    rows = map(format_row, chain([first], results))
    files.write_csv(path, chain([header + ["decision"] * has_decision + ood_fields], rows))
