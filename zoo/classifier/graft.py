"""`zoo.graft`: insertion of neutral attention blocks into a trained network, without changing its outputs."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from zoo.attention import BLOCKS
from zoo.classifier.model import Classifier, load
from zoo.data.labels import get_pretrained_labels
from zoo.data.preprocessing import Preprocessing
from zoo.networks import architectures
from zoo.networks.stages import normalize_stage_option
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.utils.private_api import unwrap_compiled
from zoo.weights import manifest
from zoo.weights.graft import build_graft_weights
from zoo.weights.importers.architecture_detection import detect_architecture
from zoo.weights.importers.compatibility import describe_layers
from zoo.weights.resolver import is_model_name
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights, copy_to_cpu, gather_weights


def graft(
    parent: PathLike | nn.Module, block: str, *, attention_stages: Sequence[int] | None = None, **attention_args: Any
) -> Classifier:
    """Insert neutral attention blocks into a network that has none.

    Args:
        parent: A timm name, with or without a tag; a saved model; or a network or classifier in memory, which is
            not modified.
        block: The attention block's name, such as "dca_se".
        attention_stages: The stages that get attention, counted from 1. By default, all.
        attention_args: Keyword arguments for the block.

    Returns:
        A classifier with the same logits, preprocessing and labels as `parent`.

    Raises:
        ZooError: `block` is unknown, `parent` already has attention or is not a supported architecture, or the
            graft does not reproduce its logits.
    """
    _check_block(block)
    options = {"attention_args": attention_args} if attention_args else {}
    options |= normalize_stage_option({"attention_stages": attention_stages})
    if is_model_name(parent):
        entry = manifest.get_entry(str(parent))  # Without the parent's tag, the name might select trained attention.
        name, dot, tag = (entry.name if entry else str(parent)).partition(".")
        return load(f"{_get_graft_name(block, name)}{dot and '.' + manifest.GRAFT_TAG_PREFIX}{tag}", **options)  # type: ignore[arg-type]
    model = parent if isinstance(parent, nn.Module) else load(parent)
    if isinstance(model, Classifier):
        spec, weights = model.get_saved_spec(), gather_weights(model)
    else:
        spec, weights = _extract_spec_and_weights(unwrap_compiled(model))
    return Classifier.from_weights(*add_attention(spec, weights, block, options))


def add_attention(
    spec: ModelSpec, weights: Weights, block: str, options: dict[str, Any] | None = None
) -> tuple[ModelSpec, Weights]:
    """Return `spec` and `weights` with a neutral attention `block` added. `options` override `spec.options`."""
    _check_block(block)
    name, options = _get_graft_name(block, spec.architecture), spec.options | (options or {})
    spec = replace(spec, architecture=name, options=options)
    spec.build_meta_network()  # Validates `options`.
    return spec, build_graft_weights(weights, name, options)


def _check_block(block: str) -> None:
    if block not in BLOCKS:
        raise ZooError(f"Unknown attention block '{block}'. Choose from {', '.join(BLOCKS)}.")


def _get_graft_name(block: str, parent: str) -> str:
    """Return the architecture name for `block` on `parent`. Raise `ZooError` if there is no such graft."""
    if existing_block := architectures.get_architecture(parent).block:
        raise ZooError(f"{parent} already has {existing_block} attention; only plain networks can be grafted.")
    if architectures.get_architecture(name := f"{block}_{parent}").block != block:
        raise ZooError(f"{block} cannot be grafted onto {parent}, because {name} is the name of a timm network.")
    return name


def _extract_spec_and_weights(net: Any) -> tuple[ModelSpec, Weights]:
    """Return the spec and weights of `net`, or raise `ZooError` if it cannot be rebuilt from an architecture name."""
    weights = {key: copy_to_cpu(value) for key, value in net.state_dict().items()}
    cfg = getattr(net, "pretrained_cfg", None) or {}
    name = cfg.get("architecture") or type(net).__name__
    try:
        architectures.check_family_supported(name)
        architecture = architectures.get_architecture(name) if cfg else detect_architecture(weights, [], [])[0]
        if (stem := weights.get(f"{architecture.stem}.weight")) is None or hasattr(net, "return_layers"):
            raise ZooError("it is not a complete network. Graft the full network before extracting features.")
        class_count = len(weights.get(f"{architecture.family.head}.weight", ()))
        labels = cfg.get("label_names")
        labels = tuple(labels) if isinstance(labels, list | tuple) else ()
        stride = max(architectures.get_stage_strides(net).values()) if cfg else 32
        preprocessing = Preprocessing.from_timm(cfg) if cfg else Preprocessing()
        is_trained = any(value.any() for key, value in weights.items() if key.endswith("_mean"))
        spec = ModelSpec(
            architecture.name,
            labels if len(labels) == class_count else get_pretrained_labels(class_count),
            preprocessing.override_format(channels=stem.shape[1]),
            {"output_stride": stride} if stride < 32 else {},
            "pretrained" if is_trained else "scratch",
            base_model=cfg.get("hf_hub_id") if is_trained else None,
            license=cfg.get("license"),
        )
        _check_reproducible(net, spec, weights, compare_layers=bool(cfg))
    except ZooError as error:
        raise ZooError(f"This {name} cannot be grafted: {error}") from error
    return spec, weights


@torch.no_grad()
def _check_reproducible(net: nn.Module, spec: ModelSpec, weights: Weights, compare_layers: bool) -> None:
    """Raise `ZooError` unless `spec` and `weights` reproduce the outputs of `net` and, optionally, its layers."""
    architecture, rebuilt = architectures.get_architecture(spec.architecture), spec.build_network(weights).eval()
    actual, expected = describe_layers(net, architecture), describe_layers(rebuilt, architecture)
    for layer in actual | expected if compare_layers else ():
        if actual.get(layer) != expected.get(layer):
            raise ZooError(
                f"its {layer} is {actual.get(layer, 'absent')}, but in timm's {architecture.name} it is "
                f"{expected.get(layer, 'absent')}, so it could not be rebuilt after saving."
            )
    images = torch.randn(1, len(spec.preprocessing.mean), 64, 64, generator=torch.Generator().manual_seed(0))
    logits = deepcopy(net).cpu().float().eval()(images)
    if not torch.allclose(rebuilt(images), logits, rtol=1e-3, atol=1e-3 * float(logits.abs().max())):
        raise ZooError(f"it has the weights of a {architecture.name}, but computes different outputs.")
