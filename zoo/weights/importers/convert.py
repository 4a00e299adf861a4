"""Conversion of a checkpoint file to a spec and weights. A network that the zoo cannot reproduce is rejected."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from zoo.data.labels import IMAGENET_CLASSES, get_imagenet_labels, make_numbered_labels
from zoo.data.preprocessing import Preprocessing
from zoo.data.training_record import TrainingRecord
from zoo.networks.architectures import Architecture
from zoo.networks.cifar import CifarResNetFamily
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.overwrite_check import MODEL_CONFIG, has_file_type
from zoo.weights import manifest, migrations
from zoo.weights.entry_spec import build_spec
from zoo.weights.importers.architecture_detection import detect_architecture, infer_io_sizes
from zoo.weights.importers.compatibility import check_compatibility
from zoo.weights.importers.gather_excite import build_gate_weights
from zoo.weights.importers.key_mapping import is_pytorchcv_layout, remap_state_dict
from zoo.weights.importers.metadata import (
    CheckpointMetadata,
    collect_metadata,
    read_preprocessing_fields,
    resolve_timm_preprocessing,
)
from zoo.weights.importers.safe_load import load_with_stubs, make_unsafe_pickle_error, unzip_checkpoint
from zoo.weights.manifest import ManifestEntry
from zoo.weights.serialization import CONFIG_FILE, SPLIT_FILE, WEIGHTS_FILE, read_model
from zoo.weights.spec import UNKNOWN_LICENSE, ModelSpec
from zoo.weights.state_dict import Weights, to_saved_keys

_WRAPPER_KEYS = ("state_dict_ema", "state_dict", "model_state_dict", "model_state", "model", "net")
_MAX_NESTING_DEPTH = 8
_PYTORCHCV_CIFAR_STATISTICS = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)}


def import_checkpoint(path: Path, architecture_name: str | None = None) -> tuple[ModelSpec, Weights]:
    """Import a third-party checkpoint, or a Lightning checkpoint or weights file of the zoo.

    Args:
        path: A PyTorch or safetensors file.
        architecture_name: The model's name in its source library, for a file that does not identify it; or
            the `name.tag` of a publisher's checkpoint in the manifest.

    Returns:
        The spec, and the weights under the zoo's keys.

    Raises:
        ZooError: The file cannot be loaded safely, or no zoo architecture computes the same outputs.
    """
    if path.name == WEIGHTS_FILE and has_file_type(MODEL_CONFIG, path.parent / CONFIG_FILE):
        return read_model(path.parent)
    content, stubbed_names = load_with_stubs(path)
    if _is_zoo_checkpoint(content):
        return _import_zoo_checkpoint(content, path)
    if not (state_dict := _find_state_dict(content)):
        if stubbed_names:
            raise make_unsafe_pickle_error(path, stubbed_names)
        raise ZooError(f"{path} has no state dict at the top level or under {format_truncated_list(_WRAPPER_KEYS, 9)}.")
    entry = _find_published_entry(path, state_dict, architecture_name)
    metadata = _describe_entry(entry) if entry else collect_metadata(path, content, architecture_name)
    weights, trusted_names = remap_state_dict(state_dict), [item.name for item in metadata if item.is_authoritative]
    try:
        weights |= (gate_weights := build_gate_weights(state_dict, weights, metadata))
        names = ["ge"] if gate_weights else [item.name for item in metadata]
        architecture, options = detect_architecture(weights, names, trusted_names)
        channels, num_classes = infer_io_sizes(weights, architecture).values()
        if entry and (architecture.name, channels, num_classes) != (entry.architecture, 3, entry.classes):
            raise ZooError(
                f"it contains {architecture.name} with {channels} input channels and {num_classes} classes, not "
                f"{entry.name}. To import it as that, run `zoo convert` without --architecture."
            )
        options |= check_compatibility(state_dict, architecture, metadata)
    except ZooError as error:
        raise ZooError(f"{path} cannot be imported: {error}") from error
    if entry:
        return replace(build_spec(entry), options=options), weights
    labels = metadata[0].labels
    if len(labels) != num_classes:
        labels = get_imagenet_labels() if num_classes == IMAGENET_CLASSES else make_numbered_labels(num_classes)
    preprocessing = metadata[0].preprocessing or replace(
        _infer_preprocessing(state_dict, architecture), **read_preprocessing_fields(content)
    )
    preprocessing = preprocessing.override_format(channels=channels)
    return ModelSpec(architecture.name, labels, preprocessing, options, "pretrained", license=UNKNOWN_LICENSE), weights


def _find_published_entry(path: Path, state_dict: Weights, name: str | None) -> ManifestEntry | None:
    """Return the publisher's checkpoint that is called `name`, or that has the SHA-1 of the file at `path`.

    Raises:
        ZooError: The checkpoint called `name` has a published SHA-1, and the file has another.
    """
    entries = {entry.name: entry for entry in manifest.load_entries().values() if entry.source == "publisher"}
    named = entries.get(name or "")
    if not (named.sha1 if named else is_pytorchcv_layout(state_dict)):
        return named
    source = unzip_checkpoint(path)
    digest = hashlib.sha1(source.read_bytes() if isinstance(source, Path) else source.getvalue()).hexdigest()
    if named and digest != named.sha1:
        raise ZooError(f"{path} has the SHA-1 {digest}, but that of {named.name} is {named.sha1}.")
    return named or next((entry for entry in entries.values() if entry.sha1 == digest), None)


def _describe_entry(entry: ManifestEntry) -> list[CheckpointMetadata]:
    """Return the metadata that the manifest states. Only pytorchcv's own model name tells where its stride is."""
    names = [entry.architecture, *[entry.accuracy["measured_model"]] * bool(entry.sha1)]
    return [CheckpointMetadata("the manifest", name, is_authoritative=True) for name in names]


def _is_zoo_checkpoint(content: Any) -> bool:
    hparams = content.get("hyper_parameters") if isinstance(content, dict) else None
    spec = hparams.get("spec") if isinstance(hparams, dict) else None
    return isinstance(spec, dict) and "zoo" in spec


def _import_zoo_checkpoint(checkpoint: dict[str, Any], path: Path) -> tuple[ModelSpec, Weights]:
    """Import a checkpoint that a Lightning `Trainer` saved for a `Classifier`."""
    migrations.upgrade_checkpoint(checkpoint)
    config = checkpoint["hyper_parameters"]["spec"]
    spec = ModelSpec.from_config(config, str(path))
    record = TrainingRecord.from_tensors(checkpoint["trained_on"])
    if migrations.is_format_1(config) and path.with_name(SPLIT_FILE).is_file():
        record = migrations.read_split_record(path.with_name(SPLIT_FILE))
    return replace(spec, trained_on=record), to_saved_keys(checkpoint["state_dict"])


def _find_state_dict(content: Any) -> Weights | None:
    """Return the state dict that is `content` or is nested in it under `_WRAPPER_KEYS`, or None."""
    for _ in range(_MAX_NESTING_DEPTH):
        if not isinstance(content, dict):
            break
        if all(isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items()):
            return content
        content = next((content[k] for k in _WRAPPER_KEYS if isinstance(content.get(k), dict)), None)
    return None


def _infer_preprocessing(state_dict: Weights, architecture: Architecture) -> Preprocessing:
    """Return the default preprocessing of the library that the keys of `state_dict` indicate."""
    has_timm_attention = any(re.search(r"\.se\.(fc1\.|conv\.weight)", key) for key in state_dict)
    if has_timm_attention and timm.is_model(name := f"{architecture.block}{architecture.parent}"):
        return resolve_timm_preprocessing(name, {})
    if any(re.search(r"conv_stem\.|conv1\.6\.", key) for key in state_dict):  # Keys specific to timm.
        return resolve_timm_preprocessing(architecture.family.parents[architecture.parent], {})
    if isinstance(architecture.family, CifarResNetFamily):
        cfg = architecture.family.get_parent_cfg(architecture.parent).to_dict()
        return Preprocessing.from_timm(cfg | _PYTORCHCV_CIFAR_STATISTICS if is_pytorchcv_layout(state_dict) else cfg)
    # The papers' reference code, pytorchcv and torchvision all use a bilinear resize to 256 and a 224 crop.
    return Preprocessing()
