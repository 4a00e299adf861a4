"""Saving and loading of a model directory: model.safetensors, config.json, the optional files and the model card."""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from zoo.data.training_record import TrainingRecord
from zoo.networks.ood import OODDetector
from zoo.utils import files
from zoo.utils.atomic_directory import commit_files, get_committed_path, reset_directory
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.overwrite_check import (
    HTML_REPORT,
    MODEL_CONFIG,
    FileType,
    check_overwrite,
    define_file_type,
    has_file_type,
)
from zoo.weights import migrations, model_card
from zoo.weights.card_merge import Card
from zoo.weights.head_rescaling import fuse_target_scaler, unfuse_target_scaler
from zoo.weights.spec import Metrics, ModelSpec, get_attention_status
from zoo.weights.state_dict import ADDED_PREFIX, Weights, are_finite, split_added_weights
from zoo.weights.timm_format import convert_from_timm, convert_to_timm, format_timm_config

WEIGHTS_FILE, CONFIG_FILE, CARD_FILE = "model.safetensors", "config.json", "README.md"
ADDED_WEIGHTS_FILE, RECORD_FILE, SPLIT_FILE = "added.safetensors", "trained_on.digests", "split.json"
DETECTOR_FILE = "ood.safetensors"
OPTIONAL_FILES = (ADDED_WEIGHTS_FILE, RECORD_FILE, DETECTOR_FILE)
METRICS_FILE, REPORT_FILE = "metrics.json", "report.html"
RESULT_FILE_TYPES = {
    METRICS_FILE: define_file_type("a run's metrics", rb'\n  "train_samples": ', max_bytes=-1),
    REPORT_FILE: HTML_REPORT,
}
"""The files of a run that describe its saved model."""
_RESULT_FIELDS = ("weights_id", "added_sha256", "labels", "thresholds", "preprocessing", "metrics")
_STAGING_DIRECTORY = ".zoo-saving"
_FORMAT_1_STAGED_GLOB = ".zoo-staged-*"
"""Matches the weights file of a format 1 save that was killed between its two renames."""


def compute_sha256(content: bytes) -> str:
    """Return the hexadecimal SHA-256 digest of `content`."""
    return hashlib.sha256(content).hexdigest()


def serialize_model(spec: ModelSpec, weights: Weights, metrics: Metrics | None = None) -> dict[str, bytes]:
    """Serialize the files of a model directory or Hub repository.

    Args:
        spec: The model's description. Its metrics are dropped unless its hashes match `weights`.
        weights: The weights, as `gather_weights` returns them.
        metrics: Metrics measured on `weights`, which replace those of `spec`.

    Returns:
        The content of each file, by file name.

    Raises:
        ZooError: `weights` do not match the network of `spec`.
    """
    net = spec.build_network(weights)  # Rejects weights that could not be loaded again.
    net_weights, added = split_added_weights(fuse_target_scaler(spec, weights))
    content = {WEIGHTS_FILE: safetensors.torch.save(net_weights, {"format": "pt"})}
    digest = weights_id = compute_sha256(content[WEIGHTS_FILE])
    if (timm_model := convert_to_timm(spec, net_weights)) and timm_model.weights.keys() != net_weights.keys():
        content[WEIGHTS_FILE] = safetensors.torch.save(timm_model.weights, {"format": "pt"})
        digest = compute_sha256(content[WEIGHTS_FILE])
    if added:
        content[ADDED_WEIGHTS_FILE] = safetensors.torch.save({ADDED_PREFIX + k: v for k, v in added.items()})
    if spec.trained_on:
        # The hash invalidates the record if a model without one is copied into the directory.
        content[RECORD_FILE] = safetensors.torch.save(spec.trained_on.to_tensors(), {"weights": digest})
    if detector := spec.get_detector(weights):
        content[DETECTOR_FILE] = safetensors.torch.save(detector.state_dict())
    digests = {name: compute_sha256(content[name]) for name in OPTIONAL_FILES if name in content}
    is_unchanged = (weights_id, digests.get(ADDED_WEIGHTS_FILE)) == (spec.weights_id, spec.added_sha256)
    spec = replace(
        spec,
        metrics=metrics or (spec.metrics if is_unchanged else {}),
        weights_sha256=digest,
        state_sha256=None if weights_id == digest else weights_id,
        added_sha256=digests.get(ADDED_WEIGHTS_FILE),
        record_sha256=digests.get(RECORD_FILE),
        detector_sha256=digests.get(DETECTOR_FILE),
    )
    card = model_card.render_card(spec, get_attention_status(spec, net), are_finite(weights.values()), bool(timm_model))
    config = files.format_json(format_timm_config(spec, timm_model))
    return content | {CONFIG_FILE: config.encode(), CARD_FILE: card.encode()}


def check_save_directory(directory: Path, overwrite: bool = True) -> None:
    """Raise `ZooError` if saving to `directory` would replace files that do not belong to a zoo model.

    With `overwrite=False`, an existing zoo model is also an error.
    """
    config = get_committed_path(directory, CONFIG_FILE)
    check_overwrite(config, MODEL_CONFIG, overwrite)
    weights_type = FileType("a zoo model's", lambda path: config.is_file())
    for name in (WEIGHTS_FILE, *OPTIONAL_FILES):
        check_overwrite(directory / name, weights_type)


def save_model(directory: Path, spec: ModelSpec, weights: Weights, metrics: Metrics | None = None) -> None:
    """Save a model to `directory` atomically. The caller must be the directory's only writer.

    The user's edits of the model card are kept. A run's metrics.json and report.html are removed if they describe
    another model. See `serialize_model` for `spec`, `weights` and `metrics`.
    """
    check_save_directory(directory)
    content = serialize_model(spec, weights, metrics=metrics)
    staging = reset_directory(directory / _STAGING_DIRECTORY)
    try:
        for name, data in content.items():
            files.write_atomic(staging / name, data)
        merge_staged_card(directory, staging)
        stale_names = [*OPTIONAL_FILES, *(path.name for path in directory.glob(_FORMAT_1_STAGED_GLOB))]
        if not _has_same_results(directory, content[CONFIG_FILE]):
            stale_names += [name for name, type_ in RESULT_FILE_TYPES.items() if has_file_type(type_, directory / name)]
        commit_files(staging, remove=[name for name in stale_names if name not in content])
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _has_same_results(directory: Path, config: bytes) -> bool:
    """Return whether the model in `directory` has the outputs and metrics of the config.json `config`."""
    with suppress(OSError, ZooError):
        old, new = (parse_spec(text, str(directory)) for text in ((directory / CONFIG_FILE).read_bytes(), config))
        return all(getattr(old, name) == getattr(new, name) for name in _RESULT_FIELDS)
    return False


def merge_staged_card(directory: Path, staging: Path) -> None:
    """Merge the user's edits of the model card in `directory` into the generated card in `staging`.

    If the user wrote the whole card, the staged one is deleted instead.
    """
    card = Card.parse(read_card(directory))
    if not card.blocks and not card.header:
        return
    if card.blocks and not model_card.is_derived(card):
        (staging / CARD_FILE).unlink(missing_ok=True)
    elif generated := read_card(staging):
        if card.error:
            log.warning("The YAML metadata of %s is invalid, and was not updated.", directory / CARD_FILE)
        card = model_card.refresh_card(card, Card.parse(generated), model_card.get_chosen_license(card))
        files.write_atomic(staging / CARD_FILE, card.format().encode(errors="surrogateescape"))


def read_card(directory: Path) -> str:
    """Return the model card in `directory`, or an empty string. Bytes that are not UTF-8 become surrogates."""
    path = get_committed_path(directory, CARD_FILE)
    return path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""


def read_matching_card(directory: Path, config: bytes) -> str:
    """Return the card in `directory` if it is generated, and describes the weights of the config.json `config`."""
    with suppress(OSError, ZooError):
        texts = (get_committed_path(directory, CONFIG_FILE).read_bytes(), config)
        old, new = (parse_spec(text, str(directory)).weights_id for text in texts)
        if old == new and model_card.is_derived(Card.parse(card := read_card(directory))):
            return card
    return ""


def parse_spec(content: bytes, source: str) -> ModelSpec:
    """Parse the `content` of a config.json. `source` names the model in the `ZooError` for invalid content."""
    try:
        return ModelSpec.from_config(json.loads(content), source)
    except (ValueError, RecursionError) as error:
        raise ZooError(f"The {CONFIG_FILE} of {source} is not valid JSON: {error}.") from error


def read_model(directory: Path) -> tuple[ModelSpec, Weights]:
    """Read the spec and weights saved in `directory`. Raise `ZooError` if a file is missing or corrupt."""
    if not (path := get_committed_path(directory, CONFIG_FILE)).is_file():
        raise ZooError(f"{directory} is not a saved model: it has no {CONFIG_FILE}.")
    spec = parse_spec(config := path.read_bytes(), str(directory))
    tensors = {WEIGHTS_FILE: _read_verified_weights(directory, WEIGHTS_FILE, spec.weights_sha256)}
    if spec.added_sha256:
        tensors[ADDED_WEIGHTS_FILE] = _read_verified_weights(directory, ADDED_WEIGHTS_FILE, spec.added_sha256)
    if spec.detector_sha256 and get_committed_path(directory, DETECTOR_FILE).exists():  # The user may delete it.
        tensors[DETECTOR_FILE] = _read_verified_weights(directory, DETECTOR_FILE, spec.detector_sha256)
    spec, weights = deserialize_model(spec, tensors)
    if migrations.is_format_1(json.loads(config)) and (directory / SPLIT_FILE).is_file():
        return replace(spec, trained_on=migrations.read_split_record(directory / SPLIT_FILE)), weights
    return replace(spec, trained_on=read_training_record(get_committed_path(directory, RECORD_FILE), spec)), weights


def deserialize_model(spec: ModelSpec, tensors: dict[str, Weights]) -> tuple[ModelSpec, Weights]:
    """Return `spec` with its detector, and the weights as `gather_weights` does, from the `tensors` of each file."""
    weights = tensors[WEIGHTS_FILE]
    if spec.state_sha256:
        weights = convert_from_timm(weights, spec.build_meta_network())
    weights = unfuse_target_scaler(spec, weights) | tensors.get(ADDED_WEIGHTS_FILE, {})
    if DETECTOR_FILE in tensors:
        try:
            spec = spec.bind_detector(OODDetector(**tensors[DETECTOR_FILE]), weights)
        except (TypeError, ValueError) as error:
            raise ZooError(f"{DETECTOR_FILE} is corrupt: {error} Copy the model again, or remove this file.") from error
    return spec, weights


def _read_verified_weights(directory: Path, name: str, digest: str | None) -> Weights:
    for path in (get_committed_path(directory, name), *directory.glob(_FORMAT_1_STAGED_GLOB)):
        if path.is_file() and compute_sha256(content := path.read_bytes()) == digest:
            return safetensors.torch.load(content)
    raise ZooError(
        f"{directory / name} is missing or does not match the SHA-256 in {CONFIG_FILE}. Copy the model again."
    )


def read_training_record(path: Path, spec: ModelSpec) -> TrainingRecord:
    """Read the training record at `path`. Return that of `spec` if the file is missing or belongs to other weights."""
    if not path.is_file():
        return spec.trained_on
    try:
        with safetensors.safe_open(path, "pt") as file:
            if file.metadata()["weights"] != spec.weights_sha256:
                return spec.trained_on
            return TrainingRecord.from_tensors({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ZooError(f"{path} is corrupt. Copy the model again, or remove this file.") from error
