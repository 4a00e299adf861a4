"""`zoo.export`: model export to the ONNX, OpenVINO, `torch.export` and ExecuTorch formats."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from zoo.classifier.inference import Network
from zoo.classifier.model import Classifier, load
from zoo.deploy import verification
from zoo.deploy.calibration import check_calibration_argument, load_calibration_images
from zoo.deploy.executorch import write_executorch
from zoo.deploy.exported import ExportedModel
from zoo.deploy.metadata import build_metadata, cache_record
from zoo.deploy.onnx import load_onnx, trace_to_onnx
from zoo.deploy.openvino import get_core, load_openvino
from zoo.deploy.optimize import build_inference_network
from zoo.deploy.quantization import Layout, convert_precision
from zoo.deploy.standalone import check_standalone, write_standalone
from zoo.deploy.telemetry import disable_telemetry
from zoo.networks.architectures import get_architecture
from zoo.tasks.target_scaler import TargetScaler
from zoo.utils import private_api
from zoo.utils.errors import ZooError, import_optional
from zoo.utils.files import PathLike
from zoo.utils.overwrite_check import FileType, check_overwrite, define_file_type
from zoo.weights.spec import ModelSpec

ExportPrecision = Literal["fp32", "fp16", "int8"]

_FILE_TYPES = {
    ".onnx": define_file_type("an ONNX model", rb"\A\x08"),
    ".xml": define_file_type("an OpenVINO model", rb"<net name="),
    ".pt2": define_file_type("an exported program", rb"\APK\x03\x04"),
    ".pte": define_file_type("an ExecuTorch program", rb"(?s)\A.{4}ET\d\d"),
}


@disable_telemetry()
def export(
    model: PathLike | Classifier,
    out: PathLike,
    overwrite: bool = False,
    standalone: bool = False,
    *,
    precision: ExportPrecision = "fp32",
    calibration: PathLike | None = None,
) -> float:
    """Export a model with its labels and preprocessing, and verify the file against the model.

    The batch and image sizes are dynamic. A timm network outside the attention families has a fixed image size, and
    a .pte file takes one image of the model's size.

    Args:
        model: A classifier, or any name or path that `zoo.load` accepts.
        out: The output file: .onnx, .xml (OpenVINO, with the weights in a .bin file), .pt2 (torch.export) or .pte
            (ExecuTorch).
        overwrite: Replace the file if it exists.
        standalone: For .onnx, include preprocessing and activation: the graph takes one uint8 image of any size and
            returns the same values as `predict`.
        precision: For .onnx and .xml: fp16 stores the weights in half the size, and int8 quantizes the backbone.
        calibration: For int8, a directory of four or more varied images that are representative of the model's inputs.

    Returns:
        The largest measured relative error of the exported outputs.

    Raises:
        ZooError: If the arguments are invalid or incompatible, the format is not installed, out exists and overwrite
            is false, there are too few calibration images, or the exported outputs differ too much from the model's.
    """
    out = Path(out).expanduser()
    _check_arguments(out, standalone, precision, calibration)
    output_paths = [out.with_suffix(".bin"), out] if out.suffix == ".xml" else [out]
    check_overwrite(out, _FILE_TYPES[out.suffix], overwrite)
    check_overwrite(output_paths[0], FileType(f"the weights of {out.name}", lambda path: out.is_file()))
    model = model if isinstance(model, Classifier) else load(model)
    if standalone:
        check_standalone(model.transform)
    frozen = verification.make_frozen_copy(model)
    net = _UnscaledNetwork(frozen.net, frozen.target_scaler).eval() if frozen.target_scaler else frozen.net
    images, holdout = (None, None) if calibration is None else load_calibration_images(calibration, model.transform)
    metadata = build_metadata(model.spec, model.attention, precision)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as temp_directory:
        temp_path = Path(temp_directory, out.name)
        if standalone:
            error = write_standalone(frozen, metadata, temp_path, images)
        else:
            example, axes, probes = _select_inputs(model.spec, out.suffix)
            run_file = _Exporter(net, example, axes, metadata, temp_path, images).write_file()
            if holdout is None:
                check = partial(verification.check_outputs, model.spec.task, precision, f"The exported {out.name}")
                error = max(check(run_file(probe), net(probe))[0] for probe in probes)
        if holdout is not None:
            error = _verify_int8(frozen if standalone else frozen._replace(detector=None), temp_path, holdout)
        for path in output_paths:
            Path(temp_directory, path.name).replace(path)
    if model.spec.trained_on:
        cache_record(model.spec.trained_on)
    return error


def _check_arguments(out: Path, standalone: bool, precision: str, calibration: PathLike | None) -> None:
    if out.suffix not in _FILE_TYPES:
        raise ZooError(f"out={out} must end in .onnx, .pt2 (torch.export), .pte (ExecuTorch) or .xml (OpenVINO).")
    if standalone and out.suffix != ".onnx":
        raise ZooError(f"A standalone export requires an .onnx file, not out={out}.")
    if precision not in get_args(ExportPrecision):
        raise ZooError(f"precision must be fp32, fp16 or int8, not {precision!r}.")
    if precision != "fp32" and out.suffix not in (".onnx", ".xml"):
        raise ZooError(f"{precision=} requires an .onnx or .xml file, not out={out}.")
    check_calibration_argument(precision, calibration)


def _verify_int8(model: verification.FrozenModel, path: Path, holdout: Tensor) -> float:
    """Compare the file at `path` with `model` on the normalized `holdout` batch, and return the outputs' error."""
    network, description = build_inference_network(model, holdout.device, None, None), f"The exported {path.name}"
    actual, expected = ExportedModel(path).compute_rows(holdout), torch.cat(list(map(network, holdout.split(8))))
    if model.detector:
        verification.check_relative_error(actual[:, -1], expected[:, -1], "int8", f"The ood_score of {path.name}")
        actual, expected = actual[:, :-1], expected[:, :-1]
    error, agreement = verification.check_outputs(model.spec.task, "int8", description, actual, expected)
    verification.log_agreement(agreement, len(holdout))
    return error


class _UnscaledNetwork(nn.Module):
    """Converts a regression network's standardized outputs to the units of the targets."""

    def __init__(self, net: nn.Module, scaler: TargetScaler) -> None:
        super().__init__()
        self.net, self.scaler = net, scaler

    def forward(self, images: Tensor) -> Tensor:
        return self.scaler.unscale_outputs(self.net(images))


def _select_inputs(spec: ModelSpec, suffix: str) -> tuple[Tensor, dict[int, str], list[Tensor]]:
    """Return the batch to trace with, the name of each dynamic axis, and the batches to verify the file on."""
    make_batch, shape = partial(verification.make_probe_batch, len(spec.preprocessing.mean)), spec.preprocessing.shape
    image = make_batch(*shape, 1)
    if suffix == ".pte":
        return image, {}, [image]
    if get_architecture(spec.architecture).is_generic:
        return make_batch(*shape), {0: "batch"}, [image, make_batch(*shape, 3)]
    # 160×192 avoids feature maps with a side of 1, which tracing would specialize to a constant.
    return make_batch(160, 192), {0: "batch", 2: "height", 3: "width"}, [image, make_batch(75, 131, 3)]


@dataclass(frozen=True)
class _Exporter:
    """Writes a file that takes normalized images. Each format's method returns a callable that runs the file."""

    net: nn.Module
    example: Tensor
    dynamic_axes: dict[int, str]
    metadata: dict[str, str]
    path: Path
    calibration_images: Tensor | None

    def write_file(self) -> Network:
        """Write the format that the suffix of `path` selects."""
        if self.path.suffix == ".pte":
            return write_executorch(self.net, self.example, self.metadata, self.path)
        writers = {".onnx": self._write_onnx, ".xml": self._write_openvino, ".pt2": self._write_program}
        return writers[self.path.suffix]()

    def _write_program(self) -> Network:
        dynamic_shapes = (dict.fromkeys(self.dynamic_axes, torch.export.Dim.DYNAMIC),)
        with private_api.allow_size_one():
            program = torch.export.export(self.net, (self.example,), dynamic_shapes=dynamic_shapes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # The stack trace contains local file paths.
        program.example_inputs = None
        torch.export.save(program, self.path, extra_files=self.metadata)
        return torch.export.load(self.path).module()

    def _build_onnx(self, layout: Layout) -> bytes:
        model = trace_to_onnx(self.net, self.example, ["logits"], (self.dynamic_axes,)).model
        model.metadata_props.update(self.metadata if layout == "onnxruntime" else {})
        return convert_precision(model, self.metadata["precision"], self.calibration_images, layout).SerializeToString()

    def _write_onnx(self) -> Network:
        self.path.write_bytes(self._build_onnx("onnxruntime"))
        run_graph, _ = load_onnx(self.path)
        return lambda images: torch.from_numpy(run_graph(images.numpy())[0])

    def _write_openvino(self) -> Network:
        ov = import_optional("openvino", "openvino")
        import_optional("onnxscript", "openvino")  # `trace_to_onnx` would name the other extra.
        graph = get_core().read_model(self._build_onnx("openvino"))
        for name, value in self.metadata.items():
            graph.set_rt_info(value, name)
        ov.save_model(graph, self.path, compress_to_fp16=False)
        run_graph, _ = load_openvino(self.path)
        return lambda images: torch.from_numpy(run_graph(images.numpy())[0])
