"""Benchmark the zoo's networks against their peers. Prints JSON Lines.

The contenders take turns in one process, so a drift in the machine's speed affects all of them. All train with the
same bare cross-entropy and fused AdamW loop, in the same precision; `zoo benchmark` times the step of `zoo finetune`.

A contender is a source, followed by any of its options, as in zoo-triton-graphs:
  zoo      -compiled, -graphs, -int8, and an attention backend such as -triton
  timm     timm's plain parent; -compiled
  peer     the same attention from another library; -compiled, or -shipped for contiguous float32
  authors  CBAM and Triplet from their authors' repositories, contiguous as they train them; -shipped
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import timm
import torch
from peers import AUTHORS_NETWORKS, build_authors_network, build_peer
from torch.utils.benchmark import timer

from zoo.attention.ops import list_backends, use_backend
from zoo.deploy.optimize import compile_frozen, optimize
from zoo.experiments.benchmark import AUTOCAST_DTYPES, BenchmarkCase, get_default_precision, randomize_zero_weights
from zoo.training.cuda_graphs.network import GraphedFeatures
from zoo.training.cuda_graphs.optimizer import GraphedStep
from zoo.utils import hardware

VARIANTS = ("plain", "se", "dca_se", "cbam", "dca_cbam", "triplet", "dca_triplet", "eca")
Step = Callable[[], object]


def _build_training_step(case: BenchmarkCase, net: Any, images: torch.Tensor) -> Step:
    device, dtype = images.device, AUTOCAST_DTYPES[case.precision]
    targets = torch.zeros(len(images), dtype=torch.long, device=device)
    optimizer = torch.optim.AdamW(net.train().parameters(), lr=1e-5, fused=True)
    update: Step = optimizer.step
    if case.cuda_graphs:
        features, update = GraphedFeatures(net, device, case.compile), GraphedStep(optimizer, device).run_step
        net.forward_features = features.run_features
    elif case.compile:
        net.compile()

    def run_step() -> None:
        if case.cuda_graphs:
            features.start_batch()
        with use_backend(case.attention_backend), torch.autocast(device.type, dtype, dtype != torch.float32):
            loss = torch.nn.functional.cross_entropy(net(images), targets, label_smoothing=0.1)
        loss.backward()
        update()
        optimizer.zero_grad()

    return run_step


def _build_step(contender: str, case: BenchmarkCase, arguments: argparse.Namespace) -> tuple[Step, BenchmarkCase]:
    """Return the step of `contender`, and `case` with the contender's options."""
    source, *options = contender.split("-")
    backends: set[Any] = set(options) & set(list_backends(hardware.select_device()))
    if unknown := set(options) - backends - {"compiled", "graphs", "int8", "shipped"}:
        raise SystemExit(f"{contender} has options that are unknown or unavailable on this device: {sorted(unknown)}.")
    precision: Any = "int8" if "int8" in options else "fp32" if "shipped" in options else case.precision
    case = replace(case, precision=precision, compile="compiled" in options, cuda_graphs="graphs" in options)
    case = replace(case, attention_backend=min(backends, default="auto"))
    layout = torch.contiguous_format if source == "authors" or "shipped" in options else torch.channels_last
    if source == "zoo":
        model, images = case.load_model()
        if case.task == "inference":
            calibration = arguments.calibration if precision == "int8" else None
            return partial(optimize(model, precision, calibration), images), case
        return _build_training_step(case, model.net.to(memory_format=layout), images), case
    builders: dict[str, Any] = {"timm": timm.create_model, "peer": build_peer}
    net = (builders | {"authors": partial(build_authors_network, arguments.authors)})[source](case.model)
    randomize_zero_weights(net)
    images = case.make_images().contiguous(memory_format=layout)
    net.to(images.device).to(memory_format=layout)
    if case.task == "training":
        return _build_training_step(case, net, images), case
    net, images = net.eval().to(AUTOCAST_DTYPES[precision]), images.to(AUTOCAST_DTYPES[precision])
    return partial(torch.no_grad()(compile_frozen(net, images.device) if case.compile else net), images), case


def _list_models(contender: str, arguments: argparse.Namespace) -> list[str]:
    source = contender.partition("-")[0]
    variants = [name for name in arguments.variants if source != "authors" or name in AUTHORS_NETWORKS]
    names = [f"{variant}_{arguments.parent}".removeprefix("plain_") for variant in variants]
    return [arguments.parent] if source == "timm" else names


def _time_calls(step: Step, call_count: int) -> float:
    """Return the mean seconds of `call_count` calls of `step`."""
    start = timer()  # Synchronizes the accelerator.
    for _ in range(call_count):
        step()
    return (timer() - start) / call_count


def main() -> None:
    """Parse the command line, and print one JSON line for each contender and model."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=("inference", "training"), default="inference")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[1:-1])
    parser.add_argument("--parent", default="resnet50")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--precision", choices=AUTOCAST_DTYPES, help="by default, the device's fastest")
    parser.add_argument("--rounds", type=int, default=5, help="the number of turns of each case")
    parser.add_argument("--seconds", type=float, default=0.4, help="the minimum length of a turn")
    parser.add_argument("--calibration", help="a directory of images, for zoo-int8")
    parser.add_argument("--authors", type=Path, help="a directory with clones of attention-module, triplet-attention")
    parser.add_argument("--only", nargs="+", default=["timm", "zoo", "peer"], help="the contenders")
    arguments = parser.parse_args()
    hardware.reuse_freed_memory()  # For every contender, as the zoo's commands do.
    torch.backends.cudnn.benchmark = True
    device = hardware.select_device()
    precision = arguments.precision or get_default_precision(device, arguments.task)
    steps, rows = {}, {}
    for contender in arguments.only:
        for model in _list_models(contender, arguments):
            start = time.perf_counter()
            case = BenchmarkCase(model, arguments.task, precision, arguments.batch_size, arguments.image_size)
            step, case = _build_step(contender, case, arguments)
            _time_calls(step, 1 if (device.type, case.task) == ("cpu", "training") else 4)
            rows[contender, model] = case, round(time.perf_counter() - start)
            steps[contender, model] = step
    latencies: dict[tuple[str, str], list[float]] = {key: [] for key in steps}
    for _ in range(arguments.rounds + 1):  # The first round calibrates the number of calls in a turn.
        for key, times in latencies.items():
            times.append(_time_calls(steps[key], max(round(arguments.seconds / times[0]), 1) if times else 1))
    for (contender, model), (case, preparation_seconds) in rows.items():
        times = latencies[contender, model][1:]
        ratios = {
            other: round(median(a / b for a, b in zip(other_times[1:], times, strict=True)), 2)
            for (other, other_model), other_times in latencies.items()
            if other != contender and not other.startswith("zoo") and (other_model == model or other.startswith("timm"))
        }
        row = {"contender": contender, "model": model, "precision": case.precision, "batch_size": case.batch_size}
        row |= {"images_per_second": round(case.batch_size / median(times), 1), "speed_over": ratios}
        print(json.dumps(row | {"seconds_to_prepare": preparation_seconds}))


if __name__ == "__main__":
    main()
