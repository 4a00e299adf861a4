"""Measure what a teacher and unlabeled images add to the default fine-tune, and print the table of docs/finetuning.md.

    python scripts/benchmark_distillation.py results.jsonl flowers/ small-photos/ steel/ --labels 10
    python scripts/benchmark_distillation.py results.jsonl flowers/ --labels 0 --steps 1000 --inference

A dataset has train/ and val/ with class directories. No run sees val/: each holds out part of its own labels, and is
scored afterwards. Each result is appended to the file as one line, and a restart skips the lines that are there.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import torch

import zoo
from zoo.training.config import DEFAULT_TEACHER
from zoo.training.distillation.probe import fit_probe
from zoo.training.distillation.teacher import adapt_preprocessing
from zoo.utils.hardware import reuse_freed_memory

ARMS = ("alone", "distilled", "teacher", "mixed")
_SETTING_NAMES = ("data", "labels", "steps", "image_size", "model", "teacher", "arm")


def split_labels(data: Path, label_count: int, seed: int) -> tuple[list[tuple[str, str]], list[str]]:
    """Return `label_count` random (path, class) pairs of each class of `data`, or all for 0, and the other paths."""
    labeled, unlabeled = [], []
    for directory in sorted((data / "train").iterdir()):
        paths = zoo.find_images(directory)
        random.Random(seed).shuffle(paths)
        count = label_count or len(paths)
        labeled += [(path, directory.name) for path in paths[:count]]
        unlabeled += paths[count:]
    return labeled, unlabeled


def score_probe(data: Path, labeled: list[tuple[str, str]], teacher_name: str, student: zoo.Classifier) -> float:
    """Return the top-1 on val/ of the teacher's linear probe, fitted to the images that `student` trained on."""
    holdout = set(json.loads((Path(str(student.run_folder)) / "split.json").read_text())["val"])
    labeled = [pair for row, pair in enumerate(labeled) if f"row {row}" not in holdout]
    teacher, paths = zoo.load(teacher_name), zoo.find_images(data / "val")
    teacher.transform = adapt_preprocessing(teacher, student.transform)
    targets = torch.tensor([student.labels.index(label) for _, label in labeled])
    probe = fit_probe(student.spec.task, teacher.embed([path for path, _ in labeled]), targets)
    expected = torch.tensor([student.labels.index(Path(path).parent.name) for path in paths])
    return 100 * float((probe.compute_outputs(teacher.embed(paths)).argmax(1) == expected).float().mean())


@torch.no_grad()
def measure_inference_ratio(student: zoo.Classifier, teacher_name: str) -> float:
    """Return the forward time of `student` divided by the teacher's, each at its size in the run, in batches of 32."""
    teacher = zoo.load(teacher_name)
    teacher.transform = adapt_preprocessing(teacher, student.transform)
    durations = defaultdict(list)
    for _, (index, model) in product(range(3), enumerate((student, teacher))):
        images = torch.rand(32, 3, *model.transform.shape).contiguous(memory_format=torch.channels_last)
        start_time = time.perf_counter()
        model(images)
        durations[index].append(time.perf_counter() - start_time)
    return min(durations[0]) / min(durations[1])


def run_arm(arguments: argparse.Namespace, data: Path, seed: int, arm: str, directory: Path) -> dict[str, Any]:
    """Train and score one arm in `directory`. The arm "teacher" needs the run of "alone" there, for its split."""
    labeled, unlabeled = split_labels(data, arguments.labels, seed)
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    if arm == "teacher" and (directory / "alone").exists():
        student = zoo.load(directory / "alone")
        student.run_folder, result = directory / "alone", {}
        result["top1"] = score_probe(data, labeled, arguments.teacher, student)
        return result | {"seconds": time.monotonic() - start_time, "cpu_seconds": time.process_time() - start_cpu_time}
    if arm == "teacher":
        run_arm(arguments, data, seed, "alone", directory)
        return run_arm(arguments, data, seed, arm, directory)
    if arm == "mixed":
        foreign = zoo.find_images(arguments.foreign)
        unlabeled += random.Random(seed).sample(foreign, min(len(unlabeled), len(foreign)))
    options: dict[str, Any] = {} if arm == "alone" else {"teacher": arguments.teacher, "unlabeled": unlabeled or None}
    overrides = {"distillation_steps": arguments.steps} if arguments.steps else {}
    options["image_size"] = arguments.image_size
    model = zoo.finetune(labeled, arguments.model, directory / arm, seed=seed, overrides=overrides, **options)
    result = {"seconds": time.monotonic() - start_time, "cpu_seconds": time.process_time() - start_cpu_time}
    result |= {"distillation": json.loads((directory / arm / "metrics.json").read_text()).get("distillation")}
    if arguments.inference and arm == "distilled":
        result["inference_ratio"] = measure_inference_ratio(model, arguments.teacher)
    return result | {"top1": zoo.evaluate(data / "val", model)["top1"]}


def format_table(results: list[dict[str, Any]]) -> str:
    """Return a Markdown table of each arm's mean, range and time, and of the reduction in errors."""
    groups: defaultdict[tuple[Any, ...], defaultdict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        groups[tuple(result[name] for name in _SETTING_NAMES[:-1])][result["arm"]].append(result)
    lines = [f"| Data | Labels a class | {' | '.join(ARMS)} | Fewer errors |", "| --- " * (len(ARMS) + 3) + "|"]
    for (name, label_count, *_), arms in groups.items():
        means = {arm: statistics.fmean(run["top1"] for run in runs) for arm, runs in arms.items()}
        cells = dict.fromkeys(ARMS, "")
        for arm, runs in arms.items():
            scores, minutes = [run["top1"] for run in runs], statistics.fmean(run["seconds"] for run in runs) / 60
            cells[arm] = f"{means[arm]:.1f}% ({min(scores):.1f} to {max(scores):.1f}, n={len(runs)}), {minutes:.1f} min"
        has_pair = {"alone", "distilled"} <= means.keys() and means["alone"] < 100
        reduction = f"{1 - (100 - means['distilled']) / (100 - means['alone']):.0%}" if has_pair else ""
        lines.append(f"| {name} | {label_count or 'all'} | {' | '.join(cells.values())} | {reduction} |")
    return "\n".join(lines)


def main() -> None:
    """Run the missing combinations of dataset, seed and arm, and print the table of the whole file."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("datasets", type=Path, nargs="*")
    parser.add_argument("--labels", type=int, default=10, help="Labels for each class; 0 keeps all.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", choices=ARMS, nargs="+", default=ARMS[:3])
    parser.add_argument("--foreign", help="Images of another domain, with which the arm mixed doubles the pool.")
    parser.add_argument("--steps", type=int, help="The setting distillation_steps.")
    parser.add_argument("--image-size", type=int, help="The student's size. By default, selected from the images.")
    parser.add_argument("--model", default="dca_se_resnet18")
    parser.add_argument("--teacher", default=DEFAULT_TEACHER)
    parser.add_argument("--inference", action="store_true", help="Also time the student against the teacher.")
    arguments = parser.parse_args()
    if "mixed" in arguments.arms and not arguments.foreign:
        parser.error("The arm mixed needs --foreign.")
    reuse_freed_memory()
    arguments.results.touch()
    results = list(map(json.loads, arguments.results.read_text().splitlines()))
    for seed, data in product(arguments.seeds, arguments.datasets):
        with tempfile.TemporaryDirectory() as directory:
            for arm in filter(arguments.arms.__contains__, ARMS):
                values = vars(arguments) | {"data": data.name, "arm": arm}
                key = {name: values[name] for name in _SETTING_NAMES} | {"seed": seed}
                if not any(key.items() <= result.items() for result in results):
                    results.append(key | run_arm(arguments, data, seed, arm, Path(directory)))
                    with arguments.results.open("a") as file:
                        print(json.dumps(results[-1]), file=file)
    print(format_table(results))


if __name__ == "__main__":
    main()
