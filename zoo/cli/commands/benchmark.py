"""`zoo benchmark`: measure speed and memory."""

from functools import wraps
from typing import Any

from zoo.cli.output import print_json
from zoo.experiments.benchmark import benchmark


@wraps(benchmark)
def benchmark_command(*args: Any, **kwargs: Any) -> None:
    """Call `benchmark`, and print each result as one line of JSON."""
    for result in benchmark(*args, **kwargs):
        print_json(result)
