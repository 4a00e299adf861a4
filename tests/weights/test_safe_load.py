"""Loading of checkpoints that pickle third-party classes or use a legacy format, without executing code."""

import collections
import datetime
import enum
import os
import pathlib
import sys
import tarfile
import types
import zipfile
from functools import partial

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.fabric.utilities import AttributeDict
from support import has_same_weights, make_random_tensor

import zoo
from zoo.weights.importers.safe_load import load_checkpoint, load_with_stubs


class CreatesFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Mode(enum.Enum):
    FAST = 1


class History(list):
    pass


@pytest.mark.parametrize("zipped", [True, False])
def test_unknown_objects_are_stubbed_and_no_code_runs(zipped, tmp_path, monkeypatch):
    reference, path = timm.create_model("resnet18", num_classes=2), tmp_path / "checkpoint.pth"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "apex", apex := types.ModuleType("apex"))
        apex.LossScaler = type("LossScaler", (), {"__module__": "apex"})
        (scaler := apex.LossScaler()).cur_scale = torch.tensor(128.0)
        content = {
            "optimizer": {"loss_scaler": scaler, "state": collections.defaultdict(dict, a={})},
            "hyper_parameters": AttributeDict(lr=0.1, root=pathlib.Path("data"), spec="mine"),
            "scores": [np.float64(1), np.arange(3), History([1, 2]), collections.deque([1])],
            "more": {Mode.FAST: {Mode.FAST}, "at": datetime.datetime(2020, 1, 1), "type": int},
            "hook": CreatesFileOnUnpickle(tmp_path / "ran"),
            "state_dict": reference.state_dict(),
        }
        torch.save(content, path, _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    assert has_same_weights(zoo.convert(path).net, reference)
    with pytest.raises(zoo.ZooError, match=r"would run code \(apex\.LossScaler"):
        load_checkpoint(path)  # The strict loader, which resume uses.
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_omegaconf_config_is_stubbed(tmp_path):
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"model": {"depth": 18}, "sizes": [1, 2], "to": "${sizes}"})
    torch.save({"cfg": config, "weight": torch.ones(2)}, tmp_path / "checkpoint.pth")
    assert load_with_stubs(tmp_path / "checkpoint.pth")[0]["weight"].tolist() == [1, 1]


def test_state_dict_that_requires_code_is_rejected(tmp_path):
    torch.save({"state_dict": CreatesFileOnUnpickle(tmp_path / "ran")}, tmp_path / "checkpoint.pth")
    with pytest.raises(zoo.ZooError, match=r"would run code \(_?io\.open"):
        zoo.convert(tmp_path / "checkpoint.pth")
    assert not (tmp_path / "ran").exists()


@given(
    dtype_names=st.lists(st.sampled_from(["float64", "float16", "bfloat16", "int64", "int8", "bool"]), min_size=1),
    view_count=st.sampled_from([1, 300]),  # With 300, the memo indices exceed one byte.
    kept_fraction=st.floats(0, 0.99),
)
def test_legacy_format_round_trips_and_truncation_is_detected(dtype_names, view_count, kept_fraction, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "old.pth"
    tensors = [make_random_tensor(i, 3, seed=i).to(getattr(torch, name)) for i, name in enumerate(dtype_names)]
    content = {"tensors": tensors, "views": [tensors[-1].T[1:] for _ in range(view_count)]}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_checkpoint(path), content, rtol=0, atol=0)
    os.truncate(path, int(kept_fraction * path.stat().st_size))
    with pytest.raises(zoo.ZooError, match="corrupt"):
        load_checkpoint(path)


def save_as_torchscript(net, path):
    """Add the zip entry by which torch detects TorchScript, which it can no longer write."""
    torch.save(net.state_dict(), path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{path.stem}/constants.pkl", b"")


def save_as_tar(net, path):
    with tarfile.open(path, "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "message"),
    [
        (torch.save, r"would run code \(torch\.nn\.modules\.linear\.Linear"),
        (lambda net, path: torch.save(net, path, _use_new_zipfile_serialization=False), "pickled nn"),
        (lambda net, path: torch.save(net.state_dict(), path, pickle_protocol=4), "protocol 4"),
        (save_as_torchscript, "TorchScript"),
        (save_as_tar, "original tar format"),
        (partial(torch.save, pickle_protocol=4, _use_new_zipfile_serialization=False), "protocol 4"),
        (lambda net, path: torch.save({"cwd": os.getcwd}, path), "getcwd"),
        (lambda net, path: torch.save([1], path), "no state dict"),
    ],
)
def test_unsafe_formats_are_reported_by_name(save, message, tmp_path):
    save(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    with pytest.raises(zoo.ZooError, match=message):
        zoo.convert(tmp_path / "model.pt")
