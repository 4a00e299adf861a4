"""Times `zoo finetune` against timm's training loop and fastai, each as a whole process.

All use the precision that the zoo selects, except `previous`: the default of another checkout, which selects its own.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

TRAINERS = ("timm", "fastai", "fast", "default", "previous", "graphs", "triton-graphs")
RESULT_FORMAT = "%.1f%%, %.0f s; %.1f images a second in training, and %.1f in the fastest epoch"
# The allocator settings that the zoo's commands apply, so that the peers have them too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}


def build_command(trainer: str, arguments: argparse.Namespace, data: Path) -> list[str]:
    """Return the arguments of Python that make `trainer` train on `data`."""
    model, epochs = "dca_se_" + arguments.parent.partition(".")[0], arguments.epochs
    if trainer.endswith("graphs"):
        options = [f"--data.source={data}", f"--model={model}", "--cuda_graphs=true"]
        options += ["--backend=triton"] * (trainer == "triton-graphs")
        return ["-m", "zoo", "train", "--config=finetune", *options, *[f"--trainer.max_epochs={epochs}"] * bool(epochs)]
    options = [str(data), *[f"--epochs={epochs}"] * bool(epochs)]
    if trainer in ("timm", "fastai"):
        from zoo.utils import hardware

        options += ["--bf16"] * hardware.has_bf16(hardware.select_device())
        return [str(Path(__file__).with_name(f"{trainer}_baseline.py")), f"--parent={arguments.parent}", *options]
    return ["-m", "zoo", "finetune", f"--model={model}", *options, *["--fast"] * (trainer == "fast")]


def copy_subset(data: Path, directory: Path, counts: list[int]) -> Path:
    """Copy the first `counts` training and validation images of each class in `data` to `directory`."""
    for split, count in zip(("train", "val"), counts, strict=True):
        for source in (data / split).iterdir():
            (target := directory / split / source.name).mkdir(parents=True)
            for path in sorted(source.iterdir())[:count]:
                shutil.copy(path, target)
    return directory


def measure_run(trainer: str, arguments: argparse.Namespace, data: Path, seed: int) -> tuple[float, ...]:
    """Return top-1, wall time, and images per second over all epochs and in the fastest one."""
    with tempfile.TemporaryDirectory() as out:
        data = copy_subset(data, Path(out, "data"), arguments.per_class) if arguments.per_class else data.absolute()
        command = (*build_command(trainer, arguments, data), f"--out={out}/run", f"--seed={seed}")
        start_time, timestamps, image_count, stderr = time.perf_counter(), [], math.nan, ""
        pipes: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        pipes["cwd"] = arguments.previous if trainer == "previous" else None  # `-m zoo` imports from there.
        with subprocess.Popen([sys.executable, *command], env=os.environ | ALLOCATOR, **pipes) as child:
            for line in child.stderr or ():
                stderr += line
                if match := re.match(r"Training.* on (\d+) images|Epoch [\d/]+(: loss|$)", line):
                    timestamps.append(time.perf_counter())
                    image_count = int(match[1] or image_count)
        seconds = time.perf_counter() - start_time
        if child.returncode:
            sys.exit(stderr)
        epochs = [end - start for start, end in pairwise(timestamps)] or [math.nan]
        top1 = json.loads(Path(out, "run", "metrics.json").read_bytes())["top1"]
        return top1, seconds, image_count / fmean(epochs), image_count / min(epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="directories with train/ and val/")
    parser.add_argument("--parent", default="resnet18.a1_in1k")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=TRAINERS[:4], help="the first is the baseline")
    parser.add_argument("--epochs", type=int, help="by default, each trainer's own")
    parser.add_argument("--per-class", type=int, nargs=2, metavar=("TRAIN", "VAL"), help="use a subset of the images")
    parser.add_argument("--previous", type=Path, help="the checkout that the trainer `previous` runs")
    arguments = parser.parse_args()
    if "previous" in arguments.only and not (arguments.previous and (arguments.previous / "zoo").is_dir()):
        parser.error("The trainer `previous` needs --previous, a checkout of the zoo.")
    for data in arguments.data:
        runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in arguments.only}
        for seed in arguments.seeds:
            for name, results in runs.items():
                results.append(measure_run(name, arguments, data, seed))
                print(data.name, name, f"seed {seed}:", RESULT_FORMAT % results[-1], flush=True)
        means = {name: tuple(map(fmean, zip(*results, strict=True))) for name, results in runs.items()}
        for name, values in means.items():
            baseline = means[arguments.only[0]]
            ratios = f"{values[2] / baseline[2]:.2f} in training, {baseline[1] / values[1]:.2f} in all"
            print(data.name, name, "mean:", f"{RESULT_FORMAT % values}; speed over {arguments.only[0]}: {ratios}")


if __name__ == "__main__":
    main()
