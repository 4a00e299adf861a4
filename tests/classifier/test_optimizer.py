"""Tests of the optimizer's parameter groups, and of `StackedMuon` against timm's Muon."""

import math
from unittest import mock

import pytest
import timm.optim
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import compute_relative_error, make_random_tensor

import zoo
from zoo.classifier.muon import StackedMuon
from zoo.classifier.optimizer import build_optimizer
from zoo.utils import hardware


def get_group_settings(model, key, **recipe):
    """Return the optimizer setting `key` of each parameter, by the parameter's name."""
    groups = build_optimizer(model, zoo.Recipe(**recipe)).param_groups
    values = {parameter: group[key] for group in groups for parameter in group["params"]}
    return {name: values[parameter] for name, parameter in model.net.named_parameters()}


def test_early_lr_ratio_applies_to_convolutions_of_stem_and_first_stage(model):
    lrs = get_group_settings(model, "lr", lr=1, relative_conv_lr=None, early_lr_ratio=0.25)
    expected = ["conv1.weight", *(f"layer1.{block}.conv{index}.weight" for block in (0, 1) for index in (1, 2))]
    assert {name: lr for name, lr in lrs.items() if lr != 1} == dict.fromkeys(expected, 0.25)


@pytest.mark.parametrize("decay_norms", [False, True])
def test_weight_decay_skips_norms_and_biases_unless_decay_norms(decay_norms, model):
    decays = get_group_settings(model, "weight_decay", weight_decay=0.5, decay_norms=decay_norms)
    assert decays == {name: 0.5 * (decay_norms or p.ndim > 1) for name, p in model.net.named_parameters()}


@pytest.mark.parametrize("algo", ["muon", "adamuon"])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("lr_rule", ["match_rms_adamw", None])
def test_unstacked_muon_and_adamw_fallback_match_timm_weights_and_state(algo, nesterov, lr_rule, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)  # Selects the same iterations as timm's.
    options = {"algo": algo, "nesterov": nesterov, "adjust_lr_fn": lr_rule, "conv_mode": "batched"}
    results = []
    for optimizer_class in (StackedMuon, timm.optim.Muon):
        # The depthwise kernel, the bias and the flagged group use AdamW.
        weights = [torch.ones(shape) for shape in ((8, 4, 3, 3), (16, 8), (8, 1, 3, 3), (8,), (8, 8))]
        groups = [{"params": weights[:-1]}, {"params": weights[-1:], "use_fallback": True}]
        optimizer = optimizer_class(groups, weight_decay=0.1, fallback_lr_scale=0.5, **options)
        for step in range(3):
            for weight in weights:
                weight.grad = make_random_tensor(*weight.shape, seed=step)
            optimizer.step()
        results.append((weights, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results)


@given(
    shape=st.sampled_from([(8, 4, 3, 3), (40, 8), (16, 16), (8, 64, 1, 1), (300, 16, 3, 3)]),
    steps=st.integers(1, 6),
    options=st.sampled_from([{}, {"conv_mode": "batched"}, {"scale_eps": True}, {"nesterov": True}]),
    bf16=st.booleans(),
)
def test_stacked_muon_matches_timm(shape, steps, options, bf16):
    updates = []
    for optimizer_class in (StackedMuon, timm.optim.Muon):
        weights = [torch.ones(size) for size in (shape, (8, 8), shape)]
        weights[0] = weights[0].to(memory_format=torch.channels_last) if shape[2:] else weights[0]
        optimizer = optimizer_class(weights, ns_steps=steps, weight_decay=0.1, **options)
        for step in range(2):
            for index, weight in enumerate(weights):
                weight.grad = make_random_tensor(*weight.shape, seed=3 * step + index)
            with mock.patch.object(hardware, "has_bf16", return_value=bf16):
                optimizer.step()
        updates.append(torch.cat([(weight - 1).flatten() for weight in weights]))
    assert compute_relative_error(*updates) < 10 * torch.finfo(torch.bfloat16).eps  # timm iterates in bfloat16.


def test_muon_resumes_from_state_in_another_memory_format():
    results = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        weight = torch.ones(4, 2, 3, 3)
        weight.grad = make_random_tensor(*weight.shape)
        (first := StackedMuon([{"params": [weight], "use_fallback": True}])).step()
        weight = weight.to(memory_format=memory_format)
        weight.grad = make_random_tensor(*weight.shape, seed=1).to(memory_format=memory_format)
        (second := StackedMuon([weight])).load_state_dict(first.state_dict())
        second.step()
        results.append(weight)
    torch.testing.assert_close(*results)


def test_muon_keeps_optimizer_args_and_uses_float32_without_bf16(model, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)
    optimizer = build_optimizer(model, zoo.Recipe(optimizer="nmuon", optimizer_args={"ns_steps": 2}))
    assert all(group["nesterov"] and group["ns_steps"] == 2 for group in optimizer.param_groups)
    model(make_random_tensor(2, 3, 32, 32)).sum().backward()
    dtypes = set()

    class DtypeRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            dtypes.add(getattr(result, "dtype", None))
            return result

    with DtypeRecorder():
        optimizer.step()
    assert torch.float32 in dtypes and torch.bfloat16 not in dtypes


@pytest.mark.parametrize("name", ["momentum", "sgd", "adamw"])
def test_first_step_skipped_by_grad_scaler_has_no_effect(name, model):
    duplicate, results = model.copy(), []
    for net, gradients in ((model, [math.inf, 1]), (duplicate, [1])):
        optimizer = build_optimizer(net, zoo.Recipe(optimizer=name))
        scaler = torch.amp.GradScaler("cpu")
        for gradient in gradients:
            optimizer.zero_grad()
            scaler.scale(gradient * net.net.fc.weight.sum()).backward()
            nan_tensors = [torch.full_like(net.net.fc.weight, math.nan) for _ in range(9)]
            del nan_tensors  # An uninitialized buffer that reuses this memory contains NaN.
            scaler.step(optimizer)
            scaler.update()
        results.append(net.net.fc.weight)
    torch.testing.assert_close(*results)
