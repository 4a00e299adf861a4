"""Rendering of self-contained HTML reports from Jinja templates, with embedded images and plots."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from zoo.utils import files

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("zoo", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@contextmanager
def use_literal_text() -> Iterator[None]:
    """Make Matplotlib draw text literally, without `$math$` parsing or warnings about missing glyphs."""
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_png(figure: Figure) -> bytes:
    """Render `figure` to PNG bytes."""
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return buffer.getvalue()


def encode_svg_url(figure: Figure) -> str:
    """Return a data URL of `figure` as SVG. Its text stays text, so the browser's fonts draw any script."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "zoo"}):
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_data_url(image: Image.Image | bytes) -> str:
    """Return a data URL for PNG bytes, or for a PIL image encoded as JPEG."""
    image_format = "png"
    if isinstance(image, Image.Image):
        image.save(buffer := io.BytesIO(), image_format := "jpeg", quality=85)
        image = buffer.getvalue()
    return f"data:image/{image_format};base64,{base64.b64encode(image).decode()}"


def write_html(path: Path, template: str, **values: Any) -> None:
    """Render `template`, a path relative to the package, with `values`, and write it atomically to `path`."""
    html = _TEMPLATES.get_template(template).render(values)
    files.write_atomic(path, html.encode(errors="replace"))
