"""Standalone ONNX export, which includes preprocessing and runs without torch."""

import re
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, add_detector, make_tiny_model, randomize_zero_weights, run_python

import zoo
from zoo.deploy.openvino import get_core
from zoo.deploy.resize_graph import build_resize_graph
from zoo.deploy.verification import get_sample_photo

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytest.importorskip("openvino")

FLOAT, FLOAT16, INT8, UINT8, INT64, BOOL = (
    getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "INT8", "UINT8", "INT64", "BOOL")
)
TENSORRT_INPUT_TYPES = {
    operator: types
    for operators, types in (
        ("AveragePool BatchNormalization Clip Conv Erf Exp Floor Gemm GlobalAveragePool HardSigmoid", {FLOAT}),
        ("HardSwish LayerNormalization MatMul MaxPool Reciprocal Sigmoid Sin Softmax Sqrt", {FLOAT}),
        ("Abs Add Div Equal Greater Less LessOrEqual Max Min Mul Neg Pad Pow Range Relu Sub", {FLOAT, INT64}),
        ("ReduceMax ReduceMean ReduceMin ReduceSum", {FLOAT, INT64}),
        ("Concat Expand Gather Identity Reshape Shape Slice Split Squeeze Transpose Unsqueeze", {FLOAT, INT64, BOOL}),
        ("Where", {FLOAT, INT64, BOOL}),
        ("Cast", {FLOAT, FLOAT16, INT64, BOOL, UINT8}),
        ("QuantizeLinear DequantizeLinear", {FLOAT, INT8}),
        ("And", {BOOL}),
    )
    for operator in operators.split()
}
"""A subset of the support matrix in docs/operators.md of onnx/onnx-tensorrt, for TensorRT 11.5."""
SIDE_LENGTHS = st.integers(8, 127) | st.integers(128, 700)


def build_runners(onnx_model):
    """Return functions from an image to the first output of `onnx_model`, in ONNX Runtime and in OpenVINO."""
    session = onnxruntime.InferenceSession(content := onnx_model.SerializeToString())
    compiled = get_core().compile_model(get_core().read_model(content), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return (lambda image: session.run(None, {"image": image})[0]), (lambda image: compiled(image)[0])


def build_resize_runners(preprocessing):
    opsets = [onnx.helper.make_opsetid("", 18)]
    return build_runners(onnx.helper.make_model(build_resize_graph(preprocessing), ir_version=10, opset_imports=opsets))


def make_photo(size, has_alpha=False):
    photo = Image.open(get_sample_photo()).resize(size)
    if has_alpha:
        photo.putalpha(Image.linear_gradient("L").resize(size))
    return photo


def assert_tensorrt_compatible(onnx_model):
    graph = onnx.shape_inference.infer_shapes(onnx_model, strict_mode=True).graph
    constants = {tensor.name: tensor.data_type for tensor in graph.initializer}
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= constants
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    assert all(opset.domain == "" and opset.version <= 25 for opset in onnx_model.opset_import)
    assert [name for name, type_ in types.items() if type_ not in (FLOAT, FLOAT16, INT8, INT64, BOOL)] == ["image"]
    for node in graph.node:
        assert {types[name] for name in node.input if name} <= TENSORRT_INPUT_TYPES[node.op_type], node
        if node.op_type.startswith("Reduce") or node.op_type in ("Squeeze", "Unsqueeze"):
            assert set(node.input[1:]) <= constants.keys(), node
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (onnx.numpy_helper.to_array(initializers[name]) for name in node.input[1:])
            assert (scale > 0).all() and zero_point.dtype == np.int8 and not zero_point.any(), node
        if node.op_type in ("AveragePool", "MaxPool"):
            attributes = {attribute.name: attribute.ints for attribute in node.attribute}
            assert len(node.output) == 1 and len(attributes["kernel_shape"]) == 2, node
            assert set(attributes.get("dilations", ())) <= {1}, node


@settings(max_examples=20, phases=[Phase.explicit, Phase.generate])  # Shrinking compiles hundreds of graphs.
@given(
    resize=st.sampled_from(["crop", "pad", "squash"]),
    size=st.sampled_from([32, 63, (32, 96), (65, 40)]),
    crop_pct=st.sampled_from([0.875, 0.95, 1.0, 1.15]),
    interpolation=st.sampled_from(["bilinear", "bicubic", "lanczos"]),
    channels=st.sampled_from([3, 1]),
    images=st.lists(st.tuples(st.tuples(SIDE_LENGTHS, SIDE_LENGTHS), st.booleans()), min_size=6, max_size=6),
)
@example(
    resize="crop",
    size=32,
    crop_pct=1.0,
    interpolation="bicubic",
    channels=3,
    images=[((3, 700), False), ((1, 1), True)],
)
@example(
    resize="pad",
    size=32,
    crop_pct=1.0,
    interpolation="nearest",
    channels=3,
    images=[((67, 45), False), ((13, 7), True)],
)
def test_resize_graph_matches_preprocessing_in_both_runtimes(images, channels, **fields):
    preprocessing = zoo.Preprocessing(**fields).override_format(channels=channels)
    runners = build_resize_runners(preprocessing)
    for source_size, has_alpha in images:
        # Beyond this ratio, `predict` squashes in two steps and the graph in one.
        if preprocessing.resize != "crop" and max(source_size) > 30 * min(source_size):
            continue
        photo = make_photo(source_size, has_alpha)
        for run_graph in runners:
            errors = (torch.from_numpy(run_graph(np.asarray(photo))[0]) - preprocessing.pixels(photo)).abs()
            # In uint8 steps: Pillow's fixed-point weights decide the rounding of a value that ends in one half.
            assert errors.max() <= 2 and errors.mean() < 0.1


@pytest.mark.parametrize(("size", "long_side"), [(56, 160), (64, 128), (49, 70)])
def test_side_that_scales_to_exactly_one_half_is_rounded_as_timm_does(size, long_side):
    preprocessing = zoo.Preprocessing(size, crop_pct=1, resize="pad")
    runners = build_resize_runners(preprocessing)
    short_sides = [side for side in range(6, long_side) if 2 * side * size % (2 * long_side) == long_side]
    assert len(short_sides) > 5
    for short_side in short_sides:
        for shape in ((short_side, long_side, 3), (long_side, short_side, 3)):
            image = np.full(shape, 255, np.uint8)
            expected = preprocessing.pixels(Image.fromarray(image)).numpy()
            assert all(np.array_equal(run_graph(image)[0], expected) for run_graph in runners)


@pytest.mark.parametrize(
    ("block", "interpolation", "options"),
    [
        ("dca_se", "bicubic", {}),
        ("dca_cbam", "lanczos", {"resize": "pad", "in_chans": 1}),
        ("dca_triplet", "nearest", {"resize": "squash", "in_chans": 5, "task": "multi"}),
        ("eca", "bilinear", {"task": "regression"}),
    ],
)
def test_export_uses_tensorrt_operators_and_matches_predict_in_both_runtimes(block, interpolation, options, tmp_path):
    torch.manual_seed(0)
    model = zoo.load(f"{block}_test_resnet", pretrained=False, num_classes=3, image_size=48, **options)
    model = randomize_zero_weights(model)
    model.transform = replace(model.transform, interpolation=interpolation)
    zoo.export(model, tmp_path / "model.onnx", standalone=True)
    assert_tensorrt_compatible(onnx_model := onnx.load(tmp_path / "model.onnx"))
    run_onnxruntime, run_openvino = build_runners(onnx_model)
    for source_size in ((31, 21), (151, 101), (1501, 1033)):
        image = np.asarray(make_photo(source_size))[..., np.arange(model.transform.num_channels) % 3]
        predictions = dict(model.predict(image)[0])
        np.testing.assert_allclose(run_onnxruntime(image), [predictions[label] for label in model.labels], atol=2e-3)
        np.testing.assert_allclose(run_openvino(image), run_onnxruntime(image), atol=1e-4)


@pytest.mark.parametrize(("block", "precision"), [("dca_se", "int8"), ("dca_cbam", "int8"), ("se", "fp16")])
def test_lower_precisions_use_tensorrt_operators_and_agree_in_both_runtimes(
    block, precision, shapes_directory, tmp_path
):
    model, path = add_detector(make_tiny_model(block, num_classes=3)), tmp_path / "model.onnx"
    calibration = shapes_directory if precision == "int8" else None
    zoo.export(model, path, standalone=True, precision=precision, calibration=calibration)
    assert_tensorrt_compatible(onnx_model := onnx.load(path))
    assert (INT8 if calibration else FLOAT16) in {tensor.data_type for tensor in onnx_model.graph.initializer}
    assert [output.name for output in onnx_model.graph.output] == ["outputs", "logits", "ood_score", "is_ood"]
    run_onnxruntime, run_openvino = build_runners(onnx_model)
    session, exported = onnxruntime.InferenceSession(path), zoo.load_exported(path)
    for image_path in zoo.find_images(shapes_directory)[::10]:
        image, (expected,) = np.asarray(Image.open(image_path)), model.predict(image_path)
        probabilities = [dict(expected)[label] for label in model.labels]
        np.testing.assert_allclose(run_onnxruntime(image), probabilities, atol=0.02)
        np.testing.assert_allclose(run_openvino(image), run_onnxruntime(image), atol=0.01 if calibration else 1e-4)
        ood_score, is_ood = session.run(["ood_score", "is_ood"], {"image": image})
        assert ood_score == pytest.approx(expected.ood_score, rel=0.1) and is_ood == (ood_score > 1)
        assert exported.predict(image_path)[0].ood_score == pytest.approx(float(ood_score), rel=0.05)


def test_documented_example_runs_without_torch_and_matches_predict(tmp_path):
    (example_code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "predicting.md").read_text(), re.S)
    model = zoo.load("resnet18", resize="pad", in_chans=1, image_size=128)
    zoo.export(model, tmp_path / "model.onnx", standalone=True)
    profile = imagecodecs.cms_profile("linearrgb")
    for photo, options in (
        (make_photo((300, 440), has_alpha=True), {"format": "PNG", "icc_profile": profile}),
        (make_photo((1701, 2003)), {"format": "JPEG"}),
    ):
        photo.save(tmp_path / "cat.jpg", **options)
        stdout = run_python("-c", f"import sys; sys.modules['torch'] = None\n{example_code}", cwd=tmp_path).stdout
        label, probability = model.predict(tmp_path / "cat.jpg")[0][0]
        assert len(example_code.splitlines()) <= 16 and stdout.startswith(label)
        assert float(stdout.split()[-1]) == pytest.approx(probability, abs=0.005)


def test_unsupported_format_and_bit_depth_are_rejected(model, tmp_path):
    with pytest.raises(zoo.ZooError, match=r"requires an \.onnx file"):
        zoo.export(model, tmp_path / "model.pt2", standalone=True)
    model.transform = zoo.Preprocessing(integer_scale=[(0, 4095)])
    with pytest.raises(zoo.ZooError, match="over 8 bits"):
        zoo.export(model, tmp_path / "model.onnx", standalone=True)
