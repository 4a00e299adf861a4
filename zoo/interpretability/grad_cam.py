"""`zoo.grad_cam`: gradient-weighted class activation maps (Selvaraju et al., ICCV 2017)."""

import math
import operator
from contextlib import suppress
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.nn import functional

from zoo.classifier.model import Classifier
from zoo.data import labels
from zoo.interpretability.hooks import capture_activations
from zoo.networks.architectures import get_architecture
from zoo.utils.errors import ZooError, format_suggestion
from zoo.utils.private_api import unwrap_compiled


def resolve_class_index(model: Classifier, label: str | SupportsIndex) -> int:
    """Return the index in `model.labels` of `label`, a class name or index. Raise `ZooError` without a unique match."""
    with suppress(TypeError):
        if 0 <= (index := operator.index(label)) < len(model.labels):  # type: ignore[arg-type]
            return index
    if (label_index := labels.find_label_indices([str(label)], model.labels).get(str(label))) is None:
        hint = format_suggestion(str(label), model.labels)
        raise ZooError(f"label={label!r} does not match exactly one class of {model.spec.architecture}.{hint}")
    return label_index


def grad_cam(model: Classifier, images: Tensor, label: str | SupportsIndex | None = None) -> dict[str, Tensor]:
    """Compute a Grad-CAM heatmap for each stage of the network, or for the last blocks of a transformer.

    Args:
        model: The classifier. It is not modified.
        images: A normalized float or uint8 batch, shaped (B, C, H, W).
        label: The name or index of the class to explain. The default is each image's most probable class or label, or
            the first regression target.

    Returns:
        A (B, H, W) tensor for each stage name. Each image's heatmap is scaled to the range 0 to 1.

    Raises:
        ZooError: If `label` does not match exactly one class, or no stage of the network has a spatial layout.
    """
    activations: dict[str, Tensor] = {}
    net, name = unwrap_compiled(model.net), model.spec.architecture
    is_generic, modules = get_architecture(name).is_generic, dict(net.named_modules())
    candidates = list(net.feature_info)[-5 if is_generic else 1 :]
    stages = {stage["module"]: stage for stage in candidates if stage["module"] in modules}
    with (
        model.use_eval_mode(),
        torch.inference_mode(False),
        torch.enable_grad(),
        capture_activations(model, stages, lambda stage, module, x, y: activations.update({stage: y})),
    ):
        logits = model.compute_logits(model.normalize_images(images).clone().requires_grad_())
        label = 0 if label is None and model.task == "regression" else label
        target_logits = logits.amax(1) if label is None else logits[:, resolve_class_index(model, label)]
        activations = {stage: output for stage, output in activations.items() if isinstance(output, Tensor)}
        outputs = list(activations.values())
        gradients = torch.autograd.grad(target_logits.sum(), outputs, materialize_grads=True) if outputs else ()
    cams, size = {}, images.shape[2:]
    for (stage, features), gradient in zip(activations.items(), gradients, strict=True):
        if is_generic:
            maps = _to_feature_map(torch.cat([features.detach(), gradient]), net, stages[stage], size)
            if maps is None or not maps[len(images) :].any():  # The head of a ViT reads no patch of the last block.
                continue
            features, gradient = maps.chunk(2)
        cam = (features.detach() * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).float().relu()
        if is_generic:  # Most have a patch embedding, whose cells are centered on their patches.
            cam = functional.interpolate(cam, size, mode="bilinear")[:, 0]
        else:
            cam = _upsample_cam(cam, stages[stage]["reduction"], size)[:, 0]
        cams[stage] = cam / cam.amax((1, 2), keepdim=True).clamp(min=1e-30)
    if not cams:
        raise ZooError(f"Grad-CAM needs stages that output feature maps or patch tokens, and {name} has none.")
    return dict(list(cams.items())[-4:]) if is_generic else cams


def _to_feature_map(x: Tensor, net: Any, stage: dict[str, Any], size: torch.Size) -> Tensor | None:
    """Return the output `x` of `stage` for images of `size` as (B, C, H, W), or None if it has no such layout."""
    if x.ndim == 4:
        is_channels_last = getattr(net, "output_fmt", None) == "NHWC" or x.shape[1] != stage["num_chs"]
        return x.permute(0, 3, 1, 2) if is_channels_last else x
    patches = x[:, getattr(net, "num_prefix_tokens", 0) :]
    for round_side in (math.ceil, math.floor):
        grid = [round_side(side / stage["reduction"]) for side in size]
        if x.ndim == 3 and math.prod(grid) == patches.shape[1]:
            return patches.mT.unflatten(2, grid)
    return None


def _upsample_cam(cam: Tensor, stride: int, size: torch.Size) -> Tensor:
    """Upsample `cam` to `size` with cell i centered on pixel i·stride. Plain upsampling is off by half a cell."""
    covered_size = [(cell_count - 1) * stride + 1 for cell_count in cam.shape[2:]]
    cam = functional.interpolate(cam, covered_size, mode="bilinear", align_corners=True)
    return functional.pad(cam, (0, size[1] - covered_size[1], 0, size[0] - covered_size[0]), "replicate")
