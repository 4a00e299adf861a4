import pytest
import torch
from support import randomize_zero_weights, shrink_resnets

import zoo


@pytest.fixture(autouse=True)
def isolate_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def make_model(monkeypatch):
    """A factory of five-block models. Conversion time grows with depth, and five blocks cover every type of `Link`."""
    shrink_resnets(monkeypatch, layers=(2, 1, 1, 1), channels=(64, 64, 64, 96))

    def build_model(block, image_size=64):
        torch.manual_seed(0)
        options = {"num_classes": 5, "image_size": image_size}
        return randomize_zero_weights(zoo.load(f"{block}_resnet18", pretrained=False, **options))

    return build_model


@pytest.fixture
def model(make_model):
    return make_model("dca_se", 32)
