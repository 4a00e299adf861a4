"""The `torch.hub` entry points."""

import torch
from support import ROOT, has_same_weights

import zoo


def test_entry_points_load_the_listed_models():
    options = {"source": "local", "num_classes": 0}
    assert has_same_weights(torch.hub.load(str(ROOT), "resnet18", **options), zoo.load("resnet18", num_classes=0))
    model = torch.hub.load(str(ROOT), "dca_se_resnet18", tag="graft_a1_in1k", **options)
    assert (model.spec.architecture, model.attention) == ("dca_se_resnet18", "neutral")
    assert torch.hub.load(str(ROOT), "load", "cbam_resnet20", pretrained=False, **options).attention == "untrained"
