"""`zoo.grad_cam`, `zoo.gates`, `zoo.gate_histograms` and `zoo.explain`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support import has_same_weights, make_random_tensor, randomize_zero_weights

import zoo
from zoo.attention import BLOCKS
from zoo.deploy.verification import get_sample_photo
from zoo.interpretability.hooks import capture_activations


@pytest.mark.parametrize(
    ("image_size", "offset"),
    [((448, 448), (20, 230)), ((448, 448), (230, 20)), ((800, 448), (400, 230)), ((448, 800), (20, 196))],
)
def test_grad_cam_maximum_is_on_the_object(image_size, offset):
    model = zoo.load("dca_se_resnet18")
    image, mask = Image.new("RGB", image_size, "gray"), Image.new("RGB", image_size)
    image.paste(Image.open(get_sample_photo()).resize((200, 200)), offset)
    mask.paste("white", (*offset, offset[0] + 200, offset[1] + 200))
    object_mask = model.transform.pixels(mask)[0] > 128
    assert object_mask.float().mean() < 0.25
    cam = zoo.grad_cam(model, model.transform(image)[None], "bow tie")["layer4"][0]
    assert object_mask.flatten()[cam.argmax()]
    assert cam[object_mask].mean() > 3 * cam[~object_mask].mean()


@pytest.mark.parametrize("block", [name for name in BLOCKS if not name.endswith(("gc", "sk", "simam"))])
def test_captured_gates_reproduce_block_output(block):
    model, captured = randomize_zero_weights(zoo.load(f"{block}_resnet18", pretrained=False)), {}
    backbone_block = model.net.layer2[0]
    for name, module in {
        "branch": backbone_block.bn2,
        "shortcut": backbone_block.downsample,
        "output": backbone_block,
    }.items():
        module.register_forward_hook(lambda _, __, y, name=name: captured.update({name: y}))
    gates = list(zoo.gates(model, make_random_tensor(2, 3, 48, 64))["layer2.0"].values())
    stacked = torch.stack(torch.broadcast_tensors(*gates))
    scale = stacked.mean(0) if "triplet" in block else stacked.prod(0)
    torch.testing.assert_close((captured["branch"] * scale + captured["shortcut"]).relu(), captured["output"])


def test_grad_cam_accepts_uint8_images_and_any_integer_label(model, shapes_directory):
    pixels = model.transform.pixels(shapes_directory / "square" / "000.png")[None]
    expected = zoo.grad_cam(model, model.transform.normalize_pixels(pixels), "square")
    assert not torch.equal(expected["layer1"], zoo.grad_cam(model, pixels, 0)["layer1"])
    for index in (1, np.int64(1), torch.tensor(1), torch.tensor([1])):
        torch.testing.assert_close(zoo.grad_cam(model, pixels, index), expected)


def test_histograms_count_every_gate(model, shapes_directory):
    paths = sorted(shapes_directory.glob("*/*.png"))
    counts = zoo.gate_histograms(model, paths, bins=2)["channel"]["layer3"]
    gates = zoo.gates(model, torch.stack([model.transform(path) for path in paths]))
    values = torch.cat([gates[block]["channel"].flatten() for block in ("layer3.0", "layer3.1")])
    assert counts.sum() == 30 * 2 * 256
    assert abs(counts[1] - (values >= 0.5).sum()) <= 2


def test_report_flags_neutral_attention_and_leaves_models_unchanged(shapes_directory, tmp_path):
    labels = ["$\\broken{$", "<script>猫"]
    models = [
        randomize_zero_weights(zoo.load(f"{name}_resnet18", labels=labels, image_size=64))
        for name in ("dca_cbam", "triplet")
    ]
    models.append(zoo.load("se_resnet18", labels=labels, image_size=64))
    models[0].save_pretrained(tmp_path / "before")
    models[0].train()
    for label in labels:
        html = zoo.explain(shapes_directory / "circle", models, tmp_path / "out", label, 1, overwrite=True).read_text()
    assert models[0].training and has_same_weights(models[0], zoo.load(tmp_path / "before"))
    assert all(parameter.grad is None for parameter in models[0].parameters())
    assert "se_resnet18</b> has neutral attention" in html and "<script>" not in html
    figure_names = {path.name for path in (tmp_path / "out").glob("*.png")}
    assert figure_names == {"cam-1.png", "gates-1-1.png", "gates-1-2.png", "histograms.png"}
    assert html.count("data:image/png") == 4


def test_explain_command_validates_label_and_requires_overwrite(tmp_path, run_cli):
    command = ("explain", get_sample_photo(), "--model", "resnet18", "cbam_resnet18", "--out", tmp_path)
    assert "Did you mean" in run_cli(*command, "--label", "tench, Tinka")[2]
    assert run_cli(*command)[:2] == (0, f"{tmp_path / 'index.html'}\n")
    assert "--overwrite" in run_cli(*command)[2]


def test_hooks_ignore_forward_passes_in_other_threads(model):
    batch_sizes = []
    with capture_activations(model, ["layer1"], lambda name, module, x, y: batch_sizes.append(len(y))):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(model, make_random_tensor(3, 3, 32, 32)).result()
        model(make_random_tensor(2, 3, 32, 32))
    assert batch_sizes == [2]
