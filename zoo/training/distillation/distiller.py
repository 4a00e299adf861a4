"""The stages of a run with a teacher that precede and follow the student's fit."""

import json
import random
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from zoo.classifier.model import Classifier
from zoo.data.datamodule import ImageData
from zoo.data.remote.streaming import preload_samples
from zoo.data.scan import ScannedImages, get_image_keys, get_signatures
from zoo.data.sources.unlabeled import index_unlabeled
from zoo.data.splits import hash_rows
from zoo.data.teacher_targets import TeacherTargets
from zoo.data.training_record import TrainingRecord
from zoo.data.unlabeled_pool import build_pool
from zoo.tasks.metrics import METRIC_SPECS
from zoo.training.callbacks.feature_matching import FeatureMatching
from zoo.training.config import Config
from zoo.training.distillation import schedule, targets
from zoo.training.distillation.selection import BASELINE_DIRECTORY, Comparison, TeacherSelector
from zoo.training.distillation.teacher import Teacher, get_holdout_record, load_teacher
from zoo.training.resume import DISTILLATION_KEY
from zoo.training.run_directory import CHECKPOINT_FILE, METRICS_FILE, REPORT_FILE, TEACHER_DIRECTORY, RunDirectory
from zoo.utils import distributed, files
from zoo.utils.config_utils import apply_overrides
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.weights.importers.safe_load import load_checkpoint
from zoo.weights.serialization import read_model, save_model

_MIN_TRUSTED_STEPS = 100
"""After fewer steps, a better teacher is no evidence of a better student."""


class Distiller(Callback):
    """Computes the teacher's targets once and keeps them in the checkpoint, so that no step or resume runs the teacher.

    Args:
        config: The run's config, with a `teacher`.
        data: The run's data module.
        student: The student as it was loaded.

    Attributes:
        holdout_record: The images that the teacher has trained on, which cannot validate its student.
        state: The checkpoint's "summary" for metrics.json, and if the teacher is used, its targets.
    """

    state_key = DISTILLATION_KEY

    def __init__(self, config: Config, data: ImageData, student: Classifier) -> None:
        if type(student).training_step is not Classifier.training_step:
            raise ZooError(f"teacher needs the default `training_step`, which {type(student).__name__} overrides.")
        self.data, self.samples = data, list(data.index.unlabeled)
        if self.samples:
            log.info("%d training rows that have no label join the unlabeled images.", len(self.samples))
        if config.unlabeled is not None:
            self.samples += index_unlabeled(config.unlabeled, config.data.image_root, data.index.group_column)
        self._models = {"teacher": load_teacher(config), "baseline": student.copy()}
        self.holdout_record = get_holdout_record(self._models["teacher"])
        self.state: dict[str, Any] = {"summary": {"teacher": self._models["teacher"].spec.architecture}}
        self._pool_record = TrainingRecord()

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.spec = replace(pl_module.spec, trained_on=pl_module.spec.trained_on | self._pool_record)

    def prepare_run(
        self,
        student: Classifier,
        config: Config,
        directory: RunDirectory,
        trainer: Trainer,
        run: Callable[[Config], Classifier],
        start_time: float,
    ) -> tuple[Config, list[Callback]]:
        """Compute or restore the targets, and give them to the data module. All ranks must call this.

        Args:
            student: The student, adapted to the data.
            config: The resolved config.
            directory: The run directory.
            trainer: The student's Trainer.
            run: Trains a nested run on the same split, and returns its model.
            start_time: The `time.monotonic()` from which `config.max_time` is counted.

        Returns:
            `config` with the student's schedule, and the callbacks to train with.

        Raises:
            ZooError: If the teacher or the unlabeled images differ from those of the checkpoint to resume.
        """
        data, self._directory = self.data, directory.out / TEACHER_DIRECTORY
        data.configure_for_model(student.labels, student.transform, student.spec.trained_on, student.task)
        if directory.checkpoint:
            images = self._restore_state(directory.checkpoint, config)
        else:
            if not config.resume:
                distributed.run_on_rank_zero(lambda: shutil.rmtree(self._directory, ignore_errors=True))
            runner = Teacher(student, trainer.strategy.root_device, config.trainer["precision"])
            images = self._run_teacher(TeacherSelector(config, data, runner, self._directory, run), trainer, start_time)
        self._models.clear()
        config = apply_overrides(config, self.state["overrides"])
        if not images:
            return config, [self]
        pool = images[len(data.validated.images["train"]) :]
        signatures = get_signatures(pool)
        self._pool_record = TrainingRecord(get_image_keys(pool), signatures=signatures[signatures[:, -1] > 0])
        parts = images[: len(images) - len(pool)], pool  # An epoch reads both in any order.
        samples = [sample for part in parts for sample in preload_samples([image.sample for image in part])]
        data.teacher_targets = TeacherTargets(samples, self.state["targets"], self.state["features"], data.seed)
        data.cached_features = {}
        config = apply_overrides(config, schedule.plan_student(config, trainer, data, len(images)))
        trainer.check_val_every_n_epoch = config.trainer["check_val_every_n_epoch"]
        return config, [self, FeatureMatching(student, self.state["features"].shape[2], config.seed)]

    def _run_teacher(self, selector: TeacherSelector, trainer: Trainer, start_time: float) -> ScannedImages:
        """Fill `state`, and return the student's training images, or [] if it trains without its teacher."""
        config, summary, data = selector.config, self.state["summary"], self.data
        teacher, labeled = selector.wrap_teacher(self._models["teacher"]), data.validated.images["train"]
        budget = schedule.TeacherBudget(config, data, teacher, start_time)
        overrides: dict[str, Any] = {}
        self.state["overrides"] = overrides
        if config.teacher_passes == 0 or not budget.can_probe():
            log.warning("max_time or teacher_passes leaves no time to run the teacher. Training without it.")
            overrides["teacher_passes"] = 0
            return []
        selector.fit_teacher(teacher)
        baseline, metric, comparison = {}, selector.metric, selector.comparison
        if comparison.val_count and not config.trainer["fast_dev_run"]:
            baseline = selector.train_baseline(self._models["baseline"], budget.plan_baseline(trainer))
            should_finetune = config.finetune_teacher
            if should_finetune is None:
                should_finetune = selector.should_finetune(baseline.get(metric)) and budget.can_finetune()
            if should_finetune and selector.method == "probe":
                epochs = trainer.max_epochs if 0 < (trainer.max_epochs or 0) < config.auto_epochs else None
                selector.finetune_teacher(self._models["teacher"], epochs)
            overrides |= {"finetune_teacher": should_finetune} if config.max_time else {}
        summary |= {"teacher_fit": selector.method, "metric": metric, "teacher_score": selector.score}
        summary |= {"baseline_score": baseline.get(metric)}
        self.state["comparison"], scores = asdict(comparison), (selector.score, baseline.get(metric))
        if not comparison.is_better(metric, *scores):
            log.warning(
                "The teacher does not beat the student alone (%s), and is not used.", _format_scores(metric, *scores)
            )
            return []
        log.info("Distilling the teacher (%s for the student alone).", _format_scores(metric, *scores))

        passes = budget.count_passes()
        overrides |= {"teacher_passes": passes} if config.max_time else {}
        self.state["pool_limit"] = len(self.samples) if passes is None else max(passes - len(labeled), 0)
        pool = self._build_pool(config)
        images, results = targets.select_images(selector.teacher, labeled, selector.results, pool)
        view_count = schedule.count_views(config, trainer, len(images), passes)
        tensors = targets.compute_targets(selector.teacher, selector.task, data, images, results, view_count)
        self.state |= dict(zip(("targets", "features"), tensors, strict=True))
        self.state |= {"keys": torch.tensor(get_image_keys(images)), "pool": hash_rows(get_image_keys(pool).tolist())}
        summary |= {"unlabeled_samples": len(images) - len(labeled), "views": view_count}
        return images

    def _build_pool(self, config: Config) -> ScannedImages:
        count = min(self.state["pool_limit"], len(self.samples))
        rows = sorted(random.Random(config.seed).sample(range(len(self.samples)), count))
        return build_pool([self.samples[row] for row in rows], self.data.validated, self.data.preprocessing)

    def _restore_state(self, checkpoint: Path, config: Config) -> ScannedImages:
        name, self.state = self.state["summary"]["teacher"], load_checkpoint(checkpoint)["callbacks"][self.state_key]
        if name != (saved_name := self.state["summary"]["teacher"]):
            raise ZooError(f"Cannot resume: the checkpoint's teacher is {saved_name}, not {name}.")
        if "keys" not in self.state:
            return []
        pool = self._build_pool(config)
        if hash_rows(get_image_keys(pool).tolist()) != self.state["pool"]:
            raise ZooError("Cannot resume: the unlabeled images differ from the checkpoint's. Pass the same unlabeled.")
        candidates = [*self.data.validated.images["train"], *pool]
        by_key = dict(zip(get_image_keys(candidates).tolist(), candidates, strict=True))
        return [by_key[key] for key in self.state["keys"].tolist()]

    def adopt_baseline(self, config: Config, directory: RunDirectory) -> RunDirectory:
        """If the run would only repeat the baseline, return `directory` with that run's checkpoint to resume from."""
        source, destination = self._directory / BASELINE_DIRECTORY, directory.work_directory
        is_repeat = not (directory.checkpoint or self.data.teacher_targets or config.max_time or config.step_plan)
        if not (is_repeat and (source / CHECKPOINT_FILE).exists()):
            return directory
        checkpoint = load_checkpoint(source / CHECKPOINT_FILE)
        checkpoint["callbacks"][self.state_key] = self.state
        save_model(destination, *read_model(source))
        with files.open_atomic(destination / CHECKPOINT_FILE) as file:
            torch.save(checkpoint, file)
        shutil.rmtree(self._directory)
        return replace(directory, checkpoint=destination / CHECKPOINT_FILE)

    def finish_run(self, config: Config, directory: RunDirectory, step_count: int) -> None:
        """Replace the run's model and results with the baseline's if they are better, and record the comparison."""
        source, destination = self._directory / BASELINE_DIRECTORY, directory.work_directory
        metrics = json.loads((destination / METRICS_FILE).read_bytes())
        summary = self.state["summary"] | {"is_distilled": "keys" in self.state}
        summary |= {"distilled_score": metrics.get(summary["metric"])} if summary["is_distilled"] else {}
        if "comparison" in self.state and (source / METRICS_FILE).exists():
            baseline = json.loads((source / METRICS_FILE).read_bytes())
            metric = str(config.monitor if metrics.get(config.monitor) is not None else summary["metric"])
            comparison, scores = Comparison(**self.state["comparison"]), (metrics.get(metric), baseline.get(metric))
            comparison.allows_noise = summary["is_distilled"] and step_count >= _MIN_TRUSTED_STEPS
            # After the baseline has won, a resumed run evaluates that model again, and must not count a tie.
            comparison.is_probe_better &= "distillation" not in baseline
            if not comparison.is_better(metric, *scores):
                log.warning(
                    "This run does not beat the student alone (%s), which is kept.", _format_scores(metric, *scores)
                )
                baseline.setdefault("distillation", summary | {"is_distilled": False})
                files.write_atomic(source / METRICS_FILE, files.format_json(baseline))
                save_model(destination, *read_model(source))
                for name in (REPORT_FILE, METRICS_FILE):
                    files.write_atomic(destination / name, (source / name).read_text("utf-8"))
                return
        files.write_atomic(destination / METRICS_FILE, files.format_json(metrics | {"distillation": summary}))
        shutil.rmtree(self._directory, ignore_errors=True)


def _format_scores(metric: str, score: float | None, baseline_score: float | None) -> str:
    spec = METRIC_SPECS[metric]
    return f"validation {spec.title} {spec.format_with_unit(score)} against {spec.format_with_unit(baseline_score)}"
