"""`zoo.Config`: all the settings of a training run."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from zoo.attention.ops import BackendName
from zoo.classifier.model import Classifier
from zoo.classifier.recipe import Recipe
from zoo.data.augmentation import AUTO, Auto
from zoo.data.config import DataSettings
from zoo.data.datamodule import ImageData
from zoo.data.preprocessing import Preprocessing, Resize, Size
from zoo.evaluation.calibration import Calibrator
from zoo.utils.config_utils import apply_overrides, check_types
from zoo.utils.durations import Duration, parse_duration
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike

DEFAULT_TEACHER = "vit_small_patch14_dinov2.lvd142m"


@dataclass(frozen=True)
class Config:
    """The settings of a training run.

    Args:
        model: A model name, a saved model directory, a Hub repository, or in Python a `Classifier`.
        out: The run directory. By default, a new one in runs/.
        pretrained: Start from the model's pretrained weights.
        image_size: The input size, as a side or [height, width]. By default the model's; auto selects it from the
            images.
        resize: How images are resized to image_size. By default the model's mode; auto selects it from the images.
        crop_pct: The fraction of the resized image's side that the evaluation center crop keeps.
        interpolation: The interpolation for evaluation: bilinear, bicubic, nearest or lanczos.
        model_options: Additional arguments of zoo.load, such as drop_path_rate.
        warm_start: Initialize a new head by ridge regression on the frozen network's features. If only the head
            trains and there is no augmentation, compute the features once.
        seed: The seed for weight initialization, the split, shuffling and augmentation.
        auto_epochs: The number of epochs when trainer.max_epochs is null.
        auto_steps: When trainer.max_epochs is null, a small dataset gets more epochs, up to 40, to reach this many
            steps.
        max_time: The duration of the whole run, such as 00:10:00 or 10m, to which the schedule is fitted.
            trainer.max_epochs and trainer.max_steps are then upper limits.
        length_dependent: The recipe's settings that max_time adapts to a run longer than auto_epochs and auto_steps.
        step_plan: The steps at which a run with max_time revised its total step count, each with that count. The run
            writes them to its config.yaml, which then repeats it exactly.
        teacher: A model name, a saved model directory, a Hub repository, or in Python a `Classifier`, whose outputs
            and features the model learns. With unlabeled, by default vit_small_patch14_dinov2.lvd142m.
        unlabeled: Images that the teacher labels, from any source.
        distillation_steps: What auto_steps is to a run without a teacher. It adds epochs up to 100.
        teacher_passes: The maximum number of images and augmented views for which the teacher computes targets. By
            default, it follows from the number of epochs or from max_time.
        finetune_teacher: Whether to try fine-tuning a teacher that lacks the labels, as well as a linear probe. By
            default, if there are many labels or the probe does not beat the model alone.
        resume: Continue from the last checkpoint in out, or start from scratch if there is none.
        overwrite: Replace an existing run in out.
        ema: Validate and save an exponential moving average of the weights, with this decay.
        patience: Stop early after this many validations without improvement.
        compile: Use torch.compile. By default, on a GPU when the run is long enough to amortize compilation.
        cuda_graphs: Replay the backbone's forward and backward passes and the optimizer's update as CUDA graphs.
        backend: The implementation of the attention blocks' operations. auto is the device's default.
        checkpoint_minutes: The interval between checkpoints within an epoch.
        tensorboard: Log to TensorBoard as well as to CSV.
        push_to_hub: A Hub repository to push the model to, privately.
        monitor: The validation metric that selects the best epoch. By default, selected from the task and labels.
        calibrate: Calibrate the probabilities on the validation split.
        recall: The expected recall of the decision thresholds on new images. By default, they maximize F1.
        positive: The positive class of a binary task, which has the threshold. By default, inferred from names such as
            ok and no_crack; recall requires it if the names do not determine it.
        folds: Also cross-validate on the training images, with this many additional runs.
        data: The data source, and how it is split, augmented and batched.
        recipe: The optimizer, learning rate schedule and loss.
        trainer: Arguments of Lightning's Trainer.

    Raises:
        ZooError: If a value has the wrong type, is out of range, or conflicts with another.
    """

    model: PathLike | Classifier | None = None
    out: PathLike | None = None
    pretrained: bool = True
    image_size: Size | Auto | None = None
    resize: Resize | Auto | None = None
    crop_pct: float | None = None
    interpolation: str | None = None
    model_options: dict[str, Any] = field(default_factory=dict)
    warm_start: bool = False
    seed: int = 0
    auto_epochs: int = 5
    auto_steps: int = 200
    max_time: Duration | None = None
    length_dependent: tuple[Literal["lr", "mixup", "cutmix"], ...] = ()
    step_plan: tuple[tuple[int, ...], ...] = ()
    teacher: PathLike | Classifier | None = None
    unlabeled: Any = None
    distillation_steps: int = 250
    teacher_passes: int | None = None
    finetune_teacher: bool | None = None
    resume: bool = False
    overwrite: bool = False
    ema: float | None = None
    patience: int | None = None
    compile: bool | None = None
    cuda_graphs: bool = False
    backend: BackendName = "auto"
    checkpoint_minutes: float = 15.0
    tensorboard: bool = False
    push_to_hub: str | None = None
    monitor: str | None = None
    calibrate: bool = True
    recall: float | None = None
    positive: str | None = None
    folds: int | None = None
    data: DataSettings = field(default_factory=DataSettings)
    recipe: Recipe = field(default_factory=Recipe)
    trainer: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_types(self)
        if self.max_time is not None:  # As text, which every YAML parser reads back unchanged.
            minutes, seconds = divmod(parse_duration(self.max_time, "max_time"), 60)
            object.__setattr__(self, "max_time", f"{minutes:.0f}m{seconds:.3f}".rstrip("0").rstrip(".") + "s")
        if self.resume and self.overwrite:
            raise ZooError("Choose one of --resume and --overwrite.")
        if self.ema is not None and not 0 < self.ema < 1:
            raise ZooError(f"ema must be a decay between 0 and 1, such as 0.999, not {self.ema}.")
        if self.recall is not None and not 0 < self.recall <= 1:
            raise ZooError(f"recall must be above 0 and at most 1, such as 0.95, not {self.recall}.")
        if self.folds is not None and (self.folds < 2 or self.data.fold):
            raise ZooError(f"folds={self.folds} must be 2 or more, and cannot be combined with data.fold.")
        if self.unlabeled is not None and self.teacher is None:
            object.__setattr__(self, "teacher", DEFAULT_TEACHER)
        if self.teacher is not None and (self.folds or self.data.fold):
            raise ZooError("folds cannot be combined with teacher or unlabeled, which select models on the holdout.")
        for name in ("seed", "distillation_steps", "teacher_passes"):
            if (getattr(self, name) or 0) < 0:
                raise ZooError(f"{name} must be 0 or more, not {getattr(self, name)}.")

    @property
    def auto_fields(self) -> list[str]:
        """The dotted names of the fields that are set to `auto`, and so are selected from the images."""
        names = [name for name in ("image_size", "resize") if getattr(self, name) == AUTO]
        return names + [f"data.augmentation.{name}" for name in self.data.augmentation.auto_fields]

    def resolve_auto_fields(self, values: dict[str, Any]) -> "Config":
        """Set `auto` fields. Disabling crops also extends `data.augmentation.sizes` to end at full size.

        Args:
            values: The selected values, by dotted name.

        Returns:
            The updated copy of this config.
        """
        sizes = self.data.augmentation.sizes
        if values.get("data.augmentation.min_crop") == 1 and sizes[-1] < 1:
            # Without crops, objects would always be smaller in training than at inference.
            values = values | {"data.augmentation.sizes": (*sizes, 1.0)}
        return apply_overrides(self, values)

    def build_calibrator(self, data: ImageData) -> Calibrator:
        """Return a `Calibrator` for `data`, with this config's `calibrate`, `recall` and `positive`."""
        return Calibrator(data, self.calibrate, self.recall, self.positive)

    def override_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Apply `image_size`, `resize`, `crop_pct` and `interpolation`, where they are neither None nor `auto`.

        Args:
            preprocessing: A model's preprocessing.

        Returns:
            The updated copy of `preprocessing`.
        """
        size: Any = None if self.image_size == AUTO else self.image_size
        resize: Any = None if self.resize == AUTO else self.resize
        overrides = {name: value for name in ("crop_pct", "interpolation") if (value := getattr(self, name))}
        return replace(preprocessing.override_format(size, resize), **overrides)
