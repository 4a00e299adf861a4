"""The `attention_stages` option: which stages of a network get attention."""

import operator
from typing import Any

from torch import nn

from zoo.networks.base import AttentionBlockMixin
from zoo.utils.errors import ZooError


def normalize_stage_option(options: dict[str, Any]) -> dict[str, Any]:
    """Return the network `options` with `attention_stages` as a sorted list, or without it if it is None.

    Raises:
        ZooError: If it is not a non-empty collection of integers.
    """
    options = dict(options)
    if (stages := options.pop("attention_stages", None)) is None:
        return options
    try:
        numbers = [operator.index(stage) for stage in stages]
    except TypeError:
        numbers = []
    if not numbers or any(isinstance(stage, bool) for stage in stages):
        raise ZooError(f"attention_stages must be a non-empty list of stage numbers, such as [3, 4], not {stages!r}.")
    return options | {"attention_stages": sorted(set(numbers))}


def select_stages(net: nn.Module, stage_names: list[str], stages: list[int], architecture: str) -> None:
    """Exclude from attention the blocks of `net` outside `stages`, which index `stage_names` from 1.

    Raises:
        ZooError: If a stage number is out of range for `architecture`.
    """
    if not set(stages) <= set(range(1, len(stage_names) + 1)):
        raise ZooError(f"attention_stages is {stages}, but the stages of {architecture} are 1 to {len(stage_names)}.")
    for number, name in enumerate(stage_names, 1):
        for block in net.get_submodule(name).children():
            if number not in stages and isinstance(block, AttentionBlockMixin):
                block.site = None
