"""`zoo.gates` and `zoo.gate_histograms`: the values of a network's attention gates."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from zoo.attention import Attention, Gates, state_of
from zoo.classifier import inference
from zoo.classifier.model import Classifier
from zoo.data.images import ImageSource
from zoo.data.inputs import iter_images
from zoo.data.samples import UnreadableImage
from zoo.interpretability.hooks import capture_activations
from zoo.networks.architectures import get_stage_strides
from zoo.networks.base import iter_attention_blocks, iter_converted_blocks
from zoo.utils.console import log, track_progress
from zoo.utils.private_api import unwrap_compiled


def capture_gates(model: Classifier, callback: Callable[[str, Gates], None]) -> AbstractContextManager[None]:
    """Return a context in which `callback` receives each block's name and gates. `model` must be in eval mode."""

    def report_gates(name: str, attention: Attention, x: Tensor, output: Tensor) -> None:
        callback(name.removesuffix(".attention"), attention.compute_gates(x, state_of(x)))

    names = [f"{name}.attention" for name, _ in iter_attention_blocks(unwrap_compiled(model.net))]
    return capture_activations(model, names, report_gates)


def gates(model: Classifier, images: Tensor) -> dict[str, Gates]:
    """Compute the attention gates of every block for a batch, in eval mode.

    Args:
        model: The classifier. It is not modified.
        images: A normalized float or uint8 batch, shaped (B, C, H, W).

    Returns:
        The gates by block name and gate name, such as `{"layer1.0": {"channel": tensor}}`. Each broadcasts against the
        (B, C, H, W) feature map that it applies to. Empty for a model without attention. An ordinary module from
        `zoo.register_block` has one gate, "gain": its output divided by its input.
    """
    gates_by_block: dict[str, Gates] = {}
    with model.use_eval_mode(), capture_gates(model, gates_by_block.__setitem__), torch.no_grad():
        model.compute_logits(images)
    return gates_by_block


def _map_blocks_to_stages(net: nn.Module) -> dict[str, str]:
    """Map each block name to its stage name. A stage may span several containers, and has the name of the last."""
    stage_names, block_stages = get_stage_strides(net), {}
    stage = list(stage_names)[-1]
    for name, _ in reversed(list(iter_converted_blocks(net))):
        stage = container if (container := name.rpartition(".")[0]) in stage_names else stage
        block_stages[name] = stage
    return block_stages


def gate_histograms(model: Classifier, images: Iterable[ImageSource], bins: int = 200) -> dict[str, dict[str, Tensor]]:
    """Compute histograms of the attention gate values over a set of images.

    Memory use is independent of the number of images. Unreadable images are logged and skipped.

    Args:
        model: The classifier. It is not modified.
        images: Images in any form that `Classifier.predict` accepts.
        bins: The number of equal-width bins between 0 and 1. Values outside that range count in the end bins.

    Returns:
        The bin counts by gate name and stage name, as `{gate: {stage: counts}}`.
    """
    counts: dict[str, dict[str, Tensor]] = {}
    block_stages = _map_blocks_to_stages(unwrap_compiled(model.net))

    def count_gates(block: str, block_gates: Gates) -> None:
        stage = block_stages[block]
        for name, gate in block_gates.items():
            by_stage = counts.setdefault(name, {})
            by_stage[stage] = by_stage.get(stage, 0) + gate.float().clamp(0, 1).histc(bins, 0, 1).long().cpu()

    sources = iter_images(images, model.transform)
    with model.use_eval_mode(), capture_gates(model, count_gates):
        outputs = inference.iter_outputs(model.compute_logits, model.spec, model.device, sources)
        for _, output in track_progress(outputs, "Counting gates"):
            if isinstance(output, UnreadableImage):
                log.warning("%s", output)
    return counts
