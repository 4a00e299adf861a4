"""`zoo.benchmark`: latency, throughput and peak memory of inference and training."""

import logging
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from statistics import median
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from zoo.attention.ops import BackendName, check_backend, list_backends, use_backend
from zoo.classifier.model import Classifier, load
from zoo.deploy.optimize import Precision, optimize
from zoo.deploy.verification import make_probe_batch
from zoo.experiments.backend_check import compare_with_reference
from zoo.training import config_file, strategies
from zoo.training.callbacks.gradient_projection import GradientProjection, compute_mean_inputs
from zoo.training.callbacks.seeding import StepSeeding
from zoo.training.config import Config
from zoo.training.cuda_graphs.callback import CudaGraphs
from zoo.training.linear_probe import FeatureExtractor
from zoo.training.trainer_factory import build_trainer
from zoo.utils import hardware
from zoo.utils.config_utils import apply_overrides
from zoo.utils.errors import ZooError
from zoo.utils.global_state import suppress_logs
from zoo.weights.resolver import is_model_name

# Its import logs "No CUDA runtime is found" on a machine that has the CUDA toolkit and no GPU.
with suppress_logs(["torch.utils.cpp_extension"], level=logging.ERROR):
    from torch.utils.benchmark import Timer, timer

BenchmarkTask = Literal["inference", "training"]
PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
"""Lightning's name for each training precision."""
AUTOCAST_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WARMUP_STEPS, _MIN_INTERVALS, _GPU_INTERVAL_STEPS = 4, 3, 10
_CHECK_BATCH_SIZE, _CPU_CHECK_IMAGE_SIZE = 4, 64
_IGNORED_WARNINGS = (".*LeafSpec", "GPU available but not used", "You defined a `validation_step`")


@dataclass(frozen=True)
class BenchmarkCase:
    """One configuration to measure. Each field is one value of the corresponding argument of `benchmark`."""

    model: str
    task: BenchmarkTask
    precision: Any
    batch_size: int
    image_size: int
    compile: bool = False
    calibration: str | None = None
    device: str | None = None
    attention_backend: BackendName = "auto"
    cuda_graphs: bool = False

    def make_images(self, channels: int = 3) -> Tensor:
        """Return a synthetic channels-last batch on the case's device."""
        image = make_probe_batch(channels, self.image_size, self.image_size, 1)
        batch = image + 0.1 * torch.randn(self.batch_size, *image.shape[1:])
        return batch.to(hardware.select_device(self.device), memory_format=torch.channels_last)

    def load_model(self) -> tuple[Classifier, Tensor]:
        """Return the model and a batch for it, on the case's device.

        A model name gets random weights, since their values do not affect the time and need no download.
        """
        torch.manual_seed(0)
        model = load(self.model, not is_model_name(self.model), image_size=self.image_size)
        if self.task == "training" and not model.labels:
            model = load(self.model, not is_model_name(self.model), image_size=self.image_size, num_classes=1000)
        randomize_zero_weights(model)
        images = self.make_images(len(model.transform.mean))
        return model.to(images.device), images

    def build_config(self) -> Config:
        """Return the config of `zoo finetune` for this case. Raise `ZooError` if its device does not support it."""
        config = config_file.read_config(config_file.RECIPE_DIRECTORY / "finetune.yaml")
        device = hardware.select_device(self.device)
        check_backend(self.attention_backend, device)
        trainer = {"precision": PRECISIONS[self.precision], "max_epochs": 1, "limit_val_batches": 0}
        trainer |= {"devices": [device.index or 0] if device.type == "cuda" else 1, "accelerator": device.type}
        settings = {"compile": self.compile, "backend": self.attention_backend, "cuda_graphs": self.cuda_graphs}
        config = config_file.fill_trainer_defaults(apply_overrides(config, settings | {"trainer": trainer}))
        return strategies.resolve_hardware_settings(config, device)

    def build_result(self, backend: str, latency: float) -> dict[str, Any]:
        """Return the output row for a `latency` in seconds, with the peak memory of this process so far."""
        device = hardware.select_device(self.device)
        omitted = ("compile", "calibration", *(("attention_backend", "cuda_graphs") * (self.task == "inference")))
        return {name: value for name, value in asdict(self).items() if name not in omitted} | {
            "backend": backend,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "threads": torch.get_num_threads(),
            "milliseconds": round(1000 * latency, 2),
            "images_per_second": round(self.batch_size / latency, 1),
            "peak_megabytes": _get_peak_megabytes(device),
        }


def benchmark(
    models: Sequence[str] = ("resnet50", "dca_se_resnet50"),
    tasks: Sequence[BenchmarkTask] = ("inference", "training"),
    batch_sizes: Sequence[int] | None = None,
    image_size: int = 224,
    precision: Precision | None = None,
    calibration: str | None = None,
    compile: bool = False,
    seconds: float = 3.0,
    device: str | None = None,
    backends: Sequence[BackendName] | None = None,
    cuda_graphs: bool | None = None,
) -> Iterator[dict[str, Any]]:
    """Measure speed and peak memory, and check the attention backends. Each case runs in a separate process.

    In a script, call it under `if __name__ == "__main__":`.

    Args:
        models: Model names, saved model directories or Hub repositories.
        tasks: inference times `zoo.optimize`. training times one step of `zoo finetune`, without data loading.
        batch_sizes: Defaults to 1 and 16 on a CPU, 1 and 256 on a GPU. Training uses at least 2.
        image_size: The side length of the square input.
        precision: Defaults to the fastest one on the device.
        calibration: A directory of images for int8 calibration.
        compile: Compile the network for training, as a long run does.
        seconds: The minimum measurement time for each case.
        device: cpu, cuda, cuda:1 or mps. Defaults to the best available device.
        backends: The attention backends to train with. Defaults to all of the device's, except the reference.
        cuda_graphs: Whether to train with CUDA graphs. By default, a GPU is measured without and with them.

    Yields:
        For each case, its settings and `backend`, `threads`, `milliseconds` (the median per batch),
        `images_per_second` and `peak_megabytes` (None on Windows without CUDA). An uncompiled training case on a CPU
        or CUDA also has `matches_reference`, and `error`: the largest relative error of its logits, gradients and
        running statistics in float32, against the unfused network in float64.

    Raises:
        ZooError: `precision` is int8 and `tasks` includes training, a batch size is below 1, or the device lacks a
            backend or CUDA graphs; or, after the last case, a backend does not match the reference.
    """
    root_device = hardware.select_device(device)
    if precision == "int8" and "training" in tasks:
        raise ZooError("precision=int8 supports only inference. Add --tasks inference.")
    if batch_sizes and min(batch_sizes) < 1:
        raise ZooError(f"batch_sizes must be 1 or more, not {min(batch_sizes)}.")
    usable: list[Any] = list_backends(root_device)
    # A compiled network always traces the reference backend.
    backends = ["reference"] if compile else backends or [name for name in usable if name != "reference"] or usable
    graph_modes = (False, True)[: 1 + (root_device.type == "cuda")] if cuda_graphs is None else (cuda_graphs,)
    cases = []
    for task, size, model in product(tasks, batch_sizes or (1, 16 if root_device.type == "cpu" else 256), models):
        case_precision = precision or get_default_precision(root_device, task)
        case = BenchmarkCase(model, task, case_precision, size, image_size, compile, calibration, device)
        if task == "inference":
            cases.append(case)
            continue
        for backend, use_graphs in product(backends, graph_modes):
            name = usable[0] if backend == "auto" else backend
            cases.append(replace(case, batch_size=max(size, 2), attention_backend=name, cuda_graphs=use_graphs))
            cases[-1].build_config()
    mismatches = []
    for case in cases:
        yield (result := run_in_subprocess(_measure_case, case, seconds))
        if result.get("matches_reference") is False:
            mismatches.append(f"{case.model} with backend={case.attention_backend}, cuda_graphs={case.cuda_graphs}")
    if mismatches:
        raise ZooError(f"Do not train with these settings, which differ from the reference: {'; '.join(mismatches)}.")


def get_default_precision(device: torch.device, task: BenchmarkTask) -> str:
    """Return the key of `PRECISIONS` that is fastest for `task` on `device`. `zoo.optimize` has no fp16."""
    name = next(name for name, value in PRECISIONS.items() if value == hardware.get_training_precision(device))
    return "fp32" if (task, name) == ("inference", "fp16") else name


def _measure_case(case: BenchmarkCase, seconds: float) -> dict[str, Any]:
    if (device := hardware.select_device(case.device)).index is not None:
        torch.accelerator.set_device_index(device)
    hardware.reuse_freed_memory()  # As the zoo's commands do.
    model, images = case.load_model()
    if case.task == "inference":
        network = optimize(model, case.precision, case.calibration)
        return case.build_result(network.backend, measure_latency(partial(network, images), seconds))
    latency = measure_training_latency(model, images, case, seconds)
    result = case.build_result("inductor" if case.compile else "eager", latency)
    if case.compile or device.type == "mps":  # A compiled network uses no backend, and MPS has no float64.
        return result
    image_size = min(case.image_size, _CPU_CHECK_IMAGE_SIZE) if device.type == "cpu" else case.image_size
    model, images = replace(case, batch_size=_CHECK_BATCH_SIZE, image_size=image_size).load_model()
    net, dtype = model.net.to(memory_format=hardware.get_memory_format(device)), AUTOCAST_DTYPES[case.precision]
    return result | compare_with_reference(net, images, case.attention_backend, dtype, case.cuda_graphs)


def measure_latency(step: Callable[[], object], seconds: float) -> float:
    """Return the median time of `step` in seconds, after warm-up calls for compilation and memory allocation."""
    step_timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
    step_timer.timeit(_WARMUP_STEPS)
    return step_timer.blocked_autorange(min_run_time=seconds).median


def measure_training_latency(model: Classifier, images: Tensor, case: BenchmarkCase, seconds: float) -> float:
    """Train `model` on `images` for at least `seconds`, and return the median time of a step in seconds.

    The step is the one that `zoo finetune` takes on a pretrained model: `training_step` on uint8 images in the run's
    Trainer, with the recipe's optimizer, frozen BatchNorm and gradient projection. The Trainer drives the loop, so
    the time is taken between its requests for batches. On a GPU that is done only after several steps, because
    reading the clock stops the host from running ahead.
    """
    config, device = case.build_config(), images.device
    model.recipe, model.spec = config.recipe, replace(model.spec, provenance="pretrained")
    pixels = (64 * images + 128).clamp(0, 255).to(torch.uint8)
    targets = images.new_zeros(len(images), 1 if model.task == "single" else len(model.labels))
    durations: list[float] = []

    def generate_batches() -> Iterator[tuple[Tensor, Tensor]]:
        yield from [(pixels, targets)] * _WARMUP_STEPS
        step_count = 1 if device.type == "cpu" else _GPU_INTERVAL_STEPS
        while len(durations) < _MIN_INTERVALS or sum(durations) * step_count < seconds:
            start = timer()  # Synchronizes the accelerator.
            yield from [(pixels, targets)] * step_count
            durations.append((timer() - start) / step_count)

    mean_inputs = compute_mean_inputs(FeatureExtractor(model, device, config.trainer["precision"]), pixels[:32])
    callbacks: list[Callback] = [GradientProjection(model, mean_inputs), StepSeeding(config.seed)]
    callbacks += [CudaGraphs()] if config.cuda_graphs else []
    strategies.configure_execution(model, config, device)
    with suppress_logs(["lightning.pytorch", "lightning.fabric"], _IGNORED_WARNINGS), use_backend(config.backend):
        trainer: Any = build_trainer(config, device)
        trainer.callbacks += callbacks
        trainer.fit(model, generate_batches())
    return median(durations)


def _get_peak_megabytes(device: torch.device) -> int | None:
    """Return the peak allocated memory on a CUDA `device`, or else the peak resident set size of this process."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated() / 2**20)
    if sys.platform == "win32":
        return None
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)` from a new process, which has its own peak memory and allocator settings.

    The process is forked from a server that holds no tensors, because a spawned child inherits its parent's peak.
    """
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def randomize_zero_weights(net: nn.Module) -> None:
    """Randomize the all-zero parameters of `net`, whose layers a compiler could otherwise eliminate."""
    generator = torch.Generator().manual_seed(0)
    for parameter in net.parameters():
        if not parameter.any():
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
