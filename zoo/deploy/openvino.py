"""The OpenVINO backend for CPU inference, with int8 quantization through NNCF."""

import functools
import inspect
import logging
import marshal
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from torch import Tensor, nn

from zoo.attention import ops
from zoo.attention.ops.static_shape import StaticShapeBackend
from zoo.deploy import cache
from zoo.deploy.telemetry import disable_telemetry
from zoo.utils import hardware, private_api
from zoo.utils.errors import ZooError, import_optional
from zoo.utils.global_state import suppress_logs

_GATE_OP_TYPES = (
    *("MatMul", "Multiply", "Divide", "Sigmoid", "MVN", "Concat"),
    *("AvgPool", "ReduceMean", "ReduceMax", "ReduceSum"),
)


@functools.cache
def get_core() -> Any:
    """Return the process-wide `openvino.Core`, which keeps the CPU plugin loaded.

    If the plugin is unloaded, a later signal such as SIGCHLD can crash the process.
    """
    core = import_optional("openvino", "openvino").Core()
    core.get_versions("CPU")
    return core


def read_graph(path: Path) -> Any:
    """Read the model at `path` without memory-mapping it, because Windows cannot rename or delete a mapped file."""
    return get_core().read_model(path, config={"ENABLE_MMAP": False})


def load_openvino(path: Path) -> tuple[Callable[[Any], list[Any]], dict[str, str]]:
    """Load an exported .xml file and the .bin file next to it.

    Returns:
        A function from an image batch to a list with the logits, as NumPy arrays, and the metadata.

    Raises:
        ZooError: If the file is not an OpenVINO model, or has custom operators.
    """
    # OpenVINO infers the format from the content, and its other formats can refer to files elsewhere.
    root = ElementTree.fromstring(content := path.read_bytes())
    if root.tag != "net":
        raise ZooError(f"{path} is not an OpenVINO model. Pass a file that `zoo export` wrote.")
    for layer in root.iter("layer"):
        if not re.fullmatch(r"opset\d+", layer.get("version", "")):
            raise ZooError(
                f"{path} uses the custom operator {layer.get('type')!r}. Pass a file that `zoo export` wrote."
            )
    graph = get_core().read_model(content, path.with_suffix(".bin").read_bytes())
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}

    @functools.lru_cache(maxsize=2)
    def compile_graph(shape: tuple[int, ...]) -> Any:
        (static_graph := graph.clone()).reshape(list(shape))
        return get_core().compile_model(static_graph, "CPU", config | {"ENABLE_CPU_PINNING": False})

    metadata = {entry.tag: entry.get("value", "") for entry in root.iterfind("rt_info/*")}
    return lambda images: [compile_graph(images.shape).create_infer_request().infer([images])[0]], metadata


class OpenVINONetwork:
    """A callable that runs a network in OpenVINO, with one image per request and one graph per image size.

    Static shapes let OpenVINO fuse the gates, and one image's feature maps fit in a core's cache. A single image uses
    all cores; the images of a batch are distributed across them.

    Args:
        net: The float32 network on the CPU. It is converted to channels-last in place.
        output_count: The number of outputs for each image.
        precision: "fp32", "bf16" or "int8". The last two run floating-point operations in bf16 if the CPU supports it.
        calibration: The normalized calibration batch for int8, or None.
    """

    def __init__(self, net: nn.Module, output_count: int, precision: str, calibration: Tensor | None) -> None:
        self._ov = import_optional("openvino", "openvino")
        get_core()
        self._output_count = output_count
        self._net, self._calibration = net.to(memory_format=torch.channels_last), calibration  # type: ignore[call-overload]
        use_bf16 = precision != "fp32" and hardware.has_bf16(torch.device("cpu"))
        self._precision_hint = "bf16" if use_bf16 else "f32"
        versions = [version(name) for name in ("attention-zoo", "torch", "openvino")]
        if calibration is not None:  # Only int8 needs NNCF, which is not a dependency of OpenVINO.
            versions.append(import_optional("nncf", "openvino").__version__)
        tensors = [*net.state_dict().values(), *([] if calibration is None else [calibration])]
        # A subclass or a user's block can change `forward` without changing its layers.
        module_types = dict.fromkeys(type(module) for module in net.modules())
        forward_code = [marshal.dumps(inspect.unwrap(cls.forward).__code__, 2) for cls in module_types]
        self._cache_key = cache.compute_key((net, forward_code, versions, private_api.has_cpu_vnni()), tensors)
        self._get_requests = functools.lru_cache(maxsize=4)(self._create_requests)
        self._lock = threading.Lock()

    def __call__(self, images: Tensor) -> Tensor:
        logits = torch.empty(len(images), self._output_count)
        pixels = images.detach().to("cpu", torch.float32).permute(0, 2, 3, 1).contiguous().numpy()
        with self._lock:
            requests = self._get_requests(tuple(images.shape[1:]), len(images) > 1)
            if len(images) == 1:
                return torch.from_numpy(requests[0].infer([pixels], share_inputs=True)[0])
            # Round-robin: collect each request's result just before submitting its next image.
            for index in range(len(images) + len(requests)):
                request = requests[index % len(requests)]
                if (finished_index := index - len(requests)) >= 0:
                    request.wait()
                    logits[finished_index] = torch.from_numpy(request.get_output_tensor().data[0])
                if index < len(images):
                    request.start_async([pixels[index : index + 1]])
        return logits

    @disable_telemetry()
    def _create_requests(self, shape: tuple[int, ...], is_batched: bool) -> Any:
        name = "-".join((self._cache_key, *map(str, shape)))
        directory = cache.ensure_entry(name, functools.partial(self._write_graph, shape))
        processor = self._ov.preprocess.PrePostProcessor(read_graph(directory / "model.xml"))
        processor.input().tensor().set_layout(self._ov.Layout("NHWC"))
        processor.input().model().set_layout(self._ov.Layout("NCHW"))
        thread_count = torch.get_num_threads()
        config = {
            "INFERENCE_PRECISION_HINT": self._precision_hint,
            "INFERENCE_NUM_THREADS": thread_count,
            "NUM_STREAMS": str(min(thread_count, 8) if is_batched else 1),
            "ENABLE_CPU_PINNING": False,
        }
        compiled = get_core().compile_model(processor.build(), "CPU", config)
        return [compiled.create_infer_request() for _ in range(2 * min(thread_count, 8) if is_batched else 1)]

    def _write_graph(self, shape: tuple[int, ...], directory: Path) -> None:
        example = torch.zeros(1, *shape).contiguous(memory_format=torch.channels_last)
        with ops.use_backend(StaticShapeBackend()):
            program = torch.export.export(self._net, (example,))
        graph = self._ov.convert_model(program, input=list(example.shape))
        if self._calibration is not None:
            images = torch.nn.functional.interpolate(self._calibration, shape[1:], mode="bilinear")
            graph = _quantize_graph(graph, images)
        self._ov.save_model(graph, directory / "model.xml", compress_to_fp16=False)


def _quantize_graph(graph: Any, images: Tensor) -> Any:
    nncf = import_optional("nncf", "openvino")
    ignored_scope = nncf.Scope(names=_find_sensitive_ops(graph), types=list(_GATE_OP_TYPES), validate=False)
    range_estimators = nncf.quantization.range_estimator.RangeEstimatorParametersSet
    config = nncf.AdvancedQuantizationParameters(
        # Without VNNI, sums of 8-bit products saturate unless the weights are limited to 7 bits.
        overflow_fix=nncf.OverflowFix.DISABLE if private_api.has_cpu_vnni() else nncf.OverflowFix.ENABLE,
        activations_range_estimator_params=range_estimators.MINMAX,
    )
    with redirect_stdout(sys.stderr), suppress_logs(["nncf"], level=logging.ERROR):
        return nncf.quantize(
            graph,
            nncf.Dataset([image[None].numpy() for image in images]),
            preset=nncf.QuantizationPreset.MIXED,
            ignored_scope=ignored_scope,
            advanced_parameters=config,
        )


def _find_sensitive_ops(graph: Any) -> list[str]:
    """Return the names of ops to keep in floating point: the stem, and gate ops of types that the backbone shares."""
    by_type = defaultdict(list)
    for op in graph.get_ordered_ops():
        by_type[op.get_type_name()].append(op)
    plane_convs = [op for op in by_type["Convolution"] if len(op.output(0).shape) == 3]
    # A residual sum feeds a ReLU, and a folded BatchNorm adds a constant.
    gate_adds = [
        op
        for op in by_type["Add"]
        if all(use.get_node().get_type_name() != "Relu" for use in op.output(0).get_target_inputs())
        and all(value.get_node().get_type_name() != "Constant" for value in op.input_values())
    ]
    ignored_ops = (by_type["Convolution"][0], *plane_convs, *by_type["MaxPool"][1:], *gate_adds)
    return [op.get_friendly_name() for op in ignored_ops]
