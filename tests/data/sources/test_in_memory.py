"""DataFrames, (image, label) pairs and torch Datasets."""

import contextlib
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from data.sources.building import read_index, summarize_index
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import zoo

pd = pytest.importorskip("pandas")


@pytest.fixture
def paths(shapes_directory):
    return sorted(shapes_directory.glob("*/*.png"))


def read_samples(index):
    samples = pickle.loads(pickle.dumps(index.splits["all"]))
    return [(sample.read_bytes(), sample.label) for sample in samples]


def load_image(path):
    (image := Image.open(path)).load()
    return image


@pytest.mark.parametrize("load", [str, Path, Path.read_bytes, Image.open, load_image])
def test_unmodified_images_keep_their_file_bytes(shapes_directory, paths, load):
    pairs = [(load(path), path.parent.name) for path in paths]
    frame = pd.DataFrame({"photo": pd.Series([image for image, _ in pairs], dtype=object)})
    frame["kind"] = [label for _, label in pairs]
    assert (
        read_samples(read_index(pairs)) == read_samples(read_index(frame)) == read_samples(read_index(shapes_directory))
    )


def test_image_folder_keeps_file_bytes_and_class_names(shapes_directory):
    expected = read_samples(read_index(shapes_directory))
    assert read_samples(read_index(ImageFolder(shapes_directory))) == expected
    assert read_samples(read_index(Subset(ImageFolder(shapes_directory), [25, 3]))) == [expected[25], expected[3]]


def test_pil_images_arrays_and_tensors_encode_identically_and_losslessly(paths):
    (image := Image.open(paths[0])).putpixel((0, 0), (1, 2, 3))
    array = np.array(image)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    samples = read_samples(read_index([(value, "a") for value in (image, array, tensor, tensor / 255)]))
    assert len(set(samples)) == 1
    assert np.array_equal(Image.open(io.BytesIO(samples[0][0])), array)
    high_depth = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1000
    assert np.array_equal(Image.open(io.BytesIO(read_samples(read_index([(high_depth, "a")]))[0][0])), high_depth)


def test_task_and_labels_are_inferred_from_targets():
    images = torch.zeros(4, 3, 8, 8, dtype=torch.uint8)
    assert read_index(TensorDataset(images, torch.tensor([10, 2, 2, 10]))).labels == ["2", "10"]
    multilabel = read_index(TensorDataset(images, torch.tensor([[1.0, 1], [0, 1], [0, 0], [1, 0]])))
    assert (multilabel.task, multilabel.splits["all"][0].label) == ("multi", ("0", "1"))
    assert read_index(TensorDataset(images, torch.arange(4) / 4)).task == "regression"
    splits = {"train": [(images[0], "a"), (images[1], "b")], "valid": [(images[2], "a")]}
    assert summarize_index(read_index(splits)) == (["a", "b"], {"train": 2, "val": 1})


def test_invalid_sources_are_rejected(shapes_directory, paths):
    normalize = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    cases = [
        (ImageFolder(shapes_directory, normalize), "Remove the transform"),
        (ImageFolder(shapes_directory, transforms.RandomRotation(90)), "random transforms"),
        (torch.utils.data.DataLoader(ImageFolder(shapes_directory)), "not DataLoader"),
        (paths, r"\(image, label\) pair"),
        ([("cat", str(paths[0]))], "label first"),
        (pd.DataFrame({"path": paths[:2], "label": ["a", None]}), "row 1 has no label"),
        ([], "empty"),
        (3, "not int"),
    ]
    for source, message in cases:
        with pytest.raises(zoo.ZooError, match=message):
            read_index(source)


def test_dataframe_ids_resolve_under_image_root(shapes_directory, paths):
    ids = [f"{path.parent.name}/{path.stem}" for path in paths]
    frame = pd.DataFrame({"id": ids, "label": [1.0, 0.0] * 15, "is_valid": [False] * 25 + [True] * 5})
    assert summarize_index(read_index(frame, image_root=str(shapes_directory)))[1] == {"train": 25, "val": 5}


def test_dataset_items_are_never_fetched_concurrently():
    class OverlapDetector(Dataset):
        barrier = None
        has_overlap = False

        def __len__(self):
            return 2

        def __getitem__(self, index):
            if self.barrier:
                with contextlib.suppress(threading.BrokenBarrierError):
                    self.barrier.wait()  # Returns only if both threads are in this method at once.
                    self.has_overlap = True
            return bytes([index]), index

    samples = read_index(dataset := OverlapDetector()).splits["all"]
    dataset.barrier = threading.Barrier(2, timeout=0.5)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda sample: sample.read_bytes(), samples)) == [b"\0", b"\1"]
    assert not dataset.has_overlap
