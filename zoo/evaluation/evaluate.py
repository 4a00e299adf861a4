"""`zoo.evaluate`: compute a model's metrics on labeled images."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy

from zoo.attention.registered import get_registered_blocks
from zoo.classifier.model import Classifier, load_on_device
from zoo.data.samples import DatasetIndex, SourceOptions
from zoo.data.sources import index_source
from zoo.data.splits import warn_unreadable
from zoo.deploy.exported import ExportedModel, check_file_options, is_exported_file, load_exported
from zoo.deploy.metadata import find_record
from zoo.deploy.optimize import Precision, build_inference_network
from zoo.deploy.verification import make_frozen_copy
from zoo.evaluation.inference import evaluate_samples
from zoo.evaluation.report import write_report
from zoo.evaluation.split_selection import select_split
from zoo.utils import cluster, distributed, hardware, launcher
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.utils.global_state import divide_cores, preserve_global_state, suppress_logs
from zoo.utils.overwrite_check import HTML_REPORT, check_overwrite
from zoo.utils.pickling import materialize_iterators
from zoo.utils.signatures import accept_fields

Metrics = dict[str, Any]


@preserve_global_state()
@accept_fields(SourceOptions)
def evaluate(
    data: Any,
    model: PathLike | Classifier | ExportedModel,
    split: str | None = None,
    devices: int = 1,
    report: PathLike | None = None,
    *,
    precision: Precision | None = None,
    calibration: PathLike | None = None,
    device: str | None = None,
    **source_options: Any,
) -> Metrics:
    """Evaluate a model on labeled images, excluding those that it was trained on and their near-duplicates.

    Args:
        data: Any source that `zoo.ImageData` accepts. Classes are matched by name or WordNet ID.
        model: A model name, a saved model directory, a Hub repository, an exported .onnx or .xml file or,
            in Python, a loaded model.
        split: val or test; or train or all, which include training images. Defaults to val, then
            test, then all images that the model was not trained on.
        devices: The number of GPUs or CPU processes to use.
        report: The path of an HTML report to write.
        precision: Run the model through zoo.optimize, in this precision.
        calibration: A directory of representative images for int8 calibration.
        device: cpu, cuda, cuda:1 or mps. Defaults to the best available device.

    Returns:
        The task's metrics (None where undefined), and `split`, `samples`, `interval` (the 95%
        confidence interval of the primary metric), `per_class` or `per_column`, `set_aside` (the
        number of excluded training images), `unreadable`, `failure` (a reason, or None), and
        `inconclusive` (whether the images are too few to distinguish the model from chance).

    Raises:
        ZooError: The model has no head, the labels do not match the model, the split is missing or
            contains only training images, those cannot be identified for an exported file, no image is
            readable, or `report` is an unrelated file.
    """
    report_path = None if report is None else Path(report).expanduser()
    if report_path:
        check_overwrite(report_path, HTML_REPORT)
    options, data = SourceOptions(**source_options), data if devices == 1 else materialize_iterators(data)

    # A runtime's session cannot be pickled for other ranks.
    source: Any = model.path if isinstance(model, ExportedModel) and devices != 1 else model
    if is_file := isinstance(source, ExportedModel) or is_exported_file(source):
        check_file_options(device, precision=precision, calibration=calibration)

    def evaluate_rank(rank_device: torch.device) -> Metrics:
        classifier: Any = source
        if not isinstance(source, ExportedModel):
            classifier = load_exported(source) if is_file else load_on_device(source, rank_device)
        record, network = find_record(classifier.metadata) if is_file else classifier.spec.trained_on, None
        index = _index_dataset(classifier, data, options, record.group_column if record else None)
        split_name, samples, excluded_count, fit_names = select_split(index.splits, split, record)
        if precision or calibration:
            frozen = make_frozen_copy(classifier)._replace(detector=None)
            network = build_inference_network(frozen, rank_device, precision, calibration)
        result = evaluate_samples(classifier, index, samples, excluded_count, network).cross_fit(fit_names)
        warn_unreadable(result.unreadable)
        if result.metrics["failure"]:
            log.warning("This model has failed on these images: %s.", result.metrics["failure"])
        if report_path and distributed.get_rank() == 0:
            write_report(report_path, classifier.attention, classifier.spec, {split_name: result})
        return {"split": split_name, **result.metrics}

    root_device = hardware.select_device("cpu" if is_file else device)
    return evaluate_rank(root_device) if devices == 1 else _launch_ranks(evaluate_rank, root_device, devices)


def _index_dataset(
    model: Classifier | ExportedModel, data: Any, options: SourceOptions, group_column: str | None
) -> DatasetIndex:
    """Index `data`, defaulting to the model's task, to `group_column` and, for regression, its target columns."""
    if not model.labels:
        raise ZooError("This model has no head, so it cannot be evaluated. Fine-tune it first.")
    if model.task == "single" and options.task is None:
        # Inferred first: any column can be read as classes, which would hide labels of another task.
        with suppress(ZooError):
            return index_source(data, options, group_column)
    options = replace(options, task=options.task or model.task)  # type: ignore[arg-type]
    if model.task == "regression" and options.label_column is None:
        with suppress(ZooError):  # The data has no columns with these names.
            return index_source(data, replace(options, label_column=",".join(model.labels)), group_column)
    return index_source(data, options, group_column)


def _launch_ranks(function: Callable[[torch.device], Metrics], device: torch.device, world_size: int) -> Metrics:
    """Call `function` on `world_size` ranks, and return its result."""
    hardware.check_device_count(world_size, device)
    cluster.check_rank_count(world_size, 1)
    if not (launcher.can_rerun_script() or cluster.detect_launch()):
        run_rank = partial(_launch_ranks, function, device, world_size)
        return launcher.run_on_new_ranks(run_rank, world_size, get_registered_blocks())
    with suppress_logs(["lightning.fabric", "lightning.pytorch"], [cluster.SRUN_WARNING]), divide_cores():
        strategy = DDPStrategy(process_group_backend=cluster.select_backend(device))
        plugins: Any = cluster.select_environments()
        fabric = Fabric(accelerator=device.type, strategy=strategy, devices=world_size, plugins=plugins)
        fabric.launch()
    return function(fabric.device)
