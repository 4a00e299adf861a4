"""Tests that the private APIs of other libraries still behave as the zoo assumes.

Those that need a model or a run are tested with their callers: the data sources and Muon in tests/classifier, the
launcher and SLURM checkpoints in tests/training, the EfficientNet blocks and sync_batchnorm in tests/networks, and
the two compiler settings in tests/deploy.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

from zoo.utils import private_api

CPU_INFO = Path("/proc/cpuinfo")


@pytest.mark.parametrize(
    "hook_type", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_has_hooks_detects_every_hook_type(hook_type):
    layer = nn.Identity()
    with getattr(layer, f"register_{hook_type}")(print):
        assert private_api.has_hooks(layer)
    with nn.modules.module.register_module_forward_hook(print):
        assert private_api.has_hooks(layer)
    assert not private_api.has_hooks(layer)


def test_batchnorm_is_the_base_of_plain_and_synchronized_norms():
    assert all(issubclass(norm, private_api.BatchNorm) for norm in (nn.BatchNorm2d, nn.SyncBatchNorm))


def test_unwrap_compiled_returns_the_original_module():
    layer = nn.Linear(1, 1)
    assert private_api.unwrap_compiled(torch.compile(layer)) is private_api.unwrap_compiled(layer) is layer


@pytest.mark.skipif(not CPU_INFO.exists(), reason="/proc/cpuinfo is not available")
def test_cpu_features_match_proc_cpuinfo():
    flags = CPU_INFO.read_text().split()
    assert private_api.has_cpu_vnni() is ("avx512_vnni" in flags)
    assert "amx_tile" in flags or not private_api.enable_amx()
