"""Callback that evaluates and calibrates the best model, fits its detector, and writes metrics.json and report.html."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from zoo.classifier.model import Classifier
from zoo.data.datamodule import ImageData
from zoo.data.scan import get_grouped_samples
from zoo.evaluation.cross_validation import CrossValidation, save_fold
from zoo.evaluation.inference import EvaluationResult, evaluate_samples
from zoo.evaluation.report import write_report
from zoo.tasks.metrics import METRIC_SPECS
from zoo.training.callbacks.best_model import BestModelCallback
from zoo.training.config import Config
from zoo.training.ood_fitting import DetectorFitter
from zoo.training.run_directory import CHECKPOINT_FILE, METRICS_FILE, OUT_OF_FOLD_FILE, REPORT_FILE
from zoo.utils import distributed, files
from zoo.utils.console import log
from zoo.utils.private_api import unwrap_compiled
from zoo.weights.importers.convert import import_checkpoint
from zoo.weights.serialization import read_model, save_model
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights, gather_weights, to_classifier_keys


def restore_weights(model: Classifier, spec: ModelSpec, weights: Weights) -> Classifier:
    """Load `spec` and `weights` into a trained `model`, and return it uncompiled, in float32 eval mode on the CPU."""
    model.net = unwrap_compiled(model.net)
    model.zero_grad()
    model.cpu().float().net.to(memory_format=torch.contiguous_format)
    model.load_state_dict(to_classifier_keys(weights))
    model.spec = spec
    return model.eval()


def _defer_to_test_split(results: dict[str, EvaluationResult]) -> None:
    """Mark a validation failure as inconclusive if a larger test split shows that the model is better than chance."""
    val, test = results.get("val"), results.get("test")
    if not (val and test and len(test.samples) > len(val.samples) and val.spec.task.is_finite(val.columns)):
        return
    if val.metrics["failure"] and not (test.metrics["failure"] or test.metrics["inconclusive"]):
        val.metrics.update(failure=None, inconclusive=True)


def _log_final_metrics(trainer: Trainer, results: dict[str, EvaluationResult]) -> None:
    """Log the saved model's metrics, under names such as `final_val_top1` that leave the learning curves intact."""
    metrics = {
        f"final_{split}_{name}": value
        for split, result in results.items()
        for name in (*result.spec.task.metric_names, "loss")
        if (value := result.metrics.get(name)) is not None
    }
    for logger in trainer.loggers if metrics else ():
        logger.log_metrics(metrics, trainer.global_step)
        logger.save()


class FinalEvaluation(Callback):
    """Evaluate the best model as `zoo evaluate` does, calibrate it, and write it with its metrics and report.

    As a callback it runs in the training processes, so a notebook's parent process never initializes CUDA.

    Args:
        model: The model, or under FSDP an unsharded copy of it.
        data: The run's data module.
        config: The resolved config.
        directory: The run's work directory.
        fold_paths: The prediction files of this run's cross-validation folds.
        fold_output_path: If this run is itself a fold, the file for its predictions. It then writes no report.

    Attributes:
        best_model: The callback that selects the model, which must be attached to the same Trainer.
    """

    def __init__(
        self,
        model: Classifier,
        data: ImageData,
        config: Config,
        directory: Path,
        fold_paths: Sequence[Path],
        fold_output_path: Path | None,
    ) -> None:
        self.model, self.data, self.directory = model, data, directory
        self.fold_paths, self.fold_output_path = fold_paths, fold_output_path
        self.calibrator = config.build_calibrator(data)
        metric, show_progress = model.spec.task.primary_metric, config.trainer["enable_progress_bar"] is None
        self.best_model = BestModelCallback(directory, metric, config.monitor or metric, show_progress)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        distributed.wait_for_ranks()
        has_best, validated = self.best_model.best is not None, self.data.validated
        spec, weights = read_model(self.directory) if has_best else import_checkpoint(self.directory / CHECKPOINT_FILE)
        spec = replace(spec, trained_on=pl_module.spec.trained_on, metrics={}, detector=None)
        model = restore_weights(self.model, spec, weights).to(trainer.strategy.root_device)
        # A fold's model is discarded, and a custom `forward` need not use the features of `net`.
        fitter = None if self.fold_output_path or spec.forward_of else DetectorFitter(model, self.data)
        networks = {"val": fitter.compute_outputs if fitter else None, "test": None}
        results = {
            split: evaluate_samples(model, self.data.index, samples, len(validated.excluded.get(split, ())), network)
            for split, network in networks.items()
            if (samples := get_grouped_samples(validated.images.get(split, [])))
        }
        if fitter:
            fitter.gather_distances()
        model.cpu()
        distributed.wait_for_ranks()  # Every rank must read the directory before rank 0 rewrites it.

        def finish_model() -> None:
            calibrated_spec, weights, calibrated = self.calibrator.calibrate_model(spec, gather_weights(model), results)
            calibrated_spec = fitter.bind_detector(calibrated_spec, weights) if fitter else calibrated_spec
            self._write_outputs(calibrated_spec, weights, calibrated)
            _log_final_metrics(trainer, calibrated)

        distributed.run_on_rank_zero(finish_model)

    def _write_outputs(self, spec: ModelSpec, weights: Weights, results: dict[str, EvaluationResult]) -> None:
        _defer_to_test_split(results)
        metrics = {split: result.metrics for split, result in results.items()}
        summaries = {split: {key: metrics[split][key] for key in spec.task.summary_keys} for split in metrics}
        save_model(self.directory, spec, weights, summaries)
        if self.fold_output_path:
            return save_fold(self.fold_output_path, results["val"])
        if metrics and all(values["inconclusive"] for values in metrics.values()):
            log.info("The evaluation images are too few to show that the model is better than chance.")
        validated, folds = self.data.validated, None
        if self.fold_paths:
            folds = CrossValidation.from_files(self.fold_paths, spec, list(chain(*self.data.source_splits.values())))
            folds.write_csv(self.directory / OUT_OF_FOLD_FILE)
        best, history, monitor = self.best_model.best, self.best_model.history, self.best_model.monitor
        path, selection = self.directory / REPORT_FILE, self._describe_selection(spec, "val" in results)
        best_epoch = best["epoch"] if best else None
        write_report(
            path, self.model.attention, spec, results, selection, history, monitor, validated, folds, best_epoch
        )
        val_metrics = metrics.get(
            "val", {spec.task.primary_metric: None, "samples": 0, "failure": None, "inconclusive": True}
        )
        run_metrics = val_metrics | {
            "unreadable": validated.unreadable | val_metrics.get("unreadable", {}),
            "duplicates_across_splits": validated.leaks,
            "duplicates_across_classes": validated.conflicts,
            "train_samples": len(validated.images["train"]),
            "monitor": monitor,
            "best_epoch": best_epoch,
            "history": history,
            "test": metrics.get("test"),
            "folds": folds and folds.metrics,
        }
        files.write_atomic(self.directory / METRICS_FILE, files.format_json(run_metrics))

    def _describe_selection(self, spec: ModelSpec, has_validation: bool) -> str:
        """Return the report's note on what was selected or fitted on the validation split."""
        best, title = self.best_model.best, METRIC_SPECS[self.best_model.monitor].title
        note = "The model is from the last epoch; no split selected it."
        if best:
            note = f"The model is from epoch {best['epoch']}, which had the best validation {title}."
        if spec.calibration and has_validation:
            note += (
                " Validation metrics are cross-fitted: no image is scored with a calibration or threshold fitted on it."
            )
        if spec.calibration and spec.calibration.is_applied and self.data.balance:
            note += " The learning curves precede the correction for balanced sampling, which the saved model has."
        return note
