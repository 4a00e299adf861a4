"""Helpers that write WebDataset shards and read their samples."""

import io
import random
import tarfile


def write_shard(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            content = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_image_shards(class_directories, directory, shard_count, split="train"):
    """Shuffle the images under `class_directories` into shards, and return the shards' total size in bytes."""
    paths = sorted(class_directories.glob("*/*"))
    random.Random(0).shuffle(paths)
    for index in range(shard_count):
        members = {}
        for number, path in enumerate(paths[index::shard_count]):
            members |= {f"{number}.png": path.read_bytes(), f"{number}.cls": path.parent.name}
        write_shard(directory / f"{split}-{index:02}.tar", members)
    return sum(path.stat().st_size for path in directory.glob(f"{split}-*.tar"))


def build_members(indices, suffix="cls", format_label=lambda n: str(n % 2)):
    """Return an image member and a label member per index. The content of each fake image is its index."""
    return {f"{n}.{s}": text for n in indices for s, text in (("jpg", str(n)), (suffix, format_label(n)))}


def read_samples(index):
    return {
        split: sorted((int(sample.read_bytes()), sample.label) for sample in samples)
        for split, samples in index.splits.items()
    }


def build_pairs(indices):
    return [(n, str(n % 2)) for n in indices]
