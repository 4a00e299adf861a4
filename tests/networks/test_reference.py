"""Network outputs against those of the authors' code, and DCA-Triplet against its definition."""

import pytest
import torch
from support import REFERENCE_CASES, ROOT, compute_relative_error, make_random_tensor, randomize_zero_weights, vectors
from torch.nn import functional as F

import zoo

FLOAT32_EPS = torch.finfo(torch.float32).eps
FLOAT64_EPS = torch.finfo(torch.float64).eps
BLOCK_CASES = sorted((ROOT / "tests" / "reference" / "blocks").glob("*.json"))


@pytest.mark.parametrize("path", REFERENCE_CASES, ids=lambda path: path.stem)
def test_converted_checkpoint_matches_reference_logits(path, tmp_path, run_cli):
    case = vectors.read_case(path)
    vectors.write_checkpoint(case, tmp_path / "authors.pth.tar")
    assert run_cli("convert", tmp_path / "authors.pth.tar", "--out", tmp_path / "model")[0] == 0
    model, images = zoo.load(tmp_path / "model"), vectors.make_images(case)
    assert model.spec.architecture == case["model"]
    assert (model.transform.crop_pct, model.transform.interpolation) == (0.875, "bilinear")
    # In training mode, BatchNorm divides by the deviation of a small batch, which amplifies rounding errors.
    train_tolerance = (8000 if "mobile" in case["model"] else 800) * FLOAT32_EPS
    with torch.no_grad():
        assert compute_relative_error(model(images)[:, :32], case["eval"]) < 80 * FLOAT32_EPS
        channels_last_images = images.contiguous(memory_format=torch.channels_last)
        assert compute_relative_error(model(channels_last_images)[:, :32], case["eval"]) < 80 * FLOAT32_EPS
        assert compute_relative_error(model.train()(images)[:, :32], case["train"]) < train_tolerance


@pytest.mark.parametrize("path", BLOCK_CASES, ids=lambda path: path.stem)
def test_seeded_network_matches_reference_logits(path):
    case = vectors.read_case(path)
    net, images = zoo.load(case["model"], False, attention_args=case["attention_args"]).net, vectors.make_images(case)
    vectors.load_seeded_weights(net, case)
    assert sum(value.numel() for name, value in net.named_parameters() if ".blend." not in name) == case["parameters"]
    with torch.no_grad():
        assert compute_relative_error(net(images)[:, :32], case["eval"]) < 80 * FLOAT32_EPS
        train_tolerance = (8000 if "mobile" in case["model"] else 800) * FLOAT32_EPS
        assert compute_relative_error(net.train()(images)[:, :32], case["train"]) < train_tolerance


def test_all_reference_cases_are_present():
    assert (len(REFERENCE_CASES), len(BLOCK_CASES)) == (14, 12)


def compute_reference_dca_triplet(x, block, previous_state):
    """Compute the definition with explicit rotations. The planes are (H, W), (C, W) and (H, C)."""
    rotations = {"hw": (0, 1, 2, 3), "cw": (0, 2, 1, 3), "hc": (0, 3, 2, 1)}
    total, state = 0, {}
    for name, order in rotations.items():
        rotated = x.permute(order)
        planes = mixed = torch.stack((rotated.max(1).values, rotated.mean(1)), 1)
        if previous_state:
            previous_planes = previous_state[name]
            window = {"hw": (2, 2), "cw": (1, 2), "hc": (2, 1)}[name]
            if previous_state["hw"].shape[2:] != x.shape[2:]:
                previous_planes = F.avg_pool2d(previous_planes, window, ceil_mode=True)
            if previous_planes.shape != planes.shape:
                weight, bias = block.project.weight, block.project.bias
                previous_planes = (
                    weight @ previous_planes + bias[:, None] if name == "cw" else previous_planes @ weight.T + bias
                )
            mixed = block.mix[name].alpha * planes + block.mix[name].beta * previous_planes
        branch = block.branches[name]
        gate = torch.sigmoid(branch.bn(F.conv2d(mixed, branch.conv.weight, padding=3)))
        total = total + (rotated * gate).permute(order)
        state[name] = planes * gate
    return total / 3, state


@pytest.mark.parametrize("training", [False, True])
def test_dca_triplet_outputs_and_gradients_match_definition(training):
    net = randomize_zero_weights(zoo.load("dca_triplet_resnet18", pretrained=False)).net.double().train(training)
    images = make_random_tensor(3, 3, 70, 45).double()
    x, state = net.maxpool(net.bn1(net.conv1(images)).relu()), None
    for block in (*net.layer1, *net.layer2, *net.layer3, *net.layer4):
        branch = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu()))
        gated, state = compute_reference_dca_triplet(branch, block.attention, state)
        x = (gated + (x if block.downsample is None else block.downsample(x))).relu()
    expected, actual = net.fc(x.mean((2, 3))), net(images)
    assert compute_relative_error(actual, expected.detach()) < 10**5 * FLOAT64_EPS
    actual_gradient, expected_gradient = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(y.square().sum(), net.parameters())])
        for y in (actual, expected)
    )
    assert compute_relative_error(actual_gradient, expected_gradient) < 10**6 * FLOAT64_EPS
