"""Loading of a model's spec and weights, and adaptation of its stem and head to new channels and classes.

This module does not import Lightning, so that prediction from the command line starts quickly.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from timm.models import adapt_input_conv
from torch import nn

from zoo.data.labels import IMAGENET_CLASSES, find_label_indices, get_pretrained_labels, make_numbered_labels
from zoo.data.preprocessing import Preprocessing, Resize, Size
from zoo.networks.architectures import get_architecture, get_first_parameter
from zoo.networks.generic import GenericFamily
from zoo.networks.stages import normalize_stage_option
from zoo.tasks.target_scaler import TargetScaler
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.weights import hub
from zoo.weights.resolver import resolve_model
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import ADDED_PREFIX, Weights, are_finite, check_state_dict, split_added_weights


def load_spec_and_weights(
    ref: PathLike,
    pretrained: bool = True,
    num_classes: int | None = None,
    labels: Sequence[str] | None = None,
    task: str | None = None,
    input_format: tuple[Size | None, Resize | None, int | None] = (None, None, None),
    download_options: hub.DownloadOptions | None = None,
    options: dict[str, Any] | None = None,
) -> tuple[ModelSpec, Any]:
    """Resolve a model reference, and adapt the model to the requested labels and input.

    The arguments are those of `zoo.load`, where `input_format` is (image_size, resize, in_chans) and `options` are
    the network's options.

    Returns:
        The spec and the weights. The weights are None unless `pretrained`.

    Raises:
        ZooError: An argument is invalid, or the model cannot be loaded.
    """
    image_size, resize, in_chans = input_format
    if isinstance(pretrained, str):
        raise ZooError(f"pretrained must be True or False. To select a revision, pass revision={pretrained!r}.")
    if isinstance(labels, str):
        raise ZooError("labels must be a list of class names, not one string.")
    if labels is not None and num_classes not in (None, len(labels)):
        raise ZooError(f"num_classes is {num_classes}, but there are {len(labels)} labels.")
    if (num_classes or 0) < 0 or (in_chans is not None and in_chans < 1):
        raise ZooError("num_classes must be 0 or more, and in_chans 1 or more.")
    options = normalize_stage_option(options or {})
    source, weights = resolve_model(ref, download_options or hub.DownloadOptions(), options, pretrained)
    new_head = labels is None and num_classes not in (None, len(source.labels))
    if labels is None:
        labels = make_numbered_labels(num_classes or 0) if new_head else source.labels
    preprocessing = source.preprocessing.override_format(image_size, resize, in_chans)
    spec, rows = adapt_spec(source, labels, preprocessing, task, new_head=new_head)
    if weights is None or (spec == source and not new_head):
        return spec, weights
    check_state_dict(split_added_weights(weights)[0], source.build_meta_network())  # Before any layer is replaced.
    return spec, adapt_weights(weights, source, spec, rows)


def check_runnable(spec: ModelSpec, weights: Weights, has_custom_forward: bool = False) -> None:
    """Raise `ZooError` if `spec` needs a subclass's `forward` that is absent, and warn about non-finite `weights`."""
    if spec.forward_of and not has_custom_forward:
        raise ZooError(
            f"This model was saved by {spec.forward_of!r}, which overrides `forward`. Use that class's from_pretrained."
        )
    if not are_finite(weights.values()):
        log.warning("This model has failed: its weights are not finite numbers.")


def check_input_shape(spec: ModelSpec, preprocessing: Preprocessing) -> None:
    """Raise `ZooError` if the network of `spec` does not run at the size of `preprocessing` without being rebuilt."""
    if not get_architecture(spec.architecture).accepts_shape(preprocessing.shape, spec.preprocessing.shape):
        raise ZooError(
            f"This {spec.architecture} was built for {spec.preprocessing.size_label}, and does not run at "
            f"{preprocessing.size_label}. Pass image_size to zoo.load instead."
        )


def adapt_spec(
    source: ModelSpec,
    labels: Sequence[str],
    preprocessing: Preprocessing,
    task: str | None = None,
    units: TargetScaler = TargetScaler(),  # noqa: B008 (it is immutable)
    new_head: bool = False,
) -> tuple[ModelSpec, dict[int, int]]:
    """Derive the spec for new labels and preprocessing.

    Args:
        source: The existing model's spec.
        labels: The new output names.
        preprocessing: The new preprocessing.
        task: The new task's name. None keeps the existing one.
        units: The target scaler that the new data requires, for regression.
        new_head: Reinitialize every output, even if its label is unchanged.

    Returns:
        The new spec, and a mapping from new to old row index for the head outputs that keep their weights.
    """
    task = (task or source.task_name) if labels else "single"
    rows = _match_head_rows(labels, source.labels) if task == source.task_name and not new_head else {}
    if task == "regression":
        source_scaler = source.units.select_outputs(list(rows.values()))
        is_reusable = len(rows) == len(labels) and source_scaler.is_compatible(units)
        rows, units = (rows, source_scaler) if is_reusable else ({}, units)
    fields: dict[str, Any] = {"preprocessing": preprocessing}
    if tuple(labels) != source.labels or len(rows) < len(labels):
        fields |= {"labels": tuple(labels), "task_name": task, "units": units}
        fields |= {"calibration": None, "thresholds": {}, "metrics": {}}
    spec = replace(source, **fields)
    return (spec if spec == source else replace(spec, metrics={})), rows


def adapt_weights(weights: Weights, source: ModelSpec, spec: ModelSpec, rows: dict[int, int]) -> Weights:
    """Return `weights` with the input and heads of `source` adapted to `spec`. `rows` comes from `adapt_spec`."""
    old_weights, added = split_added_weights(weights)
    old_weights, meta_net = _adapt_input(old_weights, source, spec), spec.build_meta_network()
    keys, stem = meta_net.state_dict().keys(), old_weights[f"{source.stem}.weight"]
    weights = {key: value for key, value in old_weights.items() if key in keys}
    for head in get_architecture(spec.architecture).heads if spec.labels else ():
        old_head = {name: old_weights[f"{head}.{name}"][list(rows.values())] for name in ("weight", "bias") if rows}
        if len(rows) == len(spec.labels):
            weights |= {f"{head}.{name}": value for name, value in old_head.items()}
            continue
        for name, value in (
            nn.Linear(meta_net.get_parameter(f"{head}.weight").shape[1], len(spec.labels)).state_dict().items()
        ):
            weights[f"{head}.{name}"] = value.to(stem).view(meta_net.get_parameter(f"{head}.{name}").shape)
            if rows:
                weights[f"{head}.{name}"][list(rows)] = old_head[name]
    if keys - weights.keys():  # Some networks have hidden layers in the head only if they have classes.
        weights = spec.build_network().to(stem).state_dict() | weights
    return weights | {ADDED_PREFIX + key: value for key, value in added.items()}


def _adapt_input(weights: Weights, source: ModelSpec, spec: ModelSpec) -> Weights:
    """Adapt the network `weights` of `source` to the channel count and input size of `spec`."""
    channels, stem = len(spec.preprocessing.mean), weights[f"{source.stem}.weight"]
    if not isinstance(spec.family, GenericFamily):
        return weights | {f"{source.stem}.weight": adapt_input_conv(channels, stem, stem.shape[1])}
    if spec.net_args == source.net_args:
        return weights
    cfg = {"state_dict": weights, "num_classes": len(source.labels)}
    is_fixed = spec.family.has_fixed_size
    built_shape = (
        source.preprocessing.shape if is_fixed else spec.family.get_parent_cfg(spec.architecture).input_size[1:]
    )
    cfg["input_size"] = (len(source.preprocessing.mean), *built_shape)
    try:
        adapted = spec.family.load_weights(cfg, num_classes=len(source.labels), **spec.net_args)
    except (AssertionError, RuntimeError, ValueError) as error:
        old, new = (
            f"{len(item.mean)} channels at {item.size_label}" for item in (source.preprocessing, spec.preprocessing)
        )
        raise ZooError(
            f"The weights of {spec.architecture} are for {old}, and cannot be adapted to {new}. Omit image_size and "
            "in_chans, or pass pretrained=False."
        ) from error
    return {
        key: value.to(stem) if value.is_floating_point() else value.to(stem.device) for key, value in adapted.items()
    }


def replace_layers(net: nn.Module, source: ModelSpec, spec: ModelSpec, weights: Weights) -> nn.Module:
    """Return `net`, the network of `source`, with the stems and heads of `spec` from `weights`, in place.

    A network that has to be built for another input size is replaced as a whole.
    """
    architecture = get_architecture(spec.architecture)
    if spec.net_args.get("img_size") != source.net_args.get("img_size"):
        return spec.build_network(weights).to(get_first_parameter(net)).train(net.training)
    meta_net = spec.build_meta_network()
    shared_names = dict(net.named_modules()).keys() & dict(meta_net.named_modules()).keys()
    for name in (*architecture.stems, *architecture.heads):
        while name and name not in shared_names:  # Without classes, the head's container may be an `nn.Identity`.
            name = name.rpartition(".")[0]
        layer = meta_net.get_submodule(name).train(net.training)
        layer.load_state_dict({key: weights[f"{name}.{key}"] for key in layer.state_dict()}, assign=True)
        net.set_submodule(name, layer)
    net.num_classes = len(spec.labels)  # type: ignore[assignment]
    return net


def _match_head_rows(labels: Sequence[str], source_labels: Sequence[str]) -> dict[int, int]:
    """Map the index of each of `labels` to the index of the same class in `source_labels`, if there is one.

    A partial overlap with ImageNet's labels is ignored: those few classes would start far ahead of the others.
    """
    indices = find_label_indices(labels, source_labels)
    rows = {row: indices[label] for row, label in enumerate(labels) if label in indices}
    is_imagenet = len(source_labels) >= IMAGENET_CLASSES and source_labels == get_pretrained_labels(len(source_labels))
    return {} if is_imagenet and len(set(rows.values())) < min(len(labels), len(source_labels)) else rows
