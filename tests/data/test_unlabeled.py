"""The sources of `unlabeled`, and the pool that is left of them."""

import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Dataset

import zoo
from zoo.data.sources.unlabeled import index_unlabeled
from zoo.data.unlabeled_pool import build_pool


class ImageList(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index])


def write_shard(paths, directory):
    directory.mkdir()
    with tarfile.open(directory / "shard-000.tar", "w") as archive:
        for index, path in enumerate(paths):
            archive.add(path, f"{index}.png")
    return directory


def write_table(path, header, rows):
    path.write_text("\n".join([header, *map(str, rows)]))
    return path


def build_hub_dataset(paths):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"image": list(map(str, paths))}).cast_column("image", datasets.Image())
    return datasets.DatasetDict({"train": dataset.select(range(10)), "extra": dataset.select(range(10, 30))})


SOURCES = {
    "directory": lambda root, paths, tmp: root,
    "directories": lambda root, paths, tmp: sorted(root.iterdir()),
    "glob": lambda root, paths, tmp: f"{root}/*/*.png",
    "zip": lambda root, paths, tmp: shutil.make_archive(tmp / "images", "zip", root),
    "shard directory": lambda root, paths, tmp: write_shard(paths, tmp / "shards"),
    "shard pattern": lambda root, paths, tmp: f"{write_shard(paths, tmp / 'shards')}/shard-*.tar",
    "table": lambda root, paths, tmp: write_table(tmp / "images.csv", "path", paths),
    "frame": lambda root, paths, tmp: pytest.importorskip("pandas").DataFrame({"path": list(map(str, paths))}),
    "paths": lambda root, paths, tmp: paths,
    "pairs": lambda root, paths, tmp: ((path, "ignored") for path in paths),
    "array": lambda root, paths, tmp: np.stack([np.asarray(Image.open(path)) for path in paths]),
    "dataset": lambda root, paths, tmp: ImageList(paths),
    "hub dataset": lambda root, paths, tmp: build_hub_dataset(paths),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_is_read_without_labels(shapes_directory, tmp_path, name):
    source = SOURCES[name](shapes_directory, sorted(shapes_directory.glob("*/*.png")), tmp_path)
    samples = index_unlabeled(source)
    assert len({sample.read_bytes() for sample in samples}) == len(samples) == 30


@pytest.mark.parametrize("make_source", [lambda tmp: tmp / "missing", lambda tmp: tmp, lambda tmp: [], lambda tmp: 3])
def test_source_without_images_is_refused(tmp_path, make_source):
    with pytest.raises(zoo.ZooError, match="unlabeled"):
        index_unlabeled(make_source(tmp_path))


def test_pool_has_no_image_of_a_held_out_group(shapes_directory, tmp_path):
    paths = sorted(shapes_directory.glob("*/*.png"))
    rows = [f"{path},{path.parent.name * (i % 10 > 0)},p{i % 4}" for i, path in enumerate(paths[:22])]
    table = write_table(tmp_path / "labels.csv", "path,label,patient_id", rows)
    other = write_table(tmp_path / "more.csv", "path,patient_id", (f"{x},p{i % 4}" for i, x in enumerate(paths[22:])))
    data = zoo.ImageData(table, missing_values="", val_fraction=0.5)
    samples = [*data.index.unlabeled, *index_unlabeled(other, group_column=data.index.group_column)]
    assert len(samples) == 3 + 8 and all(sample.group for sample in samples)
    val_groups = {sample.group for sample in data.validated.splits["val"]}
    pool = build_pool(samples, data.validated, data.preprocessing)
    assert [image.sample for image in pool] == [sample for sample in samples if sample.group not in val_groups]
    assert 0 < len(pool) < len(samples)
