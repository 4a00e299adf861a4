"""The ridge initialization of a new head."""

import numpy as np
from PIL import Image, ImageDraw
from support import read_metrics, run_finetune


def test_short_regression_run_keeps_the_accuracy_of_the_ridge_fit(tmp_path):
    rng, pairs = np.random.default_rng(0), []
    for index in range(80):
        image = Image.fromarray(rng.integers(60, size=(48, 48, 3), dtype=np.uint8))
        ImageDraw.Draw(image).circle((24, 24), 3 + index / 4, fill="white")
        pairs.append((image, 200_000.5 + 5_000 * index))
    options = {"model": "resnet18", "mode": "head", "task": "regression", "batch_size": 32}
    run_finetune(pairs, tmp_path / "initial", lr=1e-8, **options)
    run_finetune(pairs, tmp_path / "trained", **options)
    initial, trained = (read_metrics(tmp_path / name)["r2"] for name in ("initial", "trained"))
    assert initial > 0.9 and trained > initial - 0.1
