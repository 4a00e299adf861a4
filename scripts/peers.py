"""Benchmark peers: timm's, pylocron's and the authors' attention, and literal implementations of DCA."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from zoo.attention import BLOCKS, Attended, State
from zoo.attention.dca_cbam import DCACBAM
from zoo.attention.dca_se import DCASE
from zoo.attention.dca_triplet import DCATriplet
from zoo.networks import architectures

AUTHORS_NETWORKS = {
    "cbam": ("attention-module", "model_resnet", "CBAM"),
    "triplet": ("triplet-attention", "resnet", "TripletAttention"),
}
"""The repository (of Jongchan and of landskape-ai on GitHub), the module in its MODELS directory, and `att_type`."""
_ONE = torch.tensor(1.0)


def _compute_zpool(x: Tensor) -> Tensor:
    return torch.stack((x.max(1).values, x.mean(1)), 1)


def _compute_plane_gate(gate: Any, planes: Tensor) -> Tensor:
    return gate.bn(gate.conv(planes)).sigmoid()


def _compute_global_pools(x: Tensor) -> list[Tensor]:
    pools = (functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d)
    return [pool(x, 1).flatten(1) for pool in pools]


class LiteralDCASE(DCASE):
    """DCA-SE as the paper writes it."""

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        means = mixed = functional.adaptive_avg_pool2d(x, 1).flatten(1)
        if state:
            mixed = self.norm(self.mix(means, self.project(state[0]))).relu()
        gate = self.mlp(mixed).sigmoid()
        return Attended(x * gate[..., None, None], _ONE, {}, (means * gate,))


class LiteralDCACBAM(DCACBAM):
    """DCA-CBAM that passes both full feature maps to the next block, which pools them again."""

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        pooled = _compute_global_pools(x)
        if state:
            previous = _compute_global_pools(state[0] if self.project is None else self.project(state[0]))
            pooled = [self.norm(self.mix(*pair)).relu() for pair in zip(pooled, previous, strict=True)]
        gated = x * (self.mlp(pooled[0]) + self.mlp(pooled[1])).sigmoid()[..., None, None]
        planes = _compute_zpool(gated)
        if state:
            previous_map = functional.avg_pool2d(state[1], 2, ceil_mode=True) if self.downsampled else state[1]
            planes = self.spatial_norm(self.spatial_mix(planes, _compute_zpool(previous_map))).relu()
        output = gated * _compute_plane_gate(self.spatial, planes)
        return Attended(output, _ONE, {}, (gated, output))


class LiteralDCATriplet(DCATriplet):
    """DCA-Triplet that transposes the feature map for each branch."""

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        outputs, next_state = [], []
        for index, (name, axis) in enumerate({"cw": 2, "hc": 3, "hw": 1}.items()):
            rotated = x.transpose(1, axis).contiguous() if axis > 1 else x
            planes = mixed = _compute_zpool(rotated)
            if state:
                prior = state[index]
                resized = self._resize_state(name, prior.mT).mT if name == "cw" else self._resize_state(name, prior)
                mixed = self.mix[name](planes, resized)
            gate = _compute_plane_gate(self.branches[name], mixed)
            outputs.append((rotated * gate).transpose(1, axis))
            next_state.append(planes * gate)
        return Attended((outputs[2] + outputs[0] + outputs[1]) / 3, _ONE, {}, tuple(next_state))


LITERAL_BLOCKS: dict[str, Any] = {"dca_se": LiteralDCASE, "dca_cbam": LiteralDCACBAM, "dca_triplet": LiteralDCATriplet}


def _build_pylocron_triplet(channels: int, **_: Any) -> nn.Module:
    # pylocron decorates unrelated classes with `torch.jit.script`, which torch 2.16 does not have.
    with patch.object(torch.jit, "script", lambda value: value, create=True):
        from holocron.nn import TripletAttention  # pip install --no-deps pylocron "fastprogress<1.1"

    return TripletAttention()


def build_peer(name: str) -> nn.Module:
    """Build the reference implementation of the architecture `name`, with random weights."""
    architecture = architectures.get_architecture(name)
    attention = architecture.block
    if attention in LITERAL_BLOCKS:
        original, BLOCKS[attention] = BLOCKS[attention], LITERAL_BLOCKS[attention]
        try:
            return architecture.build()
        finally:
            BLOCKS[attention] = original
    if attention == "se":
        return timm.create_model(f"se{architecture.parent}")
    layer = _build_pylocron_triplet if attention == "triplet" else attention
    return timm.create_model(architecture.parent, block_args={"attn_layer": layer})


def build_authors_network(directory: Path | None, name: str) -> nn.Module:
    """Build the ResNet `name` by running its authors' code, from its clone in `directory`."""
    architecture = architectures.get_architecture(name)
    repository, module, attention_type = AUTHORS_NETWORKS[str(architecture.block)]
    if directory is None or not (directory / repository / "MODELS").is_dir():
        raise SystemExit(f"--authors must be a directory that holds a clone of {repository}, not {directory}.")
    # Both repositories name their package MODELS.
    package = sys.modules[repository] = ModuleType(repository)
    package.__path__ = [str(directory / repository / "MODELS")]
    depth = int(architecture.parent.removeprefix("resnet"))
    return importlib.import_module(f"{repository}.{module}").ResidualNet("ImageNet", depth, 1000, attention_type)
