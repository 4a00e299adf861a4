"""Training augmentation: random resized crop, flips, rotation, translation, RandAugment and the user's transform.

An image's augmentation is a function of its seed. The geometric transforms of a whole batch run as two matrix
multiplications, on any device.
"""

import math
import random
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data import RandomResizedCropAndInterpolation, rand_augment_transform
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from zoo.data.augmentation import Augmentation, Transform
from zoo.data.cache import DecodedPixels, pad_images
from zoo.data.images import ChannelGroups, ImageInfo
from zoo.data.preprocessing import Preprocessing, stack_images
from zoo.data.samples import Sample
from zoo.utils import hardware
from zoo.utils.errors import ZooError
from zoo.utils.global_state import preserve_rng_state

_MAX_BUFFER_SCALE = 2
"""The maximum factor by which a buffer's side is extended for images that keep their aspect ratio."""
_CROP_GRID_HEIGHT = 1024
"""The height of the integer grid on which crop coordinates are sampled."""


class Views(NamedTuple):
    """The geometric transform of each image in a batch.

    Attributes:
        spans: (N, 2, 3): the crop's start, the crop's end and the image's length, for rows and then columns. An end
            before the start flips that axis. The area outside the image gets the fill color.
        rotated: The batch indices of the images that are then rotated by 90 degrees.
    """

    spans: Tensor
    rotated: Tensor


class Augmenter:
    """Decodes training images into padded buffers and augments them.

    Args:
        preprocessing: The model's preprocessing.
        augmentation: The augmentation settings.
        transform: The user's transform, which is applied first.
        infos: The available metadata of the training images, which determines `buffer_shape`.

    Raises:
        ZooError: If `augmentation` has an "auto" field, or `transform` is set and the images are not grayscale or RGB.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        augmentation: Augmentation,
        transform: Transform | None = None,
        infos: Sequence[ImageInfo] = (),
    ) -> None:
        if names := augmentation.auto_fields:
            raise ZooError(f"Only zoo.finetune and zoo.train resolve {names[0]}=auto. With your own Trainer, set it.")
        if transform and preprocessing.num_channels != 3:
            raise ZooError(f"transform requires grayscale or RGB images, not {preprocessing.num_channels} channels.")
        self.preprocessing, self.augmentation = preprocessing, augmentation
        self.transform, self._min_crop = transform, float(augmentation.min_crop)
        self.buffer_shape = self._compute_buffer_shape(infos)
        mean_color = [round(255 * mean) for mean in preprocessing.mean]
        self._fill = torch.tensor(mean_color)
        max_translation = int(0.45 * min(preprocessing.shape))
        self._policies = [
            rand_augment_transform(policy, {"img_mean": fill, "translate_const": max_translation})
            for fill in ([tuple(mean_color)] if len(mean_color) == 3 else mean_color)
            if (policy := augmentation.randaugment)
        ]

    @property
    def needs_pillow(self) -> bool:
        """Whether the augmentation must run on the CPU, for RandAugment or the user's transform."""
        return bool(self.transform or self._policies)

    def _compute_buffer_shape(self, infos: Sequence[ImageInfo]) -> tuple[int, int, int]:
        """Compute the (H, W, C) that the smallest crop needs, limited to the 75th percentile of the image sizes."""
        scale = _MAX_BUFFER_SCALE if self.transform else 1 / math.sqrt(self._min_crop)
        sides = np.array(self.preprocessing.shape) * scale
        if infos:
            sizes = [(info.height, info.width) for info in infos]
            typical, largest = np.quantile(sizes, (1 if self.transform else 0.75, 1), axis=0)
            typical = np.maximum(typical, np.minimum(largest, self.preprocessing.shape))
            downscaled = typical * min((sides / typical).max(), 1)
            is_uncropped = self.preprocessing.resize != "crop" and not self.transform
            sides = np.minimum(downscaled, sides * (1 if is_uncropped else _MAX_BUFFER_SCALE))
        height, width = np.ceil(sides - 1e-6).astype(int).tolist()
        return height, width, 3 if self.transform else len(self.preprocessing.mean)

    def decode_sample(self, sample: Sample) -> DecodedPixels:
        """Decode `sample` to fit the buffer, without augmentation, or raise `UnreadableImage`."""
        return self.resize_to_buffer(self.preprocessing.load_channel_groups(sample, max(self.buffer_shape[:2])))

    def resize_to_buffer(self, channel_groups: ChannelGroups) -> DecodedPixels:
        """Downscale each side of `channel_groups` that exceeds `buffer_shape`, and stack the channels."""
        channel_groups = tuple(map(self.preprocessing.limit_aspect_ratio, channel_groups))
        width, height = channel_groups[0].size
        size = min(width, self.buffer_shape[1]), min(height, self.buffer_shape[0])
        converted = channel_groups if self.transform else map(self.preprocessing.convert_color, channel_groups)
        pixels = np.dstack([np.asarray(group.resize(size)) for group in converted])
        return DecodedPixels(torch.from_numpy(pixels), width / height)

    def augment_batch(self, pixels: Tensor, sizes: Tensor, seeds: Sequence[int], shape: Sequence[int]) -> Tensor:
        """Apply all augmentations to a batch.

        Args:
            pixels: The padded buffers from `pad_images`.
            sizes: The image sizes from `pad_images`.
            seeds: One seed per image.
            shape: The output height and width.

        Returns:
            A uint8 tensor of shape (N, C, *shape), in channels-last memory format.

        Raises:
            ZooError: If the user's transform returns an unsupported type.
        """
        if self.transform:
            with preserve_rng_state():
                images = list(map(partial(self._apply_transform, self.transform), pixels, sizes.tolist(), seeds))
            pixels, sizes = pad_images(images, self.buffer_shape)
            if len(self._fill) == 1:
                grayscale = [np.asarray(Image.fromarray(buffer.numpy()).convert("L")) for buffer in pixels]
                pixels = torch.from_numpy(np.stack(grayscale))[..., None]
        batch = self.warp_batch(pixels, self.sample_views(sizes, seeds, shape), shape)
        if not self._policies:
            return batch
        with preserve_rng_state():
            return stack_images(list(map(self._apply_randaugment, batch, seeds)))

    def warp_batch(self, pixels: Tensor, views: Views, shape: Sequence[int]) -> Tensor:
        """Call `warp_images` with the preprocessing's mean as the fill color."""
        return warp_images(pixels, views, shape, self._fill)

    def sample_views(self, sizes: Tensor, seeds: Sequence[int], shape: Sequence[int]) -> Views:
        """Sample each image's crop, translation, flips and rotation. The arguments are those of `augment_batch`."""
        rng_state = random.getstate()  # timm samples crops from the global RNG.
        try:
            views = [self._sample_view(size, seed, shape) for size, seed in zip(sizes.tolist(), seeds, strict=True)]
        finally:
            random.setstate(rng_state)
        spans, is_rotated = zip(*views, strict=True)
        return Views(torch.tensor(spans), torch.tensor(is_rotated).nonzero()[:, 0])

    def _sample_view(self, size: list[float], seed: int, shape: Sequence[int]) -> tuple[list[tuple[float, ...]], bool]:
        random.seed(seed)
        height, width, aspect = size
        settings, (input_height, input_width) = self.augmentation, self.preprocessing.shape
        crop = self._sample_crop(aspect if self.preprocessing.resize == "crop" else input_width / input_height)
        enabled = (settings.flip, settings.upside_down, settings.turn, settings.turn)
        hflip, vflip, rotate_180, rotate_90 = (bool(flag) and random.random() < 0.5 for flag in enabled)
        relative_aspect = aspect * input_height / input_width if self.preprocessing.resize == "pad" else 1
        fractions = min(1 / relative_aspect, 1), min(relative_aspect, 1)  # The image's part of each padded side.
        flips = vflip != rotate_180, hflip != rotate_180
        spans: list[tuple[float, ...]] = []
        for bounds, fraction, length, side, flip in zip(crop, fractions, (height, width), shape, flips, strict=True):
            max_shift = round(settings.shift * side)
            shift = max_shift and random.randint(-max_shift, max_shift) / side * (bounds[1] - bounds[0])
            start, end = (((x + shift - 0.5) / fraction + 0.5) * length for x in bounds)
            spans.append((end, start, length) if flip else (start, end, length))
        return spans, rotate_90

    def get_center_views(self, sizes: Tensor) -> Views:
        """Return the views that match the evaluation resize and crop, for the image `sizes` from `pad_images`."""
        preprocessing, lengths = self.preprocessing, sizes[:, :2]
        relative_aspect = sizes[:, 2:] * preprocessing.shape[0] / preprocessing.shape[1]
        ratios = torch.cat((relative_aspect, 1 / relative_aspect), 1)
        limits = {"crop": (0, 1), "pad": (1, math.inf), "squash": (1, 1)}[preprocessing.resize]
        half_extent = lengths * ratios.clamp(*limits) * preprocessing.crop_pct / 2
        spans = torch.stack((lengths / 2 - half_extent, lengths / 2 + half_extent, lengths), 2)
        return Views(spans, torch.empty(0, dtype=torch.long))

    def _sample_crop(self, aspect: float) -> list[tuple[float, float]]:
        """Sample (top, bottom) and (left, right) as fractions of an image with the aspect ratio `aspect`."""
        if self._min_crop == 1 and self.preprocessing.resize != "crop":
            return [(0, 1), (0, 1)]
        input_aspect = self.preprocessing.shape[1] / self.preprocessing.shape[0]
        grid = torch.empty(0, _CROP_GRID_HEIGHT, max(round(_CROP_GRID_HEIGHT * aspect), 1))
        ratios = (input_aspect * 3 / 4, input_aspect * 4 / 3)
        top, left, height, width = RandomResizedCropAndInterpolation.get_params(grid, (self._min_crop, 1.0), ratios)
        spans = zip((top, left), (height, width), grid.shape[1:], strict=True)
        return [(start / side, (start + length) / side) for start, length, side in spans]

    def _apply_transform(self, transform: Transform, buffer: Tensor, size: list[float], seed: int) -> DecodedPixels:
        """Apply the user's `transform` to one image, at its original aspect ratio."""
        height, width, aspect = int(size[0]), int(size[1]), size[2]
        image = Image.fromarray(buffer[:height, :width].numpy())
        width = max(width, round(height * aspect))
        _seed_rngs(seed)
        result = transform(image.resize((width, max(round(width / aspect), 1))))
        if getattr(result, "dtype", None) in (torch.uint8, np.uint8):
            result = to_pil_image(result)
        if not isinstance(result, Image.Image):
            raise ZooError(
                "transform must return a PIL image or a uint8 tensor. "
                "Remove ToTensor and Normalize, because the model normalizes its input."
            )
        return self.resize_to_buffer((result.convert("RGB"),))

    def _apply_randaugment(self, image: Tensor, seed: int) -> Tensor:
        results = []
        for policy, channel_group in zip(self._policies, image.chunk(len(self._policies)), strict=True):
            _seed_rngs(seed ^ 1)  # Different from the crop's seed, and the same for every channel group.
            results.append(np.asarray(policy(to_pil_image(channel_group))))
        return torch.from_numpy(np.dstack(results)).permute(2, 0, 1)


def _seed_rngs(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def warp_images(pixels: Tensor, views: Views, shape: Sequence[int], fill: Tensor) -> Tensor:
    """Crop, resize, flip and rotate a batch on its device.

    Args:
        pixels: uint8, (N, H, W, C).
        views: The transform of each image.
        shape: The output height and width.
        fill: (C,): the color of the area outside an image.

    Returns:
        A uint8 tensor of shape (N, C, *shape), in channels-last memory format.
    """
    spans, rotated, fill = (hardware.move_to_device(x, pixels.device) for x in (*views, fill))
    batch = _resample_images(pixels, spans, shape, fill)
    if len(rotated):
        subset = _resample_images(pixels.index_select(0, rotated), spans.index_select(0, rotated), shape[::-1], fill)
        batch.index_copy_(0, rotated, subset.rot90(1, (1, 2)))
    return batch.permute(0, 3, 1, 2)


def _resample_images(pixels: Tensor, spans: Tensor, shape: Sequence[int], fill: Tensor) -> Tensor:
    dtype = torch.bfloat16 if hardware.has_bf16(pixels.device) else torch.float32
    (count, height, width, channels), fill = pixels.shape, fill.to(dtype)
    row_weights = _compute_bilinear_weights(spans[:, 0], shape[0], height).to(dtype)
    column_weights = _compute_bilinear_weights(spans[:, 1], shape[1], width).to(dtype)
    # With the fill subtracted, zero weights produce the fill color. bfloat16 is also more precise near zero.
    x = row_weights @ pixels.flatten(2).to(dtype).sub_(fill.repeat(width))
    x = column_weights @ x.view(count, -1, width, channels).transpose(1, 2).flatten(2)
    x = x.add_(fill.repeat(shape[0])).round_().clamp_(0, 255).to(torch.uint8)
    return x.view(count, shape[1], shape[0], channels).transpose(1, 2).contiguous()


def _compute_bilinear_weights(spans: Tensor, output_size: int, input_size: int) -> Tensor:
    """Compute the (N, output_size, input_size) weights of Pillow's antialiased bilinear filter along one axis."""
    start, end, length = spans[:, :, None, None].unbind(1)
    step = (end - start) / output_size
    output_centers = start + step * torch.arange(0.5, output_size, device=spans.device)[:, None]
    input_centers = torch.arange(0.5, input_size, device=spans.device)
    weights = (step.abs().clamp(min=1) - (input_centers - output_centers).abs_()).clamp_(min=0)
    weights *= input_centers < length
    is_inside = (output_centers >= 0) & (output_centers <= length)
    return weights.mul_(is_inside / weights.sum(2, keepdim=True).clamp(min=1e-6))
