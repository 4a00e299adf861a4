"""Standalone ONNX export: a graph that includes preprocessing and maps a uint8 image to calibrated predictions."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from zoo.data.inputs import iter_images
from zoo.data.preprocessing import Preprocessing
from zoo.deploy import verification
from zoo.deploy.onnx import create_session, trace_to_onnx
from zoo.deploy.quantization import convert_precision
from zoo.deploy.resize_graph import build_resize_graph
from zoo.deploy.verification import FrozenModel
from zoo.networks.ood import OOD_THRESHOLD, OODDetector, compute_logits_and_features
from zoo.utils.errors import ZooError, import_optional

_MAX_RESCALING_IMAGES = 64


class _PredictionNetwork(nn.Module):
    """Maps a batch of one image with values from 0 to 255 to its predictions, logits and, for a detector, features."""

    def __init__(self, model: FrozenModel) -> None:
        super().__init__()
        self.net, self.scaler, self.task = model.net, model.target_scaler, model.spec.task
        self.returns_features, transform = model.detector is not None, model.spec.preprocessing
        self.mean, self.std = (255 * torch.tensor(values)[:, None, None] for values in (transform.mean, transform.std))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = (pixels - self.mean) / self.std
        logits, *features = (
            compute_logits_and_features(self.net, images) if self.returns_features else [self.net(images)]
        )
        logits = self.scaler.unscale_outputs(logits)
        return (self.task.apply_activation(logits) if self.task.labels else logits)[0], logits, *features


class _DetectionNetwork(nn.Module):
    """Maps the features of one image to the scalars `ood_score` and `is_ood`."""

    def __init__(self, detector: OODDetector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        score = self.detector(features)[0]
        return score, score > OOD_THRESHOLD


def check_standalone(transform: Preprocessing) -> None:
    """Raise `ZooError` if a standalone graph cannot reproduce `transform`."""
    if transform.integer_scale or transform.float_scale:
        raise ZooError(
            "The model was trained on images of over 8 bits per channel, but a standalone graph takes uint8. "
            "Export without --standalone; the `preprocessing` metadata holds the intensity scale."
        )


def write_standalone(model: FrozenModel, metadata: dict[str, str], path: Path, calibration: Tensor | None) -> float:
    """Write a standalone ONNX model and verify it.

    Args:
        model: The model to export.
        metadata: The ONNX metadata properties, which include the precision.
        path: The output file.
        calibration: For int8, the normalized calibration batch.

    Returns:
        The largest relative error on two images whose sizes differ from the model's input size.

    Raises:
        ZooError: If the error exceeds the tolerance of bf16, which allows for the resize graph's rounding.
    """
    onnx, transform = import_optional("onnx", "onnx"), model.spec.preprocessing
    network, pixels = _PredictionNetwork(model).eval(), None
    if calibration is not None:
        pixels = transform.restore_pixels(calibration)
    example = torch.zeros(1, len(transform.mean), *transform.shape)
    traced = trace_to_onnx(network, example, ["outputs", "logits", *["features"] * network.returns_features]).model
    graph = convert_precision(traced, metadata["precision"], pixels, "tensorrt")
    if detector := model.detector:
        if pixels is not None:
            session, images = create_session(graph), pixels[:_MAX_RESCALING_IMAGES].contiguous().split(1)
            actual = np.concatenate([session.run(["features"], {"images": image.numpy()})[0] for image in images])
            expected = torch.cat([network(image)[2] for image in images])
            detector = verification.rescale_detector(detector, torch.from_numpy(actual), expected)
        graph = _append_detector(graph, detector)
    versions = {"ir_version": graph.ir_version, "opset_imports": graph.opset_import}
    resize_model = onnx.helper.make_model(build_resize_graph(transform), **versions)
    merged_model = onnx.compose.merge_models(resize_model, graph, [("framed", "images")])
    onnx.helper.set_model_props(merged_model, metadata | {"draft_side": str(2 * max(transform.shape))})
    path.write_bytes(merged_model.SerializeToString())
    # The sample photo may lie outside the calibrated ranges of int8, so there the resize graph is verified alone.
    return _verify_graph(merged_model if pixels is None else resize_model, network, model, path.name)


def _append_detector(graph: Any, detector: OODDetector) -> Any:
    """Replace the output "features" of `graph` with the outputs of `detector`, which stays in float32."""
    compose = import_optional("onnx", "onnx").compose
    traced = trace_to_onnx(_DetectionNetwork(detector).eval(), detector.center[None], ["ood_score", "is_ood"])
    detection = compose.add_prefix(traced.model_proto, "detector.", rename_outputs=False)
    return compose.merge_models(graph, detection, [("features", "detector.images")])


def _verify_graph(graph: Any, network: _PredictionNetwork, model: FrozenModel, name: str) -> float:
    session, transform, scale = create_session(graph), model.spec.preprocessing, model.spec.units.scale_targets
    names, (height, width), errors = [output.name for output in graph.graph.output], transform.shape, []
    for size in ((width * 3 // 2 + 1, height + 5), (width // 2, height - 3)):
        photo = Image.open(verification.get_sample_photo()).resize(size)
        image = np.asarray(photo)[..., np.arange(transform.num_channels) % 3]
        actual = dict(zip(names, map(torch.tensor, session.run(names, {"image": image})), strict=True))
        pixels = transform.pixels(next(iter_images(image, transform)))[None].float()
        if "framed" in actual:
            pairs = [(actual["framed"], pixels)]
        else:
            _, logits, *features = network(pixels)
            pairs = [(scale(actual["logits"]), scale(logits))]
            pairs += [(actual["ood_score"], model.detector(*features)[0])] if model.detector else []
        errors += [verification.check_relative_error(*pair, "bf16", f"The exported {name}") for pair in pairs]
    return max(errors)
