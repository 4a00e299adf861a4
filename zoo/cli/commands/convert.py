"""`zoo convert`: import a third-party checkpoint."""

from pathlib import Path
from typing import Literal

from zoo.classifier.convert import convert
from zoo.utils.errors import ZooError
from zoo.weights.serialization import check_save_directory


def convert_command(
    file: str,
    out: str,
    attention: str | None = None,
    labels: str | None = None,
    size: int | None = None,
    crop_pct: float | None = None,
    interpolation: Literal["bilinear", "bicubic"] | None = None,
    overwrite: bool = False,
    architecture: str | None = None,
) -> None:
    """Import a third-party checkpoint.

    Args:
        file: The checkpoint. No code in it is executed.
        out: The directory to save the model in.
        attention: The attention block to graft onto a plain network, such as dca_se.
        labels: A text file with one class name per line, in class order.
        size: The input size. Defaults to the source library's.
        crop_pct: The fraction of the shorter side that the center crop keeps. Defaults to the source library's.
        interpolation: The resize filter. Defaults to the source library's.
        overwrite: Replace an existing model in out.
        architecture: The network's name in its source library, if the checkpoint does not identify it; or the
            name.tag of a publisher's checkpoint that was downloaded by hand.
    """
    check_save_directory(Path(out).expanduser(), overwrite)
    try:
        lines = Path(labels).expanduser().read_text("utf-8-sig").splitlines() if labels else None
    except UnicodeDecodeError as error:
        raise ZooError(f"{labels} is not UTF-8 text. Save it as UTF-8.") from error
    class_names = None if lines is None else [line.strip() for line in lines if line.strip()]
    options = {"size": size, "crop_pct": crop_pct, "interpolation": interpolation}
    overrides = {name: value for name, value in options.items() if value is not None}
    model = convert(file, attention, class_names, architecture, **overrides)
    model.save_pretrained(out)
    print(
        f"Saved {model.spec.architecture} in {out}: {len(model.labels)} classes, attention {model.attention}, "
        f"{model.transform.size_label}, crop {model.transform.crop_pct}, {model.transform.interpolation}."
    )
