"""Selection by validation: whether and how the teacher is fitted, and whether it beats the student alone."""

import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zoo.classifier.model import Classifier
from zoo.data.datamodule import ImageData
from zoo.data.remote.streaming import preload_samples
from zoo.tasks.metrics import METRIC_SPECS
from zoo.training import config_file
from zoo.training.config import Config
from zoo.training.distillation.probe import compute_score, fit_probe
from zoo.training.distillation.teacher import Teacher, TeacherOutputs, adapt_preprocessing, find_output_indices
from zoo.training.linear_probe import sample_stratified
from zoo.utils import distributed
from zoo.utils.config_utils import apply_overrides
from zoo.utils.console import log
from zoo.utils.errors import ZooError

MIN_VAL_COUNT = 30
"""With fewer validation images, a difference of one image is noise."""
BASELINE_DIRECTORY, _TEACHER_DIRECTORY = "baseline", "teacher"
_MAX_PROBE_COUNT = 512
_FINETUNE_LABELS_PER_OUTPUT, _FINETUNE_MIN_LABELS = 20, 100


@dataclass
class Comparison:
    """Compares a model that has a teacher's knowledge with one that does not.

    Attributes:
        val_count: The number of validation images.
        is_probe_better: Whether a leave-one-out probe on the teacher's features scores at least as well as one on the
            student's. It is tested on all training images, and decides what validation cannot.
        allows_noise: Whether the probes also decide a difference of one image in a small split, and not only a tie.
    """

    val_count: int
    is_probe_better: bool = True
    allows_noise: bool = True

    def is_better(self, metric: str, score: float | None, baseline_score: float | None) -> bool:
        """Return whether the validation `score` is better than `baseline_score`. Either is None if undefined."""
        if score is None or baseline_score is None:
            return self.is_probe_better
        spec = METRIC_SPECS[metric]
        full_scale = 100 if spec.unit else float(metric == "r2")
        tolerance = 1.01 * full_scale / self.val_count if self.allows_noise and self.val_count < MIN_VAL_COUNT else 0
        difference = spec.sign * (score - baseline_score)
        return self.is_probe_better if abs(difference) <= tolerance else difference > 0


class TeacherSelector:
    """Fits the teacher to the labels, and trains the student alone as a baseline. All ranks must call each method.

    Args:
        config: The run's resolved config.
        data: The run's data module.
        student: Runs the student, after it was adapted to the data.
        directory: The parent directory of the nested runs.
        run: Trains a nested run on the same split, and returns its model.

    Attributes:
        metric: The metric that the teacher is scored by, which does not depend on calibration.
        teacher: The fitted teacher.
        method: How it was fitted: "none", "probe" or "finetune".
        score: Its validation score.
        results: Its outputs for the labeled training images.
    """

    teacher: Teacher
    method: str
    score: float | None
    results: TeacherOutputs

    def __init__(
        self, config: Config, data: ImageData, student: Teacher, directory: Path, run: Callable[[Config], Classifier]
    ) -> None:
        self.config, self.data, self.student, self.directory, self.run = config, data, student, directory, run
        self.task, self.splits = student.model.spec.task, data.validated.splits
        self.metric = self.task.choose_monitor([sample.label for sample in self.splits["train"]])
        self.comparison = Comparison(len(self.splits.get("val", ())))

    def wrap_teacher(self, model: Classifier) -> Teacher:
        """Return a `Teacher` for `model`, or if that lacks the student's labels, for a copy adapted to the images."""
        if (indices := find_output_indices(model, self.student.model)) is None:
            model = model.copy()
            preprocessing = adapt_preprocessing(model, self.student.model.transform)
            model.adapt_to_data(self.data, self.task.labels, preprocessing)
        teacher = Teacher(model, self.student.device, self.config.trainer["precision"])
        teacher.head = indices or ()
        return teacher

    def fit_teacher(self, teacher: Teacher) -> None:
        """Give `teacher` a probe unless it has a head, score it, and compare its features with the student's."""
        self.teacher, self.method = teacher, "none" if teacher.head else "probe"
        self.results, targets = teacher.run_on_samples(self.splits["train"]), self.data.encode_targets(self.task)
        if not teacher.head:
            teacher.head = distributed.run_on_rank_zero(lambda: fit_probe(self.task, self.results.features, targets))
        self.score = None
        if samples := self.splits.get("val"):
            outputs = teacher.predict_outputs(teacher.run_on_samples(samples))
            score = compute_score(self.task, self.metric, outputs, self.data.encode_targets(self.task, samples))
            self.score = METRIC_SPECS[self.metric].round_value(score)
        if self.comparison.val_count < MIN_VAL_COUNT:
            rows = sample_stratified(self.task, self.data.validated.images["train"], _MAX_PROBE_COUNT)
            student_results = self.student.run_on_samples(preload_samples([self.splits["train"][i] for i in rows]))
            probes = (fit_probe(self.task, x, targets[rows]) for x in (self.results.features[rows], student_results[1]))
            scores = (compute_score(self.task, self.metric, p.held_out_outputs, targets[rows]) for p in probes)
            self.comparison.is_probe_better = distributed.run_on_rank_zero(lambda: not next(scores) < next(scores))

    def train_baseline(self, model: Classifier, overrides: dict[str, Any]) -> dict[str, Any]:
        """Train `model`, the student before its adaptation, on the labels alone, and return its validation metrics."""
        log.info("Training the student without its teacher, for comparison.")
        overrides = overrides | {"model": model, "trainer.callbacks": deepcopy(self.config.trainer["callbacks"])}
        return self._run_nested(BASELINE_DIRECTORY, overrides).spec.metrics["val"]

    def should_finetune(self, baseline_score: float | None) -> bool:
        """Return whether validation could show that fine-tuning beats the probe, at a cost that is likely to pay."""
        if self.method != "probe" or self.score is None or self.score >= (100 if METRIC_SPECS[self.metric].unit else 1):
            return False
        min_count = max(_FINETUNE_LABELS_PER_OUTPUT * len(self.task.labels), _FINETUNE_MIN_LABELS)
        has_enough_labels = len(self.splits["train"]) >= min_count and self.comparison.val_count >= MIN_VAL_COUNT
        return has_enough_labels or not self.comparison.is_better(self.metric, self.score, baseline_score)

    def finetune_teacher(self, model: Classifier, epochs: int | None) -> None:
        """Fine-tune `model`, the teacher as it was loaded, and select it if it validates better than the probe."""
        log.info("Fine-tuning the teacher.")
        defaults = config_file.read_config(config_file.RECIPE_DIRECTORY / "finetune.yaml")
        preprocessing = self.teacher.model.transform
        overrides = {"model": model, "recipe": defaults.recipe, "warm_start": True, "ema": None, "compile": None}
        overrides |= {"image_size": preprocessing.size, "resize": preprocessing.resize, "calibrate": False}
        overrides |= {"recall": None, "trainer.callbacks": None, "trainer.limit_val_batches": 0, "patience": None}
        overrides |= {"trainer.max_epochs": epochs, "trainer.max_steps": -1, "data.epoch_steps": None}
        try:
            model = self._run_nested(_TEACHER_DIRECTORY, overrides | {"cuda_graphs": False})
            score = model.spec.metrics.get("val", {}).get(self.metric)
        except ZooError as error:  # A large teacher may not fit in device memory, or may diverge.
            log.warning("Fine-tuning the teacher failed, so its probe is used. %s", error)
            score = None
        distributed.run_on_rank_zero(lambda: shutil.rmtree(self.directory / _TEACHER_DIRECTORY, ignore_errors=True))
        if replace(self.comparison, is_probe_better=False).is_better(self.metric, score, self.score):
            self.teacher, self.method, self.score = self.wrap_teacher(model), "finetune", score
            self.results = self.teacher.run_on_samples(self.splits["train"])

    def _run_nested(self, name: str, overrides: dict[str, Any]) -> Classifier:
        common = {
            **dict.fromkeys(("teacher", "unlabeled", "push_to_hub", "max_time", "trainer.logger")),
            **{"resume": True, "overwrite": False, "pretrained": True, "model_options": {}, "tensorboard": False},
            **{"out": self.directory / name, "step_plan": (), "data.source": self.data.index},
        }
        return self.run(apply_overrides(self.config, common | overrides))
