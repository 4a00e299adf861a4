"""`zoo embed`: write image embeddings to an .npz or CSV file."""

import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from zoo.cli.inference import InferenceOptions, OutputStream
from zoo.utils import files
from zoo.utils.console import escape_unprintable, track_progress
from zoo.utils.errors import ZooError
from zoo.utils.overwrite_check import FEATURES, PREDICTIONS, check_overwrite
from zoo.utils.signatures import accept_fields

_OUTPUT_TYPES = {".csv": PREDICTIONS, ".npz": FEATURES}


@accept_fields(InferenceOptions)
def embed_command(
    paths: list[str],
    out: str,
    overwrite: bool = False,
    **inference_options: Any,
) -> None:
    """Write each image's embedding: the features that are the input to the model's head.

    Args:
        paths: Files, directories or glob patterns.
        out: The output file: .npz, for NumPy arrays named features and paths, or .csv.
        overwrite: Replace earlier features in the output file.
    """
    output_path = Path(out).expanduser()
    if output_path.suffix not in _OUTPUT_TYPES:
        raise ZooError(f"--out {out} must end in .npz or .csv, which store the paths with the features.")
    check_overwrite(output_path, _OUTPUT_TYPES[output_path.suffix], overwrite)
    outputs = OutputStream(paths, InferenceOptions(**inference_options), num_classes=0)
    remaining = iter(outputs)
    first = next(remaining)  # `OutputStream` raises if there is none.
    embeddings, feature_count = track_progress(chain([first], remaining), "Embedding"), len(first[1])
    if output_path.suffix == ".csv":
        header = ["path", *(f"feature_{index}" for index in range(feature_count))]
        rows = ([path, *features.tolist()] for path, features in embeddings)
        files.write_csv(output_path, chain([header], rows))
    else:
        _write_npz(output_path, embeddings, feature_count)
    print(f"Wrote {feature_count} features for each of {outputs.image_count} images to {escape_unprintable(out)}.")
    outputs.check_failures()


def _write_npz(path: Path, outputs: Iterable[tuple[str, Tensor]], feature_count: int) -> None:
    """Buffer the features in a temporary file: the array header needs the row count, and memory must stay bounded."""
    image_paths = []
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as buffer:
        for image_path, output in outputs:
            image_paths.append(image_path)
            buffer.write(output.numpy().tobytes())
        buffer.flush()
        features = np.memmap(buffer, np.float32, "r", shape=(len(image_paths), feature_count))
        with files.open_atomic(path) as file:
            np.savez(file, features=features, paths=np.array(image_paths))
