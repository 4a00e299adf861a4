"""`ModelSpec`, the description of a model apart from its weights, and its conversion to and from config.json."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from torch import Tensor, nn

from zoo.attention import registered
from zoo.data.preprocessing import Preprocessing
from zoo.data.training_record import TrainingRecord
from zoo.networks import architectures
from zoo.networks.base import Family, iter_attention_blocks
from zoo.networks.generic import SIZE_ARGUMENTS
from zoo.networks.graft import is_neutral
from zoo.networks.ood import OODDetector
from zoo.tasks import TASKS, Task
from zoo.tasks.calibration import Calibration
from zoo.tasks.target_scaler import TargetScaler
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.private_api import BatchNorm, unwrap_compiled
from zoo.weights.detector_binding import DetectorBinding, sample_backbone_weights
from zoo.weights.migrations import FORMAT_VERSION, upgrade_config
from zoo.weights.state_dict import Weights, assign_weights, split_added_weights

Metrics = dict[str, dict[str, Any]]
DROP_RATE_OPTIONS = ("drop_rate", "drop_path_rate", "drop_block_rate")
MODEL_OPTIONS = (
    *("attention_args", "attention_stages", "output_stride", *DROP_RATE_OPTIONS),
    *("zero_init_last", "small_stem", "stride_on_conv1"),
)
UNKNOWN_LICENSE = "unknown"
"""The Hub's identifier for weights whose publisher states no license."""
_SMALL_STEM_ENTRYPOINT = "small_stem_network"
"""The entrypoint of `zoo.models` that builds a plain network with `small_stem`, an option that timm's own lack."""
_DERIVED_ARGUMENTS = ("in_chans", "parent", *SIZE_ARGUMENTS)
"""The `model_args` in config.json that are written for timm, and derived from other fields on loading."""
_HASH_FIELDS = ("weights_sha256", "added_sha256", "record_sha256")
_VERBATIM_FIELDS = (
    *_HASH_FIELDS,
    "provenance",
    "base_model",
    "license",
    "forward_of",
    "unscales_in_forward",
    "metrics",
    "thresholds",
)
"""Fields that the `zoo` section of config.json stores unchanged, under their own names."""
_OPTIONAL_FIELDS = ("base_license", "state_sha256", "detector_sha256")
"""The same, for fields that the section may lack."""
_PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
}
"""By task, the `problem_type` from which transformers selects softmax, sigmoid or no activation."""


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to rebuild a model, except its weights. Invalid fields raise `ZooError`.

    Attributes:
        architecture: The architecture name, without a tag.
        labels: The name of each output: classes, labels or regression targets.
        preprocessing: The evaluation transform.
        options: Keyword arguments of the network's constructor.
        provenance: Whether training started from random or from pretrained weights.
        base_model: The Hub repository of the pretrained weights.
        license: The Hub license identifier.
        base_license: The license of the pretrained weights, if the model was published under another.
        task_name: A key of `TASKS`.
        units: The scaler from network outputs to regression targets. It is fused into the head on saving.
        calibration: The calibration that has been fused into the head.
        thresholds: The decision threshold by label.
        forward_of: The name of the `Classifier` subclass whose `forward` is required to compute the outputs.
        unscales_in_forward: Whether a subclass was trained with `units` applied by `Classifier.forward` and not by the
            head, as before format 4.
        metrics: The task's main metrics by split, valid only for the weights with the next two hashes.
        weights_sha256: The hash of model.safetensors.
        added_sha256: The hash of added.safetensors, if there is one.
        record_sha256: The hash of trained_on.digests, if there is one.
        trained_on: The record of the training images, which that file stores.
        state_sha256: If model.safetensors has timm's keys, the hash that it would have with the zoo's.
        detector_sha256: The hash of ood.safetensors, if there is one.
        detector: The out-of-distribution detector, which that file stores. Read it with `get_detector`.
    """

    architecture: str
    labels: tuple[str, ...]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    options: dict[str, Any] = field(default_factory=dict)
    provenance: Literal["scratch", "pretrained"] = "scratch"
    base_model: str | None = None
    license: str | None = None
    base_license: str | None = None
    task_name: str = "single"
    units: TargetScaler = field(default_factory=TargetScaler)
    calibration: Calibration | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    forward_of: str | None = None
    unscales_in_forward: bool = False
    metrics: Metrics = field(default_factory=dict)
    weights_sha256: str | None = None
    added_sha256: str | None = None
    record_sha256: str | None = None
    trained_on: TrainingRecord = field(default_factory=TrainingRecord, compare=False, repr=False)
    state_sha256: str | None = None
    detector_sha256: str | None = None
    detector: DetectorBinding | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not architectures.get_architecture(self.architecture).accepts_shape(self.preprocessing.shape):
            raise ZooError(
                f"{self.architecture} does not run at {self.preprocessing.size_label}. Omit image_size, or pass a "
                "larger square whose side is a multiple of 32."
            )
        if self.task_name not in TASKS:
            raise ZooError(f"Unknown task {self.task_name!r}. Available: {format_truncated_list(TASKS)}.")
        if not all(isinstance(label, str) for label in self.labels):
            raise ZooError("labels must be a list of strings.")
        self._check_thresholds()
        if duplicates := [repr(name) for name, count in Counter(self.labels).items() if count > 1]:
            raise ZooError(f"labels must be unique, but these repeat: {format_truncated_list(duplicates)}.")
        if unknown := self.options.keys() - MODEL_OPTIONS:
            raise ZooError(
                f"Unknown model options: {format_truncated_list(unknown)}. Known: {', '.join(MODEL_OPTIONS)}."
            )
        for name in filter(None, (self.base_model, self.license, self.base_license)):
            if not re.fullmatch(r"[\w.+/-]+", name):
                raise ZooError(f"{name!r} is not a valid Hub repository or license identifier.")

    def _check_thresholds(self) -> None:
        if not self.thresholds:
            return
        is_binary = self.task_name == "single" and (len(self.labels), len(self.thresholds)) == (2, 1)
        if not (is_binary or self.task_name == "multi"):
            raise ZooError("thresholds apply to a multi-label task, or to one of two classes.")
        if unknown := self.thresholds.keys() - self.labels:
            raise ZooError(f"thresholds has labels that the model lacks: {format_truncated_list(unknown)}.")
        if not all(0 <= value <= 1 for value in self.thresholds.values()):
            raise ZooError(f"thresholds must be probabilities from 0 to 1, got {self.thresholds}.")

    @property
    def task(self) -> Task:
        """The task, configured with this model's labels, target scaler and thresholds."""
        return TASKS[self.task_name](self.labels, self.units, self.thresholds)

    @property
    def family(self) -> Family:
        """The network family of the architecture."""
        return architectures.get_architecture(self.architecture).family

    @property
    def block_module(self) -> str | None:
        """The name of the user's Python module that registered the attention block, or None."""
        return registered.get_block_module(architectures.get_architecture(self.architecture).block)

    @property
    def stem(self) -> str:
        """The module name of the first convolution."""
        return architectures.get_architecture(self.architecture).stem

    @property
    def pretrained_license(self) -> str | None:
        """The license of the pretrained weights, or None for a model that was trained from scratch."""
        return self.base_license or (self.license or UNKNOWN_LICENSE if self.provenance == "pretrained" else None)

    @property
    def failure(self) -> str | None:
        """The reason that evaluation marked the model as failed, or None."""
        reasons = (values.get("failure") for values in self.metrics.values())
        return next(map(str, filter(None, reasons)), None)

    @property
    def net_args(self) -> dict[str, Any]:
        """The network constructor's keyword arguments, except `num_classes`."""
        size_arguments = architectures.get_architecture(self.architecture).get_size_arguments(self.preprocessing.shape)
        return {"in_chans": len(self.preprocessing.mean), **size_arguments, **self.options}

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """timm's `pretrained_cfg`, for the network and for config.json. timm raises on any extra key."""
        architecture = architectures.get_architecture(self.architecture)
        names = {"first_conv": architecture.stems, "classifier": architecture.heads}
        layers = {key: value if len(value) > 1 else value[0] for key, value in names.items()}
        return self.preprocessing.to_timm() | layers | {"num_classes": len(self.labels)}

    @property
    def weights_id(self) -> str | None:
        """A hash of the saved weights that does not depend on whether they have timm's keys or the zoo's."""
        return self.state_sha256 or self.weights_sha256

    def bind_detector(self, detector: OODDetector, weights: Weights) -> Self:
        """Return a spec with `detector`, which stays valid while the backbone in `weights` and its input are kept."""
        return replace(self, detector=DetectorBinding(detector, *self._describe_features(weights)))

    def get_detector(self, net: nn.Module | Weights) -> OODDetector | None:
        """Return the out-of-distribution detector, or None if there is none that is valid for `net` or its weights."""
        if self.detector is None or self.forward_of:
            return None
        weights = unwrap_compiled(net).state_dict() if isinstance(net, nn.Module) else net
        return self.detector.detector if self.detector.is_valid(*self._describe_features(weights)) else None

    def _describe_features(self, weights: Weights) -> tuple[tuple[object, ...], Tensor]:
        options = {name: value for name, value in self.options.items() if name not in DROP_RATE_OPTIONS}
        heads = architectures.get_architecture(self.architecture).heads
        return (self.architecture, options, self.preprocessing), sample_backbone_weights(weights, heads)

    def build_meta_network(self) -> nn.Module:
        """Build the network on the meta device. Raise `ZooError` if it does not accept `options`."""
        return self._call_builder(architectures.get_architecture(self.architecture).build_on_meta)

    def build_network(self, weights: Weights | None = None) -> nn.Module:
        """Build the network with `weights`, loaded strictly, or with random weights if None."""
        if weights is None:
            return self._call_builder(architectures.get_architecture(self.architecture).build)
        net = self.build_meta_network()
        assign_weights(net, split_added_weights(weights)[0])
        return net

    def _call_builder(self, build: Callable[..., nn.Module]) -> nn.Module:
        try:
            return build(num_classes=len(self.labels), **self.net_args)
        except (TypeError, ValueError, AssertionError) as error:
            raise ZooError(f"{self.architecture} does not accept the options {self.options}. {error}") from error

    def to_config(self) -> dict[str, Any]:
        """Return the content of config.json: timm's and transformers' keys, and the remaining fields under `zoo`."""
        architecture, model_args = self.architecture, self.net_args
        if "small_stem" in model_args and not architectures.get_architecture(architecture).block:
            if model_args["small_stem"]:
                architecture, model_args["parent"] = _SMALL_STEM_ENTRYPOINT, architecture
            else:
                del model_args["small_stem"]
        return {
            "architecture": architecture,
            "num_classes": len(self.labels),
            "problem_type": _PROBLEM_TYPES[self.task_name],
            "model_args": model_args,
            "pretrained_cfg": self.pretrained_cfg,
            "zoo": {"format_version": FORMAT_VERSION, "fine_tuned": bool(self.trained_on)}
            | {"preprocessing": self.preprocessing.get_extra_fields(), "task": self.task_name}
            | {"block_module": self.block_module}
            | {name: getattr(self, name) for name in (*_VERBATIM_FIELDS, *_OPTIONAL_FIELDS)}
            | {"units": asdict(self.units), "calibration": self.calibration and asdict(self.calibration)},
            "label_names": list(self.labels),
        }

    @classmethod
    def from_config(cls, config: Any, source: str) -> Self:
        """Build a spec from a parsed config.json of any supported format version.

        A fine-tuned model gets a partial training record, which the caller replaces if it finds the stored one.

        Args:
            config: The parsed JSON.
            source: The path or repository to name in error messages.

        Raises:
            ZooError: `config` is corrupt, has a newer format, or belongs to another library.
        """
        if not isinstance(config, dict) or not isinstance(config.get("zoo"), dict):
            raise ZooError(
                f"{source} is not a zoo model: its config.json has no `zoo` section. "
                "If the zoo supports its architecture, import its weights file with `zoo convert`."
            )
        try:
            section = upgrade_config(config["zoo"], source)
            config = config | section.get("network", {})  # The zoo's names, if the top level has others for timm.
            architecture = config["model_args"].get("parent", config["architecture"])
            if not architectures.find_architecture(architecture):
                registered.check_block_module(section.get("block_module"), architecture, source)
            optional: dict[str, Any] = {name: section.get(name) for name in _OPTIONAL_FIELDS}
            return cls(
                architecture,
                tuple(config["label_names"]),
                Preprocessing.from_timm(config["pretrained_cfg"], **section["preprocessing"]),
                {name: value for name, value in config["model_args"].items() if name not in _DERIVED_ARGUMENTS},
                trained_on=TrainingRecord(partial=bool(section["fine_tuned"])),
                units=TargetScaler(**section["units"]),
                calibration=section["calibration"] and Calibration(**section["calibration"]),
                task_name=section["task"],
                **optional,
                **{name: section[name] for name in _VERBATIM_FIELDS},
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ZooError(f"The config.json of {source} is corrupt: {error!r}.") from error


def get_attention_status(spec: ModelSpec, net: nn.Module) -> str:
    """Return `none`, `neutral`, `untrained` or `trained`, inferred from the weights of `net` and from `spec`."""
    if not any(iter_attention_blocks(net)):
        return "none"
    if is_neutral(net):
        return "neutral"
    norms = (module for module in net.modules() if isinstance(module, BatchNorm))
    has_training_steps = bool(spec.trained_on) or any(norm.num_batches_tracked for norm in norms)
    return "trained" if spec.provenance == "pretrained" or has_training_steps else "untrained"
