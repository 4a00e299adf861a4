"""`zoo.Recipe`: the optimizer, loss and regularization hyperparameters, and the learning rate schedule."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from timm.optim import list_optimizers

from zoo.utils.config_utils import check_types
from zoo.utils.errors import ZooError, format_suggestion

Mode = Literal["full", "attention", "head"]
_STEP_MILESTONES = (0.3, 0.6, 0.9)


@dataclass(frozen=True)
class Recipe:
    """Optimization settings. The defaults are for fine-tuning.

    Args:
        mode: The layers to train: full for all; attention for attention, norms and head; head for the head only.
            Layers that a subclass adds are always trained.
        freeze_norm: The BatchNorm statistics to freeze: none; backbone for those of a pretrained backbone; all for
            the attention's too. auto, from older configs, is backbone for a ResNet-18 and otherwise none. mode=head
            implies all. A deep network needs warm_start to train with frozen statistics.
        optimizer: A timm optimizer name, such as adamw, momentum, lamb or muon.
        optimizer_args: Additional keyword arguments for the optimizer.
        lr: The peak learning rate. Every layer's learning rate is proportional to it.
        head_lr: A fixed peak learning rate for the head. null means lr times head_lr_ratio.
        relative_conv_lr: The peak learning rate of the backbone's convolutions, as a fraction of their weights'
            root mean square, since pretrained weights differ tenfold in scale. auto means lr times conv_lr_ratio,
            and null makes them use lr unscaled. With auto, a pretrained transformer, ConvNeXt or other timm network
            without BatchNorm gets a fifth of that, and of lr for its norms, biases and embeddings.
        weight_decay: The optimizer's weight decay.
        decay_norms: Apply weight decay to norms and biases too.
        schedule: The learning rate decay. step divides the rate by 10 at 30%, 60% and 90% of the run.
        warmup: The fraction of the run in which the learning rate increases linearly.
        loss: ce for cross-entropy, bce for binary cross-entropy.
        label_smoothing: The fraction of each target that is distributed over all classes.
        mixup: Mixup's alpha; 0 disables it.
        cutmix: CutMix's alpha; 0 disables it.
        head_lr_ratio: The head's learning rate as a multiple of lr.
        conv_lr_ratio: The convolutions' relative learning rate as a multiple of lr.
        early_lr_ratio: A multiplier for the convolutions' learning rate in the stem and the first stage. In a timm
            network that takes no attention block, it rises from this value to 1 over four groups of layers.

    Raises:
        ZooError: A value has the wrong type or is out of range, or the optimizer is unknown.
    """

    mode: Mode = "full"
    freeze_norm: Literal["none", "auto", "backbone", "all"] = "none"
    optimizer: str = "adamw"
    optimizer_args: dict[str, Any] = field(default_factory=dict, metadata={"arguments_of": "optimizer"})
    lr: float = 1e-3
    head_lr: float | None = None
    relative_conv_lr: float | Literal["auto"] | None = "auto"
    weight_decay: float = 0.05
    decay_norms: bool = False
    schedule: Literal["linear", "cosine", "step"] = "linear"
    warmup: float = 0.1
    loss: Literal["ce", "bce"] = "ce"
    label_smoothing: float = 0.1
    mixup: float = 0.0
    cutmix: float = 0.0
    head_lr_ratio: float = 1.0
    conv_lr_ratio: float = 8.0
    early_lr_ratio: float = 1.0

    def __post_init__(self) -> None:
        check_types(self)
        if self.optimizer not in (names := [str(name) for name in list_optimizers()]):
            raise ZooError(f"timm has no optimizer named {self.optimizer!r}.{format_suggestion(self.optimizer, names)}")
        for name, value in vars(self).items():
            if isinstance(value, float) and not 0 <= value < math.inf:
                raise ZooError(f"{name} must be 0 or more, not {value}.")
        if self.lr == 0 or max(self.warmup, self.label_smoothing) >= 1:
            raise ZooError("lr must be above 0, and warmup and label_smoothing below 1.")

    @property
    def resolved_head_lr(self) -> float:
        """The head's peak learning rate."""
        return self.head_lr or self.lr * self.head_lr_ratio

    @property
    def resolved_conv_lr(self) -> float | None:
        """The convolutions' peak learning rate relative to their weights' RMS, or None if they use `lr`."""
        return self.lr * self.conv_lr_ratio if self.relative_conv_lr == "auto" else self.relative_conv_lr

    def compute_lr_factor(self, step: int, total_steps: float) -> float:
        """Compute the learning rate schedule.

        Args:
            step: The zero-based optimizer step.
            total_steps: The number of steps in the run. Infinity gives a constant learning rate.

        Returns:
            The learning rate as a fraction of the peak.
        """
        if total_steps == math.inf:
            return 1.0
        warmup_steps = int(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        if self.schedule == "step":
            return 0.1 ** sum(step >= round(fraction * total_steps) for fraction in _STEP_MILESTONES)
        progress = min((step - warmup_steps) / max(total_steps - warmup_steps, 2), 1)
        return (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
