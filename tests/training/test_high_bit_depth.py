"""Training on 16-bit and multispectral images."""

import numpy as np
import pytest
from PIL import Image
from support import make_trainer, read_metrics, run_finetune

import zoo

tifffile = pytest.importorskip("tifffile")


def write_tiff_dataset(root, means, shape=(32, 32)):
    rng = np.random.default_rng(0)
    for name, mean in means.items():
        (root / name).mkdir(parents=True)
        for index in range(20):
            values = (mean * rng.uniform(0.9, 1, shape)).astype(np.uint16)
            tifffile.imwrite(
                root / name / f"{index}.tif",
                values,
                photometric="minisblack",
                planarconfig="contig" if len(shape) > 2 else None,
            )
    return root


def test_intensity_scale_is_shared_by_finetune_saved_model_and_plain_trainer(tmp_path):
    data = write_tiff_dataset(tmp_path / "data", {"dim": 1000, "bright": 4000})
    run_finetune(data, out := tmp_path / "run", mode="head", epochs=4)
    assert read_metrics(out)["top1"] == zoo.evaluate(data, out)["top1"] == 100
    model = zoo.load("resnet18", labels=["bright", "dim"], image_size=32)
    make_trainer(tmp_path, max_steps=1).fit(model, zoo.ImageData(data))
    assert model.transform.integer_scale == zoo.load(out).transform.integer_scale != ()


def test_channel_beyond_the_third_can_determine_the_class(tmp_path, shapes_directory):
    means = {"wet": np.array([900] * 12 + [300]), "dry": np.array([900] * 12 + [3000])}
    data = write_tiff_dataset(tmp_path / "data", means, (32, 32, 13))
    Image.new("RGB", (32, 32)).save(data / "wet" / "stray.png")
    for epochs in (1, 4):
        options = {"mode": "head", "epochs": epochs, "resume": True}
        model = run_finetune(data, out := tmp_path / "run", **options)
    assert read_metrics(out)["top1"] == 100 and list(read_metrics(out)["unreadable"]) == ["wet/stray.png"]
    assert zoo.load(out).predict(data / "dry" / "0.tif")[0][0].label == "dry"
    assert zoo.explain(data / "wet", model, tmp_path / "page", pictures=1).exists()
    assert len(run_finetune(shapes_directory, tmp_path / "back", model=out, mode="head").transform.mean) == 3
