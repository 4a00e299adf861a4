"""The memory use of metric accumulation."""

import sys

import pytest
from support import run_python

# VmHWM is this process's own peak. `ru_maxrss` starts at the peak of the parent, pytest.
MANY_CLASSES_SCRIPT = r"""
import re, torch
import torchmetrics.functional  # Before the baseline: its import takes 270 MB, whatever the class count.
from pathlib import Path
from zoo.tasks import TASKS
from zoo.tasks.metric_accumulator import MetricAccumulator

def read_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024

names = tuple(map(str, range(class_count := 20_000)))
accumulator = MetricAccumulator(task := TASKS["single"](names))
baseline = read_peak_megabytes()
for targets in torch.arange(class_count).split(128):
    accumulator.add_batch(torch.nn.functional.one_hot(targets // 2 * 2, class_count).float(), targets)
metrics = task.summarize_results(accumulator.gather_columns(), names, torch.arange(len(names)))
print(metrics["top1"], read_peak_megabytes() - baseline)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_metrics_for_twenty_thousand_classes_use_under_300_megabytes():
    top1, megabytes = map(float, run_python("-c", MANY_CLASSES_SCRIPT).stdout.split())
    assert top1 == 50 and megabytes < 300
