"""`zoo.export` in int8 and fp16."""

import numpy as np
import pytest
import torch
from support import add_detector, compute_relative_error, make_tiny_model

import zoo
from zoo.deploy import export
from zoo.deploy.openvino import get_core

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("openvino")


def load_batch(model, directory):
    return torch.stack([model.transform(path) for path in zoo.find_images(directory)[::6]])


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize(("precision", "max_size_ratio", "max_error"), [("fp16", 0.55, 0.002), ("int8", 0.33, 0.05)])
def test_file_is_smaller_and_matches_the_model(
    suffix, precision, max_size_ratio, max_error, model, shapes_directory, tmp_path, run_cli
):
    model.transform = zoo.Preprocessing(64)
    model.save_pretrained(tmp_path / "model")
    path, flags = tmp_path / f"small{suffix}", ["--calibration", shapes_directory] * (precision == "int8")
    exit_code, _, stderr = run_cli("export", tmp_path / "model", "--out", path, "--precision", precision, *flags)
    assert exit_code == 0, stderr
    weights_path = path.with_suffix(".bin") if suffix == ".xml" else path
    assert weights_path.stat().st_size < max_size_ratio * 4 * sum(weight.numel() for weight in model.parameters())
    images = load_batch(model, shapes_directory)
    compiled = get_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    exported = zoo.load_exported(path)
    for batch in (images, images[:2, :, 5:, 11:].contiguous()):
        for logits in (exported.compute_logits(batch), torch.from_numpy(compiled(batch.numpy())[0])):
            assert compute_relative_error(logits, model(batch).detach()) < max_error
    assert exported.precision == precision


def test_onnx_runtime_runs_backbone_in_integers_that_cannot_saturate(shapes_directory, tmp_path):
    model = make_tiny_model("se", num_classes=3)
    model.transform = zoo.Preprocessing(64)
    zoo.export(model, path := tmp_path / "model.onnx", precision="int8", calibration=shapes_directory)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(path, options)
    op_types = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    conv_count = sum(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    assert op_types.count("QLinearConv") == conv_count - 1 and {"QLinearMul", "QLinearAdd"} <= set(op_types)
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    peak = max(int(np.abs(weight).max()) for weight in weights if weight.dtype == np.int8)
    assert 2 * 255 * peak <= np.iinfo(np.int16).max


def test_channels_of_very_different_ranges_survive_int8(shapes_directory, tmp_path):
    model = zoo.load("resnet18", image_size=64).requires_grad_(False)
    block = model.net.layer1[0]
    block.bn1.weight[::2] /= 100
    block.bn1.bias[::2] /= 100
    block.conv2.weight[:, ::2] *= 100
    zoo.export(model, path := tmp_path / "model.onnx", precision="int8", calibration=shapes_directory)
    images = load_batch(model, shapes_directory)
    assert compute_relative_error(zoo.load_exported(path).compute_logits(images), model(images)) < 0.1


@pytest.mark.parametrize(("name", "suffix"), [("test_vit", ".xml"), ("test_efficientnet", ".onnx")])
def test_transformer_and_depthwise_networks_keep_float_activations(name, suffix, shapes_directory, tmp_path):
    torch.manual_seed(0)
    model = zoo.load(name, pretrained=False, num_classes=3, image_size=64)
    error = zoo.export(model, path := tmp_path / f"model{suffix}", precision="int8", calibration=shapes_directory)
    ops = get_core().read_model(path).get_ops()
    assert error < 0.05 and any(op.get_output_element_type(0).to_string() == "i8" for op in ops)
    assert "FakeQuantize" not in {op.get_type_name() for op in ops}


def test_file_that_fails_verification_does_not_replace_the_destination(shapes_directory, tmp_path, monkeypatch):
    model, convert_precision = zoo.load("resnet18", image_size=64), export.convert_precision
    (path := tmp_path / "out" / "model.onnx").parent.mkdir()
    path.write_bytes(b"\x08earlier")
    monkeypatch.setattr(
        export,
        "convert_precision",
        lambda graph, name, images, layout: convert_precision(graph, name, images * 1000, layout),
    )
    with pytest.raises(zoo.ZooError, match="int8"):
        zoo.export(model, path, overwrite=True, precision="int8", calibration=shapes_directory)
    assert path.read_bytes() == b"\x08earlier" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.onnx", {"precision": "int8"}, "calibration .* must be set for int8"),
        ("model.xml", {"precision": "fp16", "calibration": "."}, "only for int8"),
        ("model.onnx", {"precision": "bf16"}, "must be fp32, fp16 or int8"),
        ("model.pt2", {"precision": "fp16"}, r"requires an \.onnx or \.xml file"),
    ],
)
def test_invalid_precision_options_are_rejected(name, options, message, tmp_path):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.export("resnet18", tmp_path / name, **options)


@pytest.mark.parametrize(("precision", "backend"), [("fp32", "eager"), ("int8", "openvino")])
def test_optimized_model_returns_ood_scores(precision, backend, shapes_directory):
    model = make_tiny_model("se", num_classes=3)
    images, calibration = load_batch(model, shapes_directory), shapes_directory if precision == "int8" else None
    with pytest.raises(zoo.ZooError, match="needs an out-of-distribution detector"):
        zoo.optimize(model, backend="eager")(images, with_ood_score=True)
    optimized = zoo.optimize(add_detector(model), precision, calibration, backend)
    logits, scores = optimized(images, with_ood_score=True)
    expected = [prediction.ood_score for prediction in model.predict(zoo.find_images(shapes_directory)[::6])]
    assert torch.equal(logits, optimized(images)) and logits.shape == (len(images), 3)
    assert scores.tolist() == pytest.approx(expected, rel=0.1 if calibration else 1e-3)
