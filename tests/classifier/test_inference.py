"""Tests of the inputs and outputs of `predict` and `embed`."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import run_finetune

import zoo

TOLERANCE = 512 * torch.finfo(torch.float32).eps  # The command fuses layers, which changes the rounding in each.


def test_all_input_types_give_identical_outputs(model, shapes_directory):
    paths = zoo.find_images(shapes_directory / "circle")
    arrays = np.stack([np.asarray(Image.open(path)) for path in paths])
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)

    def iter_frames():
        buffer = arrays[0].copy()
        for array in arrays:
            buffer[:] = array
            yield buffer

    contents = [Path(path).read_bytes() for path in paths]
    input_lists = [list(arrays), list(tensors), contents, list(map(io.BytesIO, contents))]
    input_lists += [list(map(Image.open, paths)), list(map(Path, paths))]
    expected = model.embed(paths)
    assert (expected.shape, expected.dtype) == ((10, 512), torch.float32)
    for images in (*input_lists, arrays, tensors, iter_frames(), np.array(paths), shapes_directory / "circle"):
        assert torch.equal(model.embed(images), expected)
    assert torch.equal(model.embed(f"{shapes_directory}/c*/*.png"), expected)
    for first, *_ in input_lists:
        assert model.predict(first) == model.predict(paths[0])
    assert model.predict(arrays[0, ..., 0]) == model.predict(Image.fromarray(arrays[0, ..., 0]))
    assert [row.path for row in model.predict(shapes_directory / "circle")] == paths
    assert model.embed([]).shape == (0, 512)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((8, 8, 3)), "must be uint8"),
        (torch.zeros(2, 3, 8, 8), "must be uint8"),
        (np.zeros((9, 8, 8), np.uint8), "no channel axis"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (io.StringIO("x"), "binary mode"),
        ([None], "not NoneType"),
        ({"image": "a.png"}, "not dict"),
    ],
)
def test_unsupported_inputs_raise(images, message, model):
    with pytest.raises(zoo.ZooError, match=message):
        model.predict(images)


def test_images_are_read_lazily(model):
    consumed, prefetch_counts = [], []
    model.net.register_forward_hook(lambda *_: prefetch_counts.append(len(consumed) - 32 * len(prefetch_counts)))
    model.predict(consumed.append(n) or np.zeros((8, 8, 3), np.uint8) for n in range(400))
    assert len(consumed) == 400 and max(prefetch_counts) < 4 * 32  # A batch of small images has 32.


def test_headless_model_saves_embeds_and_finetunes(shapes_directory, tmp_path, run_cli):
    extractor = zoo.load("se_resnet18", num_classes=0, image_size=(32, 64))
    extractor.save_pretrained(tmp_path / "model")
    paths, features = zoo.find_images(shapes_directory), zoo.load(tmp_path / "model").embed(shapes_directory)
    assert torch.equal(features, zoo.load("se_resnet18", image_size=(32, 64)).embed(shapes_directory))
    torch.testing.assert_close(extractor(extractor.transform(paths[0])[None]), features[:1])
    with pytest.raises(zoo.ZooError, match="no head"):
        extractor.predict(paths[0])
    for name in ("f.npz", "f.csv"):
        assert run_cli("embed", shapes_directory, "--model", tmp_path / "model", "--out", tmp_path / name)[0] == 0
        assert "--overwrite" in run_cli("embed", shapes_directory, "--out", tmp_path / name)[2]
    arrays, (_, *rows) = np.load(tmp_path / "f.npz"), csv.reader((tmp_path / "f.csv").open())
    assert arrays["paths"].tolist() == paths == [row[0] for row in rows]
    for saved_features in (arrays["features"], np.array([row[1:] for row in rows], np.float32)):
        torch.testing.assert_close(torch.from_numpy(saved_features), features, rtol=TOLERANCE, atol=TOLERANCE / 8)
    assert len(run_finetune(shapes_directory, tmp_path / "run", model=extractor, mode="head").labels) == 3
