"""`zoo.Preprocessing`: the channel selection, intensity scaling, resize, crop and normalization saved with a model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from PIL.ImageCms import ImageCmsTransform
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_transform
from torch import Tensor

from zoo.data import images
from zoo.data.images import ChannelGroups, ImageSource, intensity
from zoo.data.images.color import build_srgb_transform
from zoo.data.images.intensity import IntensityRange, Uint8Converter
from zoo.data.images.limits import UnsupportedImageError
from zoo.data.images.rasters import DISPLAY_CHANNEL_COUNTS, DecodedImage, ImageInfo, Raster, get_display_slice
from zoo.utils.errors import ZooError

Resize = Literal["crop", "pad", "squash"]
Size = int | tuple[int, int]
"""The side of a square, or (height, width)."""
MAX_ASPECT = 30
_VALID_SIDES = range(32, 4097)
_TIMM_CROP_MODES = {"crop": "center", "pad": "border", "squash": "squash"}
_SCALE_FIELDS = ("integer_scale", "float_scale")


@dataclass(frozen=True)
class Preprocessing:
    """The evaluation transform of a model. Call it on an image to get the normalized input tensor.

    Args:
        size: The network's input size: the side of a square, or (height, width).
        crop_pct: The fraction of the resized image's side that the center crop keeps.
        interpolation: bilinear, bicubic, nearest or lanczos.
        resize: How to handle a different aspect ratio: crop, pad or squash.
        mean: The mean of each channel, from 0 to 1. Its length is the network's number of input channels.
        std: The standard deviation of each channel, from 0 to 1.
        integer_scale: The (black, white) values of high-bit-depth integer images: one pair, or one
            per channel. If neither scale is set, each image is scaled independently.
        float_scale: The same for floating-point images.
        stacked: Whether a grayscale or RGB network reads the pages of a TIFF stack as channels.
            Otherwise it reads only the first page.
        color_managed: Whether to convert from an embedded ICC profile to sRGB, and to invert a high-bit-depth
            white-is-zero TIFF. It is False for a model that was saved by a version that did neither.

    Raises:
        ZooError: If a field is invalid or out of range.
    """

    size: Size = 224
    crop_pct: float = 0.875
    interpolation: str = "bilinear"
    resize: Resize = "crop"
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    integer_scale: IntensityRange = ()
    float_scale: IntensityRange = ()
    stacked: bool = False
    color_managed: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))
        sides = tuple(self.size) if isinstance(self.size, list | tuple) else (self.size,) * 2
        if len(sides) != 2 or not all(side in _VALID_SIDES for side in sides):
            raise ZooError(f"The image size must be {_VALID_SIDES[0]} to {_VALID_SIDES[-1]}, not {self.size}.")
        height, width = map(int, sides)
        object.__setattr__(self, "size", height if height == width else (height, width))
        if self.resize not in _TIMM_CROP_MODES:
            raise ZooError(f"resize must be crop, pad or squash, not {self.resize!r}.")
        if self.interpolation not in ("bilinear", "bicubic", "nearest", "lanczos"):
            raise ZooError(f"interpolation must be bilinear, bicubic, nearest or lanczos, not {self.interpolation!r}.")
        if not 0.25 <= self.crop_pct <= 2:
            raise ZooError(f"crop_pct must be 0.25 to 2, not {self.crop_pct}.")
        for name in _SCALE_FIELDS:
            object.__setattr__(self, name, _validate_scale(name, getattr(self, name), self.num_channels))

    @property
    def shape(self) -> tuple[int, int]:
        """The input height and width."""
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    @property
    def size_label(self) -> str:
        """The input size as text, such as "224 px"."""
        return f"{self.size} px" if isinstance(self.size, int) else "{}×{} px".format(*self.size)

    @property
    def num_channels(self) -> int:
        """The number of channels that are decoded. It is 3 for a grayscale network, whose input starts as RGB."""
        return 3 if len(self.mean) in DISPLAY_CHANNEL_COUNTS else len(self.mean)

    def __call__(self, image: ImageSource) -> Tensor:
        """Return the normalized float32 (C, H, W) tensor for `image`. It accepts and raises what `pixels` does."""
        return self.normalize_pixels(self.pixels(image))

    def pixels(self, source: ImageSource) -> Tensor:
        """Decode, resize and crop an image, without normalizing it.

        Args:
            source: A path, encoded bytes, a PIL image or a dataset sample.

        Returns:
            A uint8 tensor of shape (C, H, W).

        Raises:
            ZooError: If the image is unreadable, or its channels or value range do not match the network's.
        """
        min_side = 2 * max(self.shape)

        def convert_image(decoded: DecodedImage) -> tuple[ChannelGroups, ImageCmsTransform | None]:
            decoded, transform = self.select_channels(decoded), None
            # Color conversion is slower than decoding, so it follows the crop, unless that adds padding or drops color.
            if self.resize != "pad" and len(self.mean) == 3 == decoded.info.num_channels:
                transform = build_srgb_transform(decoded.icc_profile, "RGB")
            decoded = decoded._replace(icc_profile=None) if transform else decoded
            return images.to_channel_groups(decoded, min_side, self._build_uint8_converter(decoded)), transform

        channel_groups, transform = images.decode_image(source, convert_image, min_side)
        pixels = self.resize_and_crop(channel_groups)
        return (
            torch.from_numpy(np.array(transform.apply(to_rgb_image(pixels)))).permute(2, 0, 1) if transform else pixels
        )

    def resize_and_crop(self, channel_groups: ChannelGroups) -> Tensor:
        """Resize and crop a decoded image to the input size.

        Args:
            channel_groups: A result of `load_channel_groups`.

        Returns:
            A uint8 tensor of shape (C, H, W).
        """
        pairs = zip(_build_resize_transforms(self), channel_groups, strict=True)
        tensors = [transform(self.limit_aspect_ratio(self.convert_color(group))) for transform, group in pairs]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def load_channel_groups(self, source: ImageSource, min_side: int | None = None) -> ChannelGroups:
        """Decode an image, select the network's channels, and scale them to 8 bits.

        Args:
            source: A path, encoded bytes, a PIL image or a dataset sample.
            min_side: If set, the decoder may downscale the image while its sides are at least this long.

        Returns:
            The uncropped image: one RGB PIL image, or one grayscale PIL image per channel.

        Raises:
            ZooError: If the image is unreadable, or its channels or value range do not match the network's.
        """

        def convert_image(decoded: DecodedImage) -> ChannelGroups:
            decoded = self.select_channels(decoded)
            return images.to_channel_groups(decoded, min_side, self._build_uint8_converter(decoded))

        return images.decode_image(source, convert_image, min_side)

    def describe_mismatch(self, info: ImageInfo) -> str | None:
        """Check an image's channels against the network's.

        Args:
            info: The image's metadata.

        Returns:
            The reason why the network cannot take the image, or None if it can.
        """
        if (
            info.num_channels == self.num_channels
            or self._uses_display_channels(info)
            or self._uses_alpha_as_channel(info)
        ):
            return None
        actual = {1: "is grayscale", 3: "is RGB"}.get(info.num_channels, f"has {info.num_channels} channels")
        expected = "grayscale or RGB images" if self.num_channels == 3 else f"{self.num_channels} channels"
        return f"it {actual}, and this model takes {expected}"

    def select_channels(self, decoded: DecodedImage) -> DecodedImage:
        """Select the channels that the network takes. Call it from a `decode_image` callback.

        Args:
            decoded: The image with all of its channels.

        Returns:
            The image with the network's channels.

        Raises:
            UnsupportedImageError: If the channels do not match. `decode_image` converts it to `UnreadableImage`.
        """
        if reason := self.describe_mismatch(decoded.info):
            raise UnsupportedImageError(reason)
        if not self.color_managed:
            decoded = images.drop_color_metadata(decoded)
        if self._uses_alpha_as_channel(decoded.info):
            return images.convert_alpha_to_channel(decoded)
        return images.select_display_channels(decoded) if self._uses_display_channels(decoded.info) else decoded

    def _uses_alpha_as_channel(self, info: ImageInfo) -> bool:
        return info.has_continuous_alpha and info.stored_channels == self.num_channels

    def _uses_display_channels(self, info: ImageInfo) -> bool:
        if info.is_stack:
            return self.num_channels == 3 and not self.stacked
        return self.num_channels == 3 and (info.num_channels in DISPLAY_CHANNEL_COUNTS or info.has_rgb)

    def _build_uint8_converter(self, decoded: DecodedImage) -> Uint8Converter | None:
        if decoded.info.pixel_type == "bytes" or not isinstance(decoded.image, Raster):
            return None
        scale, fallback_scale = self.integer_scale, self.float_scale
        if decoded.info.pixel_type == "floats":
            scale, fallback_scale = fallback_scale, scale
        if not (scale or fallback_scale):
            return intensity.build_fallback_converter(decoded.image)
        if not scale:
            peak = np.abs(intensity.compute_value_range(decoded.image.values)).max()
            training_peak = np.abs(fallback_scale).max()
            if peak and not intensity.is_same_magnitude(peak, training_peak):
                raise UnsupportedImageError(
                    f"it contains {decoded.info.pixel_type} up to {peak:g}, and this model was trained on values up to "
                    f"{training_peak:g}; convert it to the unit of the training images"
                )
        return partial(intensity.scale_to_uint8, scale=scale or fallback_scale)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Normalize pixels with `mean` and `std`.

        Args:
            pixels: A uint8 tensor of shape (..., C, H, W).

        Returns:
            A float32 tensor of the same shape, on the same device.
        """
        mean, std = _get_mean_and_std(self, pixels.device)
        return pixels.float().div_(255).sub_(mean).div_(std)

    def restore_pixels(self, images: Tensor) -> Tensor:
        """Invert `normalize_pixels`.

        Args:
            images: A normalized tensor of shape (..., C, H, W).

        Returns:
            A float32 tensor of the same shape, with values from 0 to 255.
        """
        mean, std = _get_mean_and_std(self, images.device)
        return (images * std + mean) * 255

    def convert_color(self, image: Image.Image) -> Image.Image:
        """Convert a channel group to the network's color mode.

        Args:
            image: One channel group.

        Returns:
            A grayscale image if the network has one input channel, and otherwise `image`.
        """
        return image.convert("L") if len(self.mean) == 1 else image

    def limit_aspect_ratio(self, image: Image.Image) -> Image.Image:
        """Limit the aspect ratio to `MAX_ASPECT`, so that resizing neither takes gigabytes nor rounds a side to 0.

        Args:
            image: One channel group.

        Returns:
            The image, center-cropped if `resize` is "crop" and otherwise squashed, if it exceeds the limit.
        """
        width, height = (min(side, MAX_ASPECT * min(image.size)) for side in image.size)
        if (width, height) == image.size:
            return image
        if self.resize != "crop":
            return image.resize((width, height))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))

    def override_format(
        self, size: Size | None = None, resize: Resize | None = None, channels: int | None = None
    ) -> Self:
        """Change the input format, and the fields that depend on it. An argument that is None changes nothing.

        Args:
            size: The new input size.
            resize: The new resize mode. A change resets `crop_pct`: to 1 for pad and squash, whose purpose is to keep
                the whole image, and to 0.95 for crop.
            channels: The new number of input channels. A change averages `mean` and `std` over the channels, and
                drops per-channel intensity scales, except between grayscale and RGB.

        Returns:
            The updated preprocessing.

        Raises:
            ZooError: If `size` or `resize` is invalid.
        """
        result = self if size is None else replace(self, size=size)
        if resize not in (None, self.resize):
            result = replace(result, resize=resize, crop_pct=0.95 if resize == "crop" else 1.0)
        if channels not in (None, len(self.mean)):
            mean, std = ((round(fmean(values), 3),) * channels for values in (self.mean, self.std))
            stale_fields = () if self.num_channels == 3 and channels in DISPLAY_CHANNEL_COUNTS else _SCALE_FIELDS
            scales: dict[str, Any] = {name: () for name in stale_fields if len(getattr(self, name)) > 1}
            result = replace(result, mean=mean, std=std, **scales)
        return result

    def get_extra_fields(self) -> dict[str, Any]:
        """Get the fields that `to_timm` cannot represent.

        Returns:
            `color_managed` and the others that are set, as keyword arguments for `from_timm`.
        """
        fields = {name: value for name in (*_SCALE_FIELDS, "stacked") if (value := getattr(self, name))}
        return fields | {"color_managed": self.color_managed}

    def to_timm(self) -> dict[str, Any]:
        """Convert to a timm data config.

        Returns:
            Keyword arguments for `timm.data.create_transform`, which are also keys of a `pretrained_cfg`.
        """
        return {
            "input_size": (len(self.mean), *self.shape),
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "crop_mode": _TIMM_CROP_MODES[self.resize],
            "mean": self.mean,
            "std": self.std,
        }

    @classmethod
    def from_timm(cls, cfg: dict[str, Any], **extra_fields: Any) -> Self:
        """Build a preprocessing from a timm data config.

        Args:
            cfg: A data config or `pretrained_cfg`.
            **extra_fields: A result of `get_extra_fields`.

        Returns:
            The equivalent preprocessing.

        Raises:
            ZooError: If a value is invalid or out of range.
        """
        resize_modes: dict[str, Any] = {crop_mode: resize for resize, crop_mode in _TIMM_CROP_MODES.items()}
        size, resize = cfg["input_size"][1:], resize_modes[cfg.get("crop_mode", "center")]
        return cls(size, cfg["crop_pct"], cfg["interpolation"], resize, cfg["mean"], cfg["std"], **extra_fields)


def _validate_scale(name: str, pairs: Any, num_channels: int) -> IntensityRange:
    try:
        scale = tuple((float(black), float(white)) for black, white in pairs)
    except (TypeError, ValueError) as error:
        raise ZooError(f"{name} must be a list of (black, white) pairs, not {pairs!r}.") from error
    if len(scale) not in (0, 1, num_channels):
        raise ZooError(f"{name} must have 1 or {num_channels} pairs, not {len(scale)}.")
    if not all(0 < white - black < math.inf for black, white in scale):
        raise ZooError(f"{name} must have finite pairs with black < white, not {scale}.")
    return scale


@cache
def _build_resize_transforms(preprocessing: Preprocessing) -> list[Callable[[Image.Image], Tensor]]:
    """Build timm's resize and crop for each channel group, so that both libraries produce identical pixels."""
    cfg = preprocessing.to_timm()
    mean = cfg.pop("mean")
    fills = [mean] if preprocessing.num_channels == 3 else [(value,) for value in mean]
    return [create_transform(**cfg, mean=fill, use_prefetcher=True) for fill in fills]


@cache
def _get_mean_and_std(preprocessing: Preprocessing, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor((preprocessing.mean, preprocessing.std), device=device)[..., None, None]


def to_rgb_image(pixels: Tensor) -> Image.Image:
    """Convert uint8 (C, H, W) `pixels` with any number of channels to an RGB PIL image, for display."""
    rgb = pixels[get_display_slice(len(pixels))].expand(3, -1, -1)
    return Image.fromarray(rgb.permute(1, 2, 0).cpu().numpy())


def stack_images(tensors: Sequence[Tensor]) -> Tensor:
    """Stack (C, H, W) `tensors` into an (N, C, H, W) batch in channels-last memory format."""
    return torch.stack([tensor.permute(1, 2, 0) for tensor in tensors]).permute(0, 3, 1, 2)
