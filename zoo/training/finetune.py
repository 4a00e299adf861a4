"""`zoo.finetune`: builds a config from the fine-tuning recipe and keyword arguments, and passes it to `zoo.train`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from zoo.classifier.model import Classifier
from zoo.classifier.recipe import Mode, Recipe
from zoo.data.augmentation import Transform
from zoo.data.preprocessing import Resize, Size
from zoo.data.samples import SourceOptions
from zoo.training import config_file
from zoo.training.resume import restore_run_defaults
from zoo.training.train import train
from zoo.utils import hardware
from zoo.utils.config_utils import apply_overrides
from zoo.utils.durations import Duration
from zoo.utils.files import PathLike
from zoo.utils.global_state import preserve_global_state
from zoo.utils.signatures import accept_fields

_NO_AUGMENTATION = {"flip": False, "upside_down": False, "turn": False, "min_crop": 1.0}
_FORWARDED_ARGUMENTS = {
    "": (
        *("model", "out", "seed", "resume", "overwrite", "image_size", "resize", "ema", "patience", "push_to_hub"),
        *("teacher", "unlabeled", "max_time", "folds", "monitor", "calibrate", "recall", "positive"),
    ),
    "data.": ("balance", "val_fraction", "transform"),
    "data.augmentation.": ("randaugment", "flip", "upside_down", "turn", "min_crop"),
    "recipe.": ("mode", "lr", "mixup"),
}
"""The arguments of `finetune` that set the config field of the same name, by that field's dotted prefix."""


@preserve_global_state()
@accept_fields(SourceOptions)
def finetune(
    data: Any,
    model: PathLike | Classifier = "dca_se_resnet18",
    out: PathLike | None = None,
    *,
    epochs: int | None = None,
    max_time: Duration | None = None,
    teacher: PathLike | Classifier | None = None,
    unlabeled: Any = None,
    fast: bool = False,
    mode: Mode | None = None,
    attention_stages: Sequence[int] | None = None,
    lr: float | None = None,
    seed: int = 0,
    device: str | None = None,
    devices: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    image_size: Size | None = None,
    resize: Resize | None = None,
    flip: bool | None = None,
    upside_down: bool | None = None,
    turn: bool | None = None,
    min_crop: float | None = None,
    transform: Transform | None = None,
    batch_size: int | None = None,
    balance: bool = False,
    val_fraction: float | None = None,
    folds: int | None = None,
    monitor: str | None = None,
    calibrate: bool | None = None,
    recall: float | None = None,
    positive: str | None = None,
    mixup: float | None = None,
    randaugment: str | None = None,
    ema: float | None = None,
    patience: int | None = None,
    push_to_hub: str | None = None,
    overrides: dict[str, Any] | None = None,
    **source_options: Any,
) -> Classifier:
    """Fine-tune a model on labeled images, and return the best one.

    Args:
        data: Class directories, a table, an archive, shards, or any other source that `zoo inspect` reads.
        model: A model name, a saved model directory or a Hub repository. In Python also a `Classifier`, which is
            trained in place, with its own recipe if one has been set.
        out: The run directory, for the model, its metrics and its report. By default runs/finetune, then
            runs/finetune-2 and so on; resume and overwrite then use the last of those.
        epochs: The number of epochs. By default, selected from the dataset size.
        max_time: The duration of the whole run, such as 00:10:00 or 10m. The schedule is fitted to it, and a long run
            gets a lower learning rate, Mixup and CutMix. epochs is then an upper limit.
        teacher: A model whose outputs and features `model` learns: a timm name, a saved model directory or a Hub
            repository. If it lacks the labels, it is first fitted to them. The result is kept only if it beats the
            model trained alone.
        unlabeled: Images that the teacher labels, from any source. Rows of data with a blank label join them. The
            default teacher is vit_small_patch14_dinov2.lvd142m.
        fast: Train for fewer steps on smaller images, and validate only at the end.
        mode: What to train: the full network (the default); attention, norms and head; or only the head.
        attention_stages: The stages that get attention, counted from 1. By default, all.
        lr: The base learning rate, to which each layer's is proportional. By default 0.001, or 0.005 in the attention
            and head modes.
        seed: The seed for the split, shuffling and augmentation.
        device: cpu, cuda, cuda:1 or mps. By default, the fastest available.
        devices: The number of GPUs or CPU processes. By default, every GPU.
        resume: Continue from the last checkpoint in out, or start from scratch if there is none.
        overwrite: Replace an existing run in out.
        image_size: The input size, as a side or height x width, such as 96x384. By default, this and the next five
            options are selected from the images.
        resize: How images are resized to image_size.
        flip: Whether to augment with horizontal flips.
        upside_down: Whether to augment with vertical flips.
        turn: Whether to augment with 90-degree rotations.
        min_crop: The minimum fraction of an image's area that a random crop keeps; 1 disables cropping.
        transform: A function from a PIL image to a PIL image or uint8 tensor, which replaces those augmentations.
        batch_size: The global batch size, over all devices. By default 32, or more for large datasets.
        balance: Sample every class equally often.
        val_fraction: The holdout fraction of each class, if the data has no validation split.
        folds: Also cross-validate with this many additional runs, and list suspected label errors.
        monitor: The validation metric that selects the best epoch. By default, selected from the task and labels.
        calibrate: Whether to calibrate the probabilities on the validation split, as is the default.
        recall: The expected recall of the decision thresholds on new images. By default, they maximize F1.
        positive: The positive class of a binary task, which has the threshold. By default, inferred from names such as
            ok and no_crack; recall requires it if the names do not determine it.
        mixup: Mixup's alpha, such as 0.2.
        randaugment: A timm RandAugment policy, such as rand-m7-mstd0.5-inc1.
        ema: Keep an exponential moving average of the weights, with a decay such as 0.999.
        patience: Stop early after this many epochs without improvement on the validation split.
        push_to_hub: A Hub repository to push the model to, privately.
        overrides: Any settings of `zoo train`, by dotted name.

    Returns:
        The model of the best validation epoch (without validation, the last epoch), on the CPU in eval mode. Its
        `run_folder` is the run directory.

    Raises:
        ZooError: If an argument or the data is invalid, `out` already holds a run, the checkpoint to resume does not
            match the arguments, a batch does not fit in device memory, or training diverges.
        SystemExit: After SIGTERM or SIGINT, once a checkpoint is saved. The code is 128 + the signal number.
    """
    arguments = locals()
    config = config_file.read_config(config_file.RECIPE_DIRECTORY / f"finetune{'_fast' * fast}.yaml")
    if fast:
        config = replace(config, distillation_steps=2 * config.auto_steps)
    if transform or mode == "head":
        config = apply_overrides(config, {"data.augmentation": _NO_AUGMENTATION})
    if mode == "head":  # A constant input size lets the warm start cache the features.
        config = apply_overrides(config, {"data.augmentation.sizes": (1.0,)})
    if isinstance(model, Classifier) and model.recipe != Recipe():
        config = replace(config, recipe=model.recipe, length_dependent=())
    elif mode not in (None, "full"):  # With fewer trainable layers, each needs larger updates.
        config = apply_overrides(config, {"recipe.lr": 5e-3, "recipe.head_lr_ratio": 2})
    if min_crop == 1:
        config = config.resolve_auto_fields({"data.augmentation.min_crop": 1.0})
    if resume:
        config = restore_run_defaults(replace(config, out=out))
    settings = {prefix + name: arguments[name] for prefix, names in _FORWARDED_ARGUMENTS.items() for name in names}
    settings |= {f"data.{name}": value for name, value in asdict(SourceOptions(**source_options)).items()}
    settings |= {"data.source": data, "trainer.max_epochs": epochs}
    if attention_stages is not None:
        settings["model_options.attention_stages"] = list(attention_stages)
    if fast and patience:  # Early stopping needs the per-epoch validation that the fast recipe disables.
        settings["trainer.limit_val_batches"] = 1.0
    settings |= get_device_settings(device, devices)
    settings = {name: value for name, value in settings.items() if value is not None}
    if transform or mode == "head":
        config = replace(config, length_dependent=tuple(set(config.length_dependent) & {"lr"}))
    explicit = settings | (overrides or {})
    fixed = {name.removeprefix("recipe.") for name in (*explicit, *explicit.get("recipe", ()))}
    fixed |= {"cutmix"} if "mixup" in fixed else set()
    settings["length_dependent"] = [name for name in config.length_dependent if name not in fixed]
    return train(apply_overrides(config, settings | {"data.batch_size": batch_size}), overrides)


def get_device_settings(device: str | None, devices: int | None) -> dict[str, Any]:
    """Return the `trainer` settings, by dotted name, that select `devices` devices starting at `device`."""
    settings: dict[str, Any] = {"trainer.devices": devices}
    if device is not None:
        selected = hardware.select_device(device)
        settings["trainer.accelerator"] = selected.type
        if selected.index is not None:
            settings["trainer.devices"] = list(range(selected.index, selected.index + (devices or 1)))
    return settings
