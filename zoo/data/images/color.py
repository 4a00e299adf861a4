"""Conversion from an embedded ICC profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
"""Pillow's mode for each ICC color space."""
_PROBE_LEVELS = np.arange(0, 256, 17, dtype=np.uint8)
_MAX_SRGB_DIFFERENCE = 4
"""In levels of 255. Vendors' sRGB profiles round the primaries and sample the transfer curve differently."""


@lru_cache(16)
def build_srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from the ICC `profile` to sRGB, for an image in `mode`: RGB, L or CMYK.

    Returns:
        None if the profile is absent, is corrupt, is for another mode, or is equivalent to sRGB.
    """
    if not profile:
        return None
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if _MODES.get(source.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, ValueError):
        return None
    colors = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > _MAX_SRGB_DIFFERENCE else None
