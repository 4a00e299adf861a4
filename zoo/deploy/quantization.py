"""Conversion of a traced ONNX graph to int8 QuantizeLinear/DequantizeLinear pairs, or to float16 weights.

As in `zoo.optimize`, the stem, the gates and the head stay in floating point. Weights have 7 bits, because x86 CPUs
without VNNI add pairs of 8-bit products in 16 bits, and a file must give the same outputs on every CPU.
"""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from zoo.deploy.onnx import create_session
from zoo.utils.console import track_progress
from zoo.utils.errors import import_optional

Layout = Literal["onnxruntime", "openvino", "tensorrt"]
"""The placement and type of the pairs, named after the runtime that constrains it.

- onnxruntime: uint8, on all feature maps, so that gating and residual sums are integer operations too.
- openvino: uint8, on the inputs of convolutions. OpenVINO fuses the other operations into them.
- tensorrt: symmetric int8, the only type that TensorRT takes, on the inputs and outputs of convolutions.
"""

_MAX_CONV_WEIGHT, _MAX_INT8, _MAX_UINT8 = 63, 127, 255
_MIN_SCALE_RATIO = 1e-3
"""A channel's weight scale is at least this fraction of the layer's largest, so that its bias fits in int32."""
_MIN_FLOAT16_SIZE = 256
_MIN_RANGE_RATIO = 1e-2
"""Equalization treats a channel's range as at least this fraction of the largest, in case it was inactive."""


class _Statistics(NamedTuple):
    """The minimum, maximum and mean of each channel of an activation, over the calibration images."""

    lows: np.ndarray
    highs: np.ndarray
    means: np.ndarray


def convert_precision(model: Any, precision: str, images: Tensor | None, layout: Layout) -> Any:
    """Convert an `onnx_ir.Model` in place.

    Args:
        model: The float32 model, whose input is "images".
        precision: fp32; fp16, which stores the weights in float16; or int8, which does so for those that remain.
        images: For int8, the calibration batch.
        layout: The layout for int8.

    Returns:
        The converted `ModelProto`.
    """
    ir = import_optional("onnx_ir", "onnx")
    passes, converter = import_optional("onnx_ir.passes.common", "onnx"), _Converter(ir, model, layout)
    if images is not None:
        converter.quantize_layers(images)
    if precision != "fp32":
        converter.halve_weights()
        passes.RemoveUnusedNodesPass()(model)
        passes.NameFixPass()(model)
    return ir.to_proto(model)


def _get_constant(value: Any) -> Any:
    return value.const_value.numpy()


def _has_constant_weights(node: Any) -> bool:
    return all(value is not None and value.const_value is not None for value in node.inputs[1:])


def _is_feature_map(value: Any) -> bool:
    """Return whether `value` is (B, C, H, W), and neither pooled over an axis nor an image or a gate's planes."""
    shape: Any = value.shape or ()
    return value.producer() is not None and len(shape) == 4 and 1 not in shape[2:] and shape[1] not in (1, 2, 3)


class _Converter:
    """Edits the graph of `model`. `ir` is the `onnx_ir` module, which is an optional dependency."""

    def __init__(self, ir: Any, model: Any, layout: Layout) -> None:
        self.ir, self.model, self.graph, self.layout = ir, model, model.graph, layout
        self.constant_count = 0

    def halve_weights(self) -> None:
        """Store each large float32 weight that float16 can represent as float16, followed by a cast."""
        for value in list(self.graph.initializers.values()):
            weight = value.const_value.numpy()
            is_large = weight.dtype == np.float32 and weight.ndim > 1 and weight.size >= _MIN_FLOAT16_SIZE
            if is_large and value.uses() and np.abs(weight).max() <= np.finfo(np.float16).max:
                cast = self._build_node("Cast", weight.astype(np.float16), to=int(self.ir.DataType.FLOAT))
                self.graph.insert_before(self.graph[0], cast)
                value.replace_all_uses_with(cast.outputs[0])

    def quantize_layers(self, images: Tensor) -> None:
        """Quantize the backbone, with activation ranges from `images`."""
        layers = [node for node in self.graph if node.op_type in ("Conv", "MatMul") and _has_constant_weights(node)]
        convs = [node for node in layers[1:] if node.op_type == "Conv" and _is_feature_map(node.inputs[0])]
        linears = [node for node in layers if node.op_type == "MatMul" and len(node.inputs[1].shape) == 2]
        depthwise = [conv for conv in convs if conv.inputs[1].shape[1] == 1]
        convs = [conv for conv in convs if conv not in depthwise]
        conv_size, linear_size = (sum(node.inputs[1].const_value.size for node in nodes) for nodes in (convs, linears))
        # One 8-bit range cannot represent the channels of transformers, or of backbones with depthwise convolutions.
        is_weight_only = linear_size >= conv_size or any(".attention." not in conv.inputs[1].name for conv in depthwise)
        if not is_weight_only:
            self._replace_global_means()
        range_sources, integer_nodes = self._select_values([] if is_weight_only else convs)
        conv_inputs = dict.fromkeys(conv.inputs[0] for conv in convs)
        statistics = self._collect_statistics(list(dict.fromkeys((*conv_inputs, *range_sources.values()))), images)
        for value in () if is_weight_only else conv_inputs:
            self._equalize_channels(value, statistics)
        for conv in convs:
            self._quantize_conv(conv, statistics[conv.inputs[0]].means, is_weight_only)
        for node in linears if is_weight_only else ():
            self._quantize_weight(node, 1, is_weight_only)
        for value, source in range_sources.items():
            self._quantize_value(value, statistics[source], integer_nodes)

    def _select_values(self, convs: list[Any]) -> tuple[dict[Any, Any], set[Any]]:
        """Return the values to quantize, each with the value that sets its range, and the nodes that read integers."""
        range_sources: dict[Any, Any] = {}
        conv_set, integer_nodes, is_fused = set(convs), set(convs), self.layout == "onnxruntime"

        def add_output(node: Any) -> None:
            value = source = node.outputs[0]
            if [consumer.op_type for consumer in value.consumers()] == ["Relu"]:
                source = value.consumers()[0].outputs[0]
            # A uint8 range starts at 0, which lets ONNX Runtime drop the ReLU. A symmetric pair must precede it.
            value = source if is_fused else value
            range_sources[value] = source
            integer_nodes.update((node, value.producer()))

        for node in list(self.graph):
            is_variable = all(value is not None and value.const_value is None for value in node.inputs)
            reads_integers = is_fused and any(value in range_sources for value in node.inputs)
            if node in conv_set:
                range_sources.setdefault(node.inputs[0], node.inputs[0])
                if self.layout != "openvino":
                    add_output(node)
            elif reads_integers and node.op_type == "MaxPool":
                range_sources[node.outputs[0]] = range_sources[node.inputs[0]]
                integer_nodes.add(node)
            elif reads_integers and is_variable and node.op_type in ("Add", "Mul"):
                range_sources |= {value: value for value in node.inputs if value not in range_sources}
                add_output(node)
            elif reads_integers and node.op_type == "GlobalAveragePool" and len(node.inputs[0].uses()) > 1:
                add_output(node)  # This is a gate's pooling. The head's features stay in float32.
        return range_sources, integer_nodes

    def _replace_global_means(self) -> None:
        """Replace each mean over the height and width with GlobalAveragePool, which ONNX Runtime has for integers."""
        for node in self.graph:
            is_mean = node.op_type == "ReduceMean" and len(node.inputs) == 2 and _has_constant_weights(node)
            if is_mean and len(node.outputs[0].shape or ()) == 4 and set(_get_constant(node.inputs[1]) % 4) == {2, 3}:
                node.op_type = "GlobalAveragePool"
                node.resize_inputs(1)
                node.attributes.clear()

    def _collect_statistics(self, values: list[Any], images: Tensor) -> dict[Any, _Statistics]:
        if not values:
            return {}
        outputs = list(self.graph.outputs)
        self.graph.outputs.extend(value for value in values if value not in outputs)
        session = create_session(self.ir.to_proto(self.model))
        self.graph.outputs[:] = outputs
        records = defaultdict(list)
        for image in track_progress(images, "Calibrating", len(images)):
            arrays = session.run([value.name for value in values], {"images": image[None].contiguous().numpy()})
            for value, array in zip(values, arrays, strict=True):
                planes = array.reshape(array.shape[1] if array.ndim == 4 else 1, -1)
                records[value].append((planes.min(1), planes.max(1), planes.mean(1)))
        columns = {value: np.stack(rows, 1) for value, rows in records.items()}
        return {
            value: _Statistics(lows.min(0), highs.max(0), means.mean(0))
            for value, (lows, highs, means) in columns.items()
        }

    def _equalize_channels(self, value: Any, statistics: dict[Any, _Statistics]) -> None:
        """Rescale each channel of `value` if it only connects convolutions, and update `statistics`.

        All channels share one scale, so a channel with small values and large weights would be rounded away. The
        factor balances the two, as in SmoothQuant (Xiao et al., 2023), and does not change the float outputs.
        """
        consumers, chain = value.consumers(), [value]
        while (producer := chain[-1].producer()).op_type in ("Relu", "MaxPool") and len(producer.inputs[0].uses()) == 1:
            chain.append(producer.inputs[0])
        if not all(node.op_type == "Conv" and _has_constant_weights(node) for node in (producer, *consumers)):
            return
        channel_count, weights = len(statistics[value].highs), [_get_constant(node.inputs[1]) for node in consumers]
        if any(weight.shape[1] != channel_count for weight in weights):  # A grouped convolution.
            return
        peaks = np.concatenate([np.abs(weight).max((2, 3)) for weight in weights])
        weight_ranges = (peaks / peaks.max(1, keepdims=True).clip(1e-12)).max(0).clip(_MIN_RANGE_RATIO)
        ranges = np.maximum(-statistics[value].lows, statistics[value].highs)
        factors = np.sqrt((ranges / max(ranges.max(), 1e-12)).clip(_MIN_RANGE_RATIO) / weight_ranges)
        for node, weight in zip(consumers, weights, strict=True):
            node.replace_input_with(1, self._add_constant(weight * factors[:, None, None]))
        for index, parameter in enumerate(producer.inputs[1:], 1):
            producer.replace_input_with(index, self._add_constant((_get_constant(parameter).T / factors).T))
        for key in statistics.keys() & chain:
            statistics[key] = _Statistics(*(column / factors for column in statistics[key]))

    def _compute_parameters(self, statistics: _Statistics) -> tuple[np.float32, np.integer]:
        """Return the scale and the zero point for an activation."""
        low, high = min(statistics.lows.min(), 0), max(statistics.highs.max(), 1e-6)
        if self.layout == "tensorrt":
            return np.float32(max(-low, high) / _MAX_INT8), np.int8(0)
        scale = np.float32((high - low) / _MAX_UINT8)
        return scale, np.uint8(round(-low / scale))

    def _quantize_weight(self, node: Any, axis: int, is_weight_only: bool) -> np.ndarray:
        """Quantize the weight of `node` for each output channel, which `axis` indexes, and return it rounded."""
        weight, max_value = _get_constant(node.inputs[1]), _MAX_INT8 if is_weight_only else _MAX_CONV_WEIGHT
        peaks = np.abs(weight).max(tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
        scales = np.maximum(peaks, max(_MIN_SCALE_RATIO * peaks.max(), 1e-8)) / max_value
        integers = np.round(weight / scales).astype(np.int8)
        if is_weight_only and self.layout != "tensorrt":  # ONNX Runtime folds these two nodes, but no DequantizeLinear.
            cast = self._build_node("Cast", integers, to=int(self.ir.DataType.FLOAT))
            nodes = [cast, self._build_node("Mul", cast.outputs[0], scales)]
        else:
            nodes = [
                self._build_node(
                    "DequantizeLinear", integers, scales.ravel(), np.zeros(scales.size, np.int8), axis=axis
                )
            ]
        self.graph.insert_before(node, nodes)
        node.replace_input_with(1, nodes[-1].outputs[0])
        return integers * scales

    def _quantize_conv(self, conv: Any, input_means: np.ndarray, is_weight_only: bool) -> None:
        """Quantize the weight of `conv`, and correct its bias for the mean rounding error (Nagel et al., 2019)."""
        weight, group_count = _get_constant(conv.inputs[1]), conv.attributes.get_int("group", 1)
        kernel_errors = (weight - self._quantize_weight(conv, 0, is_weight_only)).sum((2, 3))
        error = kernel_errors.reshape(group_count, -1, weight.shape[1]) @ input_means.reshape(group_count, -1, 1)
        bias = _get_constant(conv.inputs[2]) if len(conv.inputs) > 2 else 0
        conv.resize_inputs(3)
        conv.replace_input_with(2, self._add_constant(bias + error.ravel()))

    def _quantize_value(self, value: Any, statistics: _Statistics, integer_nodes: set[Any]) -> None:
        """Insert the pairs between `value` and its consumers."""
        scale, zero_point = self._compute_parameters(statistics)
        producer, uses = value.producer(), [use for use in value.uses() if use.node.op_type != "Shape"]

        def append_node(op_type: str, source: Any, *parameters: Any) -> Any:
            self.graph.insert_after(source.producer(), node := self._build_node(op_type, source, *parameters))
            return node.outputs[0]

        def append_pair(source: Any, pair_scale: np.float32 = scale) -> Any:
            parameters = [self._add_constant(parameter) for parameter in (pair_scale, zero_point)]
            return append_node("DequantizeLinear", append_node("QuantizeLinear", source, *parameters), *parameters)

        def append_barrier(source: Any) -> Any:
            """Clip to the lowest representable value. This changes no result, but no runtime moves a pair across it."""
            return append_node("Max", source, scale * np.float32(np.iinfo(zero_point).min - int(zero_point)))

        if producer not in integer_nodes:
            # ONNX Runtime would move the pair before a MaxPool, whose integer kernel is slow for channels-first input.
            source = append_barrier(value) if producer.op_type == "MaxPool" and self.layout != "openvino" else value
            rounded = append_pair(source)
            for index, use in enumerate(use for use in uses if use.node in integer_nodes):
                if index and self.layout == "tensorrt":
                    # ONNX Runtime fuses an int8 pair only if it has one consumer, and merges pairs of equal scale.
                    rounded = append_pair(source, scale * np.float32(1 + 1e-4 * index))
                use.node.replace_input_with(use.idx, rounded)
            return
        # The barrier keeps OpenVINO from moving the dequantization into a gate's layers, where its compiler crashes.
        rounded = append_pair(value)
        clipped = append_barrier(rounded)
        for use in uses:
            is_direct = use.node.op_type == "Relu" or (use.node in integer_nodes and self.layout != "tensorrt")
            use.node.replace_input_with(use.idx, rounded if is_direct else clipped)

    def _add_constant(self, array: Any) -> Any:
        self.constant_count += 1
        tensor = self.ir.tensor(np.asarray(array))
        value = self.ir.val(f"converted_{self.constant_count}", tensor.dtype, tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _build_node(self, op_type: str, *inputs: Any, **attributes: Any) -> Any:
        """Build a node that is not yet in the graph. Each NumPy value in `inputs` becomes an initializer."""
        values = [value if isinstance(value, self.ir.Value) else self._add_constant(value) for value in inputs]
        return self.ir.node(op_type, values, attributes)
