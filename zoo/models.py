"""Importing this module registers the attention networks with `timm.create_model`."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import timm
from timm.models import DefaultCfg, PretrainedCfg, build_model_with_cfg, register_model, resolve_pretrained_cfg
from torch import nn

from zoo.data.preprocessing import Preprocessing
from zoo.networks import architectures
from zoo.networks.architectures import Architecture
from zoo.networks.base import Family, FeatureExtractor
from zoo.weights import hub, manifest, pretrained, resolver
from zoo.weights.state_dict import Weights, check_state_dict

__all__: list[str] = []


@cache
def _get_parent_cfgs(family: Family, parent: str) -> tuple[PretrainedCfg, dict[str, Any]]:
    """Return the default config of `parent` and timm's by tag, default first. Cached: timm deep-copies each."""
    default_cfg = family.get_parent_cfg(parent)
    tags = sorted(
        (name.partition(".")[2] for name in _TIMM_WEIGHT_NAMES[parent]), key=lambda tag: tag != default_cfg.tag
    )
    return default_cfg, {tag: timm.get_pretrained_cfg(f"{parent}.{tag}".rstrip(".")) for tag in tags}


def _build_default_cfg(architecture: Architecture) -> DefaultCfg:
    """Build timm's pretrained configs for `architecture`: the default, the manifest's tags, the parent's tags."""
    base_cfg, timm_cfgs = _get_parent_cfgs(architecture.family, architecture.parent)
    cfgs = {
        entry.name.partition(".")[2]: replace(
            base_cfg,
            **Preprocessing(**entry.preprocessing).to_timm(),
            url=entry.url or (entry.file and (manifest.BUNDLED_DIRECTORY / entry.file).as_uri()),
            test_input_size=None,
            test_crop_pct=None,
            hf_hub_id=entry.repository,
            license=entry.license,
            num_classes=entry.classes,
        )
        for entry in _MANIFEST_ENTRIES[architecture.name]
    }
    # timm's default is the first tag, which must never be a publisher's checkpoint.
    default_entry = manifest.get_entry(architecture.name) if cfgs else None
    default_tag = default_entry.name.partition(".")[2] if default_entry else next(iter(timm_cfgs), "")
    cfgs |= {tag: cfg for tag, cfg in timm_cfgs.items() if tag not in cfgs}
    cfgs = {default_tag: cfgs.get(default_tag) or replace(base_cfg, url=None, hf_hub_id=None)} | cfgs
    return DefaultCfg(deque(cfgs), cfgs)


def _group_by_architecture[T](items: Iterable[T], get_name: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_name(item).partition(".")[0]].append(item)
    return groups


_MANIFEST_ENTRIES = _group_by_architecture(manifest.load_entries().values(), lambda entry: entry.name)
_TIMM_WEIGHT_NAMES = _group_by_architecture(timm.list_pretrained(), str)
default_cfgs: dict[str, DefaultCfg] = {}
"""By architecture name. `register_model` reads this global from the entrypoint's module."""


def _filter_weights(
    arch: Architecture, entry: manifest.ManifestEntry | None, options: dict[str, Any], weights: Weights, net: nn.Module
) -> Weights:
    """Adapt pretrained `weights` to `net` and validate their keys, as timm's `pretrained_filter_fn`."""
    if entry:
        weights = pretrained.adapt_weights(entry, weights, net, options)
    # timm adapts the stem and the head itself, and then loads with strict=False, so check the keys here.
    check_state_dict(weights, net, adaptable=(f"{arch.stem}.", f"{arch.family.head}."))
    return weights


def _create_model(name: str, load_weights: bool, **kwargs: Any) -> nn.Module:
    overlay = dict(kwargs.pop("pretrained_cfg_overlay", None) or {})
    cfg = resolve_pretrained_cfg(name, kwargs.get("pretrained_cfg"), overlay)
    architecture, entry = architectures.get_architecture(name), None
    if load_weights and cfg.tag and not (cfg.source or cfg.file or cfg.state_dict):
        entry = resolver.resolve_entry(f"{name}.{cfg.tag}")
        path, options = pretrained.download_weights(entry, hub.DownloadOptions(cache_dir=kwargs.get("cache_dir")))
        overlay["file"], kwargs = str(path), options | kwargs
    return build_model_with_cfg(
        architecture.build,
        name,
        load_weights,
        pretrained_cfg_overlay=overlay,
        pretrained_filter_fn=partial(_filter_weights, architecture, entry, kwargs),
        feature_cfg={"feature_cls": FeatureExtractor, "out_indices": None},
        **kwargs,
    )


def _make_entrypoint(name: str) -> Callable[..., nn.Module]:
    def create_model(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        return _create_model(name, pretrained, **kwargs)

    create_model.__name__ = name
    return create_model


@register_model
def small_stem_network(pretrained: bool = False, parent: str = "resnet18", **kwargs: Any) -> nn.Module:
    """Build `parent` with `small_stem`, which timm's own entrypoint rejects. A saved model's config.json names this."""
    return _create_model(parent, pretrained, **kwargs | {"small_stem": True})


def register_architectures() -> None:
    """Register with timm every architecture whose name it does not know yet."""
    for architecture in architectures.iter_architectures():
        if not timm.is_model(architecture.name):
            default_cfgs[architecture.name] = _build_default_cfg(architecture)
            register_model(_make_entrypoint(architecture.name))
            __all__.clear()  # timm searches this list and appends each name, in quadratic time.


register_architectures()
