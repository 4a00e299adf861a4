"""Fits a trained model's probability calibration and decision thresholds on its validation split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from zoo.data.datamodule import ImageData
from zoo.data.scan import get_image_keys
from zoo.evaluation.inference import EvaluationResult
from zoo.tasks import Task
from zoo.tasks.calibration import Calibration
from zoo.tasks.classification import DEFAULT_THRESHOLD, Classification
from zoo.tasks.multiclass import IMBALANCE_RATIO
from zoo.tasks.positive_class import find_positive_class
from zoo.tasks.thresholds import MIN_IMAGES_FOR_THRESHOLD
from zoo.utils.console import log
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.weights.head_rescaling import rescale_head
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights

SplitResults = dict[str, EvaluationResult]


@dataclass(frozen=True)
class Calibrator:
    """The calibration step at the end of a run.

    Attributes:
        data: The run's data module.
        calibrate: Whether to calibrate the probabilities. Thresholds are fitted in either case.
        recall: The recall that the thresholds must reach, or None to maximize F1.
        positive: The positive class of a binary task, or None to infer it.
    """

    data: ImageData
    calibrate: bool
    recall: float | None
    positive: str | None

    def validate_options(self, task: Task) -> None:
        """Raise `ZooError` if `recall` or `positive` does not apply to `task` and the data. Call it before training."""
        has_thresholds = isinstance(task, Classification) and task.has_thresholds
        if self.recall is not None and not has_thresholds:
            raise ZooError(
                f"recall={self.recall} sets the threshold of tags or of one of two classes, but the data has "
                f"{len(task.labels)} {task.noun}. Pass --task multi to treat each class as a tag."
            )
        if self.recall is not None and not self.data.validated.images.get("val"):
            raise ZooError(f"recall={self.recall} needs validation images to fit a threshold, but there are none.")
        if self.positive not in (None, *(task.labels if has_thresholds and task.name == "single" else ())):
            labels = format_truncated_list(task.labels)
            raise ZooError(f"positive={self.positive!r} must name one of two classes. The data has {labels}.")
        if (
            self.recall is not None
            and task.name == "single"
            and not (self.positive or find_positive_class(task.labels))
        ):
            first, second = task.labels
            raise ZooError(
                f"recall={self.recall} could apply to {first!r} or to {second!r}: the names do not show which class "
                f"must be detected. Pass --positive={first!r} or --positive={second!r}."
            )

    def calibrate_model(
        self, spec: ModelSpec, weights: Weights, results: SplitResults
    ) -> tuple[ModelSpec, Weights, SplitResults]:
        """Return `spec`, `weights` and `results` with the calibration folded into the head and thresholds set.

        The logits in `results` are rescaled to match, without running the model again.
        """
        task, val = spec.task, results.get("val")
        if not isinstance(task, Classification) or (val and not task.is_finite(val.columns)):
            return spec, weights, results
        sampling_weights = torch.from_numpy(self.data.compute_sampling_weights())
        initial = Calibration.from_targets(task, self.data.encode_targets(task), sampling_weights)
        calibration = spec.calibration if spec.calibration and spec.calibration.is_applied else None
        if self.calibrate and spec.forward_of:
            log.warning("%s overrides forward, so it is not calibrated.", spec.forward_of)
        elif self.calibrate and not calibration and (val or self.data.balance):
            calibration = initial.fit_logits(task, val.columns) if val else initial
            weights = rescale_head(spec, weights, [calibration.scale] * len(calibration.shift), calibration.shift)
            results = {k: replace(v, columns=calibration.apply_to(task, v.columns)) for k, v in results.items()}
        if val:
            record = replace(spec.trained_on, calibrating=get_image_keys(self.data.validated.images["val"]))
            thresholds = dict.fromkeys(self._select_threshold_labels(task), DEFAULT_THRESHOLD)
            if thresholds:
                identity = replace(initial, shift=(0.0,) * len(task.labels), is_applied=False)
                calibration, task = (
                    replace(calibration or identity, recall=self.recall),
                    replace(task, thresholds=thresholds),
                )
                thresholds = calibration.fit_thresholds(task, results["val"].columns)
                calibration = calibration.record_thresholds(thresholds)
                self._warn_few_positives(task, val)
            spec = replace(spec, trained_on=record, thresholds=thresholds)
        spec = replace(spec, calibration=calibration)
        results = {name: replace(result, spec=spec) for name, result in results.items()}
        if val:
            results["val"] = results["val"].cross_fit({sample.name for sample in val.samples})
        return spec, weights, results

    def _select_threshold_labels(self, task: Classification) -> Sequence[str]:
        """Return all tags, or the positive one of two classes.

        Without a positive class, the more probable class decides. Only a rare class still gets a threshold, since
        it might never be the more probable one.
        """
        if not task.has_thresholds or task.has_independent_labels:
            return task.labels if task.has_thresholds else ()
        if positive := self.positive or find_positive_class(task.labels):
            log.info("The positive class is %r.", positive)
            return [positive]
        counts = self.data.encode_targets(task).bincount(minlength=2)
        if counts.max() <= IMBALANCE_RATIO * counts.min():
            return ()
        rare_class = task.labels[int(counts.argmin())]
        log.warning("The threshold maximizes the F1 of the rare class %r. --positive selects the class.", rare_class)
        return [rare_class]

    def _warn_few_positives(self, task: Classification, val: EvaluationResult) -> None:
        rows = task.evaluate_thresholds(val.columns)
        labels = [label for label in task.thresholds if rows[label]["samples"] < MIN_IMAGES_FOR_THRESHOLD]
        if labels and self.recall is not None:
            log.warning(
                f"Fewer than {MIN_IMAGES_FOR_THRESHOLD} validation images have {format_truncated_list(labels)}, "
                f"so new images may not reach recall={self.recall}."
            )
