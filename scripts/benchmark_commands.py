"""Prints the wall time and peak memory of every command, on a small input, a usual one and a large one.

The large dataset has ten crops of each image of DATA, and the large model is a ResNet-152.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark_finetune import ALLOCATOR
from PIL import Image

# The arguments of each case. Every size has its own working directory, in which later cases read `run` and `int8.onnx`.
DATASET_CASES = {
    "inspect": "inspect data",
    "finetune": "finetune data --epochs 1 --image-size {image_size} --out run",
    "train": "train --config scratch_cpu --model dca_se_resnet18 --data.source data --trainer.max_epochs 1"
    " --image_size {image_size} --out trained",
    "compare": "compare data --models se_resnet18 --baseline se_resnet18 --seeds 2 --modes head"
    " --image-size {image_size}",
    "predict": "predict data/val --model run",
    "embed": "embed data/val --model run --out features.npz",
    "evaluate": "evaluate data --model run",
    "explain": "explain data/val --model run --out explained",
    "export int8": "export run --out int8.onnx --precision int8 --calibration data/train",
    "evaluate int8": "evaluate data --model int8.onnx",
}
MODEL_CASES = {
    "convert": "convert checkpoint.pth --out converted",
    "export": "export converted --out model.onnx",
    "push": "push converted me/model --dry-run",
    "benchmark": "benchmark --models converted --image-size {image_size} --batch-sizes 2 --seconds 1",
}
CASES_WITHOUT_INPUT = {"help": "--help", "list": "list", "demo": "demo"}
# (copies of each image, maximum images per class and split)
DATASET_SIZES = {"small": (1, 4), "usual": (1, None), "large": (10, None)}
MODEL_SIZES = {"small": "resnet18", "large": "resnet152"}


def time_process(directory: Path, *arguments: object, env: dict[str, str] | None = None) -> str:
    """Run Python with `arguments` in `directory`, and format its wall time and its largest process's peak memory."""
    with tempfile.TemporaryFile("w+") as output:
        command, start_time = [sys.executable, *map(str, arguments)], time.perf_counter()
        child = subprocess.Popen(command, cwd=directory, env=os.environ | (env or {}), stdout=output, stderr=output)
        _, exit_status, usage = os.wait4(child.pid, 0)
        if exit_status:
            output.seek(0)
            print(output.read()[-2000:], file=sys.stderr)
            return "FAILED"
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss // 1024} MB"


def write_scaled_dataset(data: Path, target: Path, copies: int, max_per_class: int | None) -> None:
    """Write `copies` different crops of the first `max_per_class` images of each class in `data` to `target`."""
    for directory in sorted(data.glob("*/*/")):
        (class_directory := target / directory.relative_to(data)).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:max_per_class]:
            with Image.open(path) as image:
                for copy in range(copies):
                    crop = image.crop((3 * copy, 3 * copy, *image.size))
                    crop.convert("RGB").save(class_directory / f"{path.stem}-{copy}.jpg", quality=90)


def write_checkpoint(architecture: str, path: Path) -> None:
    """Save a random torchvision network, from a subprocess: a child's peak memory starts at that of this process."""
    code = f"import sys, torch, torchvision; torch.save(torchvision.models.{architecture}().state_dict(), sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def time_cases(cases: dict[str, str], directories: dict[str, Path], image_size: int) -> bool:
    """Print a table with a row for each case and a column for each directory, and return whether all cases ran."""
    print("\n| Command |", " | ".join(directories), "|\n" + "| --- " * (len(directories) + 1) + "|")
    results = []
    for name, line in cases.items():
        arguments = line.format(image_size=image_size).split()
        cells = [time_process(directory, "-m", "zoo", *arguments) for directory in directories.values()]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)
        results += cells
    return "FAILED" not in results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument(
        "--image-size", type=int, default=64, help="small by default, to expose costs outside the network"
    )
    parser.add_argument("--sizes", nargs="+", choices=DATASET_SIZES, default=list(DATASET_SIZES))
    parser.add_argument("--peer", action="store_true", help="only predict train/, beside timm")
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        if arguments.peer:
            script = Path(__file__).resolve().with_name("timm_predict.py")
            print("timm", time_process(root, script, data / "train", env=ALLOCATOR))
            for options in ([], ["--precision=bf16"], ["--precision=bf16"]):
                print("zoo", *options, time_process(root, "-m", "zoo", "predict", data / "train", *options))
            return
        directories = {size: root / size for size in arguments.sizes}
        model_directories = {MODEL_SIZES[size]: path for size, path in directories.items() if size in MODEL_SIZES}
        for size, directory in directories.items():
            write_scaled_dataset(data, directory / "data", *DATASET_SIZES[size])
        for architecture, directory in model_directories.items():
            write_checkpoint(architecture, directory / "checkpoint.pth")
        tables = ((DATASET_CASES, directories), (MODEL_CASES, model_directories), (CASES_WITHOUT_INPUT, {"Time": root}))
        succeeded = [time_cases(cases, columns, arguments.image_size) for cases, columns in tables]
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
