"""Architecture metadata of a third-party checkpoint, from its config.json, its training arguments and its file name."""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_data_config
from timm.models import PretrainedCfg

from zoo.data.preprocessing import Preprocessing
from zoo.utils.errors import ZooError
from zoo.weights.serialization import CONFIG_FILE

_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, AssertionError, RecursionError)
_SIZE_ARGS = ("val_crop_size", "crop_size", "img_size", "image_size", "input_size")
_DCANET_NAME = re.compile(r"(dca_)?(se|cbam|gc|sk2|sk(?=_mobile)|getheta)_(resnet\d+|mobilenet_v2|mnasnet1_0)(?:r8)?")
_DCANET_WORDS = {"getheta": "ge", "sk2": "sk", "mobilenet_v2": "mobilenetv2_100", "mnasnet1_0": "mnasnet_100"}


@dataclass(frozen=True)
class CheckpointMetadata:
    """What one source states about the network in a checkpoint.

    Attributes:
        source: The origin of the metadata, for error messages.
        name: The model name, possibly with a tag.
        arguments: Keyword arguments of `timm.create_model`.
        is_authoritative: Whether it certainly describes this file and uses timm's names. Other metadata is a hint,
            which can only cause a rejection.
        labels: The class names, if stated.
        preprocessing: The evaluation transform, if stated.
        is_stored_name: Whether `name` is what a training script stored as its model's name.
        descriptions: Free text that may mention a variant of the network.
    """

    source: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    is_authoritative: bool = False
    labels: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    is_stored_name: bool = False
    descriptions: tuple[str, ...] = ()


def collect_metadata(path: Path, content: dict[Any, Any], architecture: str | None) -> list[CheckpointMetadata]:
    """Return the metadata of the checkpoint `content` loaded from `path`, most reliable first.

    Hints are returned only if there is no authoritative metadata. A user's `architecture` is authoritative and last.
    """
    candidates = [*_read_timm_config(path), *_parse_checkpoint_args(content, path), *_parse_file_name(path)]
    authoritative = [metadata for metadata in candidates if metadata.is_authoritative]
    if architecture:
        name = _translate_dcanet_name(architecture)
        return [*authoritative, CheckpointMetadata("--architecture", name, is_authoritative=True)]
    return authoritative or candidates


def _translate_dcanet_name(name: str) -> str:
    """Return the zoo's name for a model name of DCANet's code, such as getheta_resnet50. Others are unchanged."""
    if not (match := _DCANET_NAME.fullmatch(name)):
        return name
    return (match[1] or "") + "_".join(_DCANET_WORDS.get(word, word) for word in match.groups()[1:])


def resolve_timm_preprocessing(name: str, args: dict[str, Any]) -> Preprocessing:
    """Return the preprocessing that timm's train.py uses for the model `name` with the arguments `args`."""
    try:
        cfg = timm.get_pretrained_cfg(name)
    except RuntimeError:  # A tag that timm no longer has.
        cfg = timm.get_pretrained_cfg(name.partition(".")[0])
    return Preprocessing.from_timm(resolve_data_config(args, (cfg or PretrainedCfg()).to_dict()))


def _read_timm_config(path: Path) -> list[CheckpointMetadata]:
    """Read the config.json next to `path`. It is authoritative only if `path` has a standard Hub file name."""
    if not (config_path := path.with_name(CONFIG_FILE)).is_file():
        return []
    is_authoritative = path.stem in ("model", "pytorch_model")
    try:
        config = json.loads(config_path.read_bytes())
        arguments = {"global_pool": config.get("global_pool")} | (config.get("model_args") or {})
        metadata = CheckpointMetadata(str(config_path), str(config["architecture"]), arguments)
        if not is_authoritative:
            return [metadata]
        names = config.get("label_names") or ()
        if isinstance(names, dict):  # Keyed by class index, possibly with gaps.
            names = [names.get(str(i), str(i)) for i in range(min(config["num_classes"], 10**6))]
        preprocessing = Preprocessing.from_timm(config["pretrained_cfg"])
        return [replace(metadata, is_authoritative=True, labels=tuple(names), preprocessing=preprocessing)]
    except _PARSE_ERRORS as error:
        if not is_authoritative:
            return []
        raise ZooError(f"{config_path} is not a timm config: {error!r}. Move or remove it.") from error


def _get_training_args(content: dict[Any, Any]) -> dict[Any, Any]:
    args = content.get("args", content.get("hyper_parameters"))
    args = vars(args) if isinstance(args, argparse.Namespace) else args
    return args if isinstance(args, dict) else {}


def read_preprocessing_fields(content: dict[Any, Any]) -> dict[str, Any]:
    """Return the fields of `Preprocessing` that the training arguments in the checkpoint `content` state."""
    args, fields = _get_training_args(content), dict[str, Any]()
    if size := next((args[name] for name in _SIZE_ARGS if isinstance(args.get(name), int) and args[name] >= 32), None):
        fields["size"] = size
        if isinstance(resize_size := args.get("val_resize_size"), int) and resize_size >= size:
            fields["crop_pct"] = size / resize_size
    if args.get("interpolation") in ("bilinear", "bicubic"):
        fields["interpolation"] = args["interpolation"]
    return fields


def _parse_checkpoint_args(content: dict[Any, Any], path: Path) -> list[CheckpointMetadata]:
    """Parse `args` and `arch`. timm's train.py stores both; other training scripts store one of them."""
    args = _get_training_args(content)
    stored_names = (args.get("model"), args.get("arch"), content.get("arch"))
    names = [re.sub("^hf[-_]hub:timm/", "", name) for name in stored_names if isinstance(name, str)]
    is_timm = "args" in content and isinstance(args.get("model"), str) and {"gp", "model_kwargs"} & args.keys()
    if not is_timm:
        hints = [
            CheckpointMetadata("the checkpoint", _translate_dcanet_name(name), is_stored_name=True) for name in names
        ]
        return [*hints, CheckpointMetadata("the checkpoint", "", descriptions=tuple(_iter_settings(args)))]
    try:
        arguments = {"global_pool": args.get("gp"), "bn_eps": args.get("bn_eps")}
        arguments |= args.get("model_kwargs") or {}
        preprocessing = resolve_timm_preprocessing(names[0], args)
    except _PARSE_ERRORS as error:
        raise ZooError(f"The `args` in {path} are invalid for timm: {error!r}. Save only its state_dict.") from error
    return [CheckpointMetadata("the checkpoint", names[0], arguments, True, preprocessing=preprocessing)]


def _iter_settings(args: dict[Any, Any]) -> Iterator[str]:
    """Yield the one-word values in `args`, and the name of each argument that is or contains True."""
    for name, value in args.items():
        if isinstance(value, str) and value.isidentifier():
            yield value
        elif any(item is True for item in (value if isinstance(value, list | tuple) else [value])):
            yield str(name)


def _parse_file_name(path: Path) -> list[CheckpointMetadata]:
    """Take the model name from the start of the file name, as in resnetblur50-84f4748f.pth."""
    prefixes = [path.name[: separator.start()] for separator in re.finditer(r"[-_. ]|$", path.name)]
    model_names = [prefix for prefix in prefixes if timm.is_model(prefix)]
    name = model_names[-1] if model_names else prefixes[0]
    return [CheckpointMetadata("the file name", name, descriptions=(path.name,))]
