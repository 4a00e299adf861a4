"""Retrieval of a manifest entry's pretrained weights, and their adaptation to the zoo's networks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from zoo.networks.cifar import CifarResNet
from zoo.networks.generic import GenericFamily
from zoo.utils.errors import ZooError
from zoo.weights import hub, manifest
from zoo.weights.entry_spec import build_spec
from zoo.weights.graft import build_graft_weights
from zoo.weights.importers.key_mapping import remap_state_dict
from zoo.weights.manifest import ManifestEntry
from zoo.weights.publishers import fetch_checkpoint
from zoo.weights.serialization import WEIGHTS_FILE, compute_sha256
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights
from zoo.weights.timm_format import convert_from_timm


def download_weights(entry: ManifestEntry, download_options: hub.DownloadOptions) -> tuple[Path, dict[str, Any]]:
    """Get the verified safetensors file of `entry` from its source, or from the cache.

    Returns:
        The file's path, and the options of the network that it contains.

    Raises:
        ZooError: `entry` has no weights, the download fails, or the file does not match its hash.
    """
    if entry.source == "hub" and not entry.repository:
        if names := manifest.list_models(entry.architecture, tags=True):
            raise ZooError(f"{entry.architecture} has no default weights. Choose from {', '.join(names)}.")
        raise ZooError(f"No weights are published for {entry.name}. Pass pretrained=False.")
    if download_options.revision:
        raise ZooError(f"The manifest pins the revision of {entry.name}. Omit `revision`.")
    if entry.source == "package":
        return _verify_bundled_file(entry), entry.options
    if entry.source == "publisher":
        return fetch_checkpoint(entry, download_options)
    pinned = replace(download_options, revision=entry.revision)
    return hub.download_file(entry.repository, WEIGHTS_FILE, pinned, entry.sha256)[0], entry.options


def _verify_bundled_file(entry: ManifestEntry) -> Path:
    path = manifest.BUNDLED_DIRECTORY / str(entry.file)
    if not path.is_file() or compute_sha256(path.read_bytes()) != entry.sha256:
        raise ZooError(f"{path} is missing or does not match the manifest's SHA-256. Reinstall attention-zoo.")
    return path


def adapt_weights(entry: ManifestEntry, weights: Weights, net: nn.Module, options: dict[str, Any]) -> Weights:
    """Adapt the stored `weights` of `entry` to `net`: graft neutral attention, or remap trained attention's keys."""
    if options.get("small_stem") and not isinstance(net, CifarResNet):
        raise ZooError(f"The weights of {entry.name} do not support small_stem=True. Pass pretrained=False.")
    weights = {key: value.float() if value.dtype == torch.float16 else value for key, value in weights.items()}
    weights = convert_from_timm(weights, net)  # The cache and the zoo's own repositories hold saved models.
    if entry.attention == "neutral":
        return build_graft_weights(weights, entry.architecture, options)
    return remap_state_dict(weights) if entry.attention == "trained" and entry.source == "hub" else weights


def load_pretrained(
    entry: ManifestEntry, download_options: hub.DownloadOptions, options: dict[str, Any]
) -> tuple[ModelSpec, Weights]:
    """Download `entry`, and return its spec and weights for a network built with `options`."""
    spec = replace(build_spec(entry), options=entry.options | options)
    net = spec.build_meta_network()  # Validates `options` before the download.
    path, file_options = download_weights(entry, download_options)
    if isinstance(spec.family, GenericFamily):
        return spec, spec.family.load_weights({"file": str(path)}, entry.name.partition(".")[2])
    weights = adapt_weights(entry, safetensors.torch.load_file(path), net, options)
    return replace(spec, options=file_options | options), weights
