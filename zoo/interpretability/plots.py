"""Matplotlib figures of Grad-CAM heatmaps, attention gates and gate histograms."""

from collections.abc import Sequence
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from zoo.attention import Gates
from zoo.data.preprocessing import to_rgb_image

_MAX_BLOCKS = 8
_GATE_RANGE = (-1, 2)
"""The limits of the color scale. The gain of a user's block is unbounded."""
_AXIS_NAMES = ("channel", "height", "width")


class Explanation(NamedTuple):
    """The Grad-CAM heatmaps and gates of one model for one image.

    Attributes:
        name: The model's display name.
        attention: The value of `Classifier.attention`, such as "neutral" or "trained".
        pixels: The resized and cropped image, before normalization.
        label: The class or regression target that is explained.
        prediction: The formatted probability or value of `label`.
        cams: The result of `zoo.grad_cam`.
        gates: The result of `zoo.gates`.
    """

    name: str
    attention: str
    pixels: Tensor
    label: str
    prediction: str
    cams: dict[str, Tensor]
    gates: dict[str, Gates]


def _hide_axes(axes: Any) -> Any:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    return axes


def plot_cams(explanations: Sequence[Explanation]) -> Figure:
    """Plot a row for each of `explanations`: the image, then its Grad-CAM overlay for each stage."""
    column_count = 1 + max(len(explanation.cams) for explanation in explanations)
    figure = Figure(figsize=(11, 2.45 * len(explanations)), layout="constrained")
    grid = figure.subplots(len(explanations), column_count, squeeze=False)
    for row, explanation in zip(grid, explanations, strict=True):
        image = to_rgb_image(explanation.pixels)
        for axes in row:
            _hide_axes(axes).imshow(image)
        label = explanation.label
        label = shorten(label, 26, placeholder="…") if " " in label[:25] else label[:26]
        row[0].set_title(f"{label} ({explanation.prediction})", fontsize=10)
        row[0].set_ylabel(f"{explanation.name[-28:]}\nattention: {explanation.attention}", fontsize=9)
        for stage_number, (axes, cam) in enumerate(zip(row[1:], explanation.cams.values(), strict=False), 1):
            axes.imshow(cam[0].cpu().numpy(), cmap="inferno", alpha=0.62, vmin=0, vmax=1)
            axes.set_title(f"Stage {stage_number}", fontsize=10)
    return figure


def plot_gates(explanation: Explanation) -> Figure:
    """Plot a row for each gate name in `explanation`: channel gates as strips, and plane gates as 2-D heatmaps."""
    gate_names = list(next(iter(explanation.gates.values())))
    figure = Figure(figsize=(11, 0.4 + 2.1 * len(gate_names)), layout="constrained")
    figure.suptitle(f"Gates of {explanation.name}", fontsize=11)
    for panel, gate_name in zip(figure.subfigures(len(gate_names), squeeze=False).flat, gate_names, strict=True):
        gates = {block: block_gates[gate_name][0].float().cpu() for block, block_gates in explanation.gates.items()}
        gates = {block: gate.clamp(*_GATE_RANGE) for block, gate in gates.items()}
        max_deviation = max(1e-3, *(float((gate - 0.5).abs().max()) for gate in gates.values()))
        style = {"cmap": "RdBu_r", "vmin": 0.5 - max_deviation, "vmax": 0.5 + max_deviation, "aspect": "auto"}
        gate_axes = [axis for axis in range(3) if any(gate.shape[axis] > 1 for gate in gates.values())] or [0]
        plot_panel = _plot_channel_gates if gate_axes == [0] else _plot_plane_gates
        panel.colorbar(plot_panel(panel, gates, gate_axes, style), ax=panel.axes, pad=0.01, label="gate")
    return figure


def _plot_channel_gates(panel: Any, gates: dict[str, Tensor], gate_axes: list[int], style: dict[str, Any]) -> Any:
    max_channels = max(map(len, gates.values()))
    rows = [gate.flatten()[torch.arange(max_channels) * len(gate) // max_channels] for gate in gates.values()]
    axes = panel.add_subplot(xticks=[], xlabel="Channels")
    first_blocks = {row: block for row, block in enumerate(gates) if block.endswith(".0")}
    axes.set_yticks(list(first_blocks), list(first_blocks.values()), fontsize=8)
    return axes.imshow(torch.stack(rows).numpy(), interpolation="nearest", **style)


def _plot_plane_gates(panel: Any, gates: dict[str, Tensor], gate_axes: list[int], style: dict[str, Any]) -> Any:
    block_indices = np.linspace(0, len(gates) - 1, min(len(gates), _MAX_BLOCKS)).round().astype(int)
    pooled_axis = min({0, 1, 2}.difference(gate_axes), default=0)  # A gate for each value is averaged over channels.
    for axes, index in zip(panel.subplots(1, len(block_indices), squeeze=False).flat, block_indices, strict=True):
        block = list(gates)[index]
        heatmap = _hide_axes(axes).imshow(gates[block].mean(pooled_axis).numpy(), **style)
        axes.set_title(block, fontsize=8)
        axes.set_box_aspect(1)
    panel.axes[0].set_ylabel(
        " × ".join(name for axis, name in enumerate(_AXIS_NAMES) if axis != pooled_axis), fontsize=9
    )
    return heatmap


def plot_histograms(counts: dict[str, dict[str, dict[int, Tensor]]]) -> Figure:
    """Plot `counts[model][gate][stage]` with a row for each gate, a column for each stage and a line for each model."""
    gate_names = list(dict.fromkeys(gate_name for gates in counts.values() for gate_name in gates))
    figure = Figure(figsize=(11, 0.6 + 2 * len(gate_names)), layout="constrained")
    stage_numbers = sorted({number for gates in counts.values() for stages in gates.values() for number in stages})
    grid = figure.subplots(len(gate_names), len(stage_numbers), squeeze=False, sharex=True)
    lines = {}
    for color_index, (model, gates) in enumerate(counts.items()):
        for gate_name, stages in gates.items():
            row = grid[gate_names.index(gate_name)]
            row[0].set_ylabel(f"{gate_name} gates")
            for stage_number, bins in stages.items():
                axes, edges = row[stage_numbers.index(stage_number)], np.linspace(0, 1, len(bins) + 1)
                lines[model] = axes.stairs((bins / bins.sum()).numpy(), edges, color=f"C{color_index}")
                axes.set(title=f"Stage {stage_number}", yticks=[], xlim=(0, 1), xticks=[0, 0.5, 1])
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure
