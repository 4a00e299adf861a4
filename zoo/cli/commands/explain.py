"""`zoo explain`: plot Grad-CAM heatmaps and attention gates."""

from functools import wraps
from typing import Any

from zoo.interpretability.report import explain


@wraps(explain)
def explain_command(*args: Any, **kwargs: Any) -> None:
    """Call `explain`, and print the path of its output."""
    print(explain(*args, **kwargs))
