"""`zoo evaluate`: print a model's metrics on labeled images."""

import sys
from typing import Any

from zoo.cli.output import print_json, print_table
from zoo.cli.parser import add_json_flag
from zoo.evaluation.evaluate import evaluate
from zoo.tasks.metrics import METRIC_SPECS
from zoo.utils import distributed, hardware

_MAX_TERMINAL_COLUMNS = 7
_COUNT_HEADINGS = {"correct": "Correct", "samples": "Images", "set_aside": "Excluded"}


@add_json_flag(evaluate)
def evaluate_command(*args: Any, json: bool, **kwargs: Any) -> None:
    """Call `evaluate`, and on rank 0 print the metrics as a table or as JSON."""
    hardware.reuse_freed_memory()
    metrics = evaluate(*args, **kwargs)
    if distributed.get_rank() != 0:
        return
    if json:
        print_json(metrics)
        return
    row = {"Split": metrics["split"]}
    row |= {
        spec.heading: spec.format_value(metrics[name], 2)
        for name, spec in METRIC_SPECS.items()
        if metrics.get(name) is not None
    }
    row |= {heading: metrics[name] for name, heading in _COUNT_HEADINGS.items() if name in metrics}
    if len(row) > _MAX_TERMINAL_COLUMNS and sys.stdout.isatty():
        print_table(("Split", row.pop("Split")), row.items())
    else:
        print_table(list(row), [list(row.values())])
