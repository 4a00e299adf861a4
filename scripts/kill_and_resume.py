"""Kills two-process runs at random moments, and checks the run directory after each kill.

A first run must resume to the result of an uninterrupted one. A run that overwrites another must leave the old run
intact, and resume to the new one.
"""

import argparse
import logging
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.utils.atomic_directory import get_committed_path

# A checkpoint is saved at every step, so that many kills interrupt a save.
SETTINGS = (
    "--model=dca_se_resnet18 --image_size=32 --data.batch_size=8 --ema=0.9 --recipe.mixup=0.2 "
    "--checkpoint_minutes=0 --trainer.devices=2 --trainer.accelerator=cpu"
)


def start_run(data: Path, out: Path, epochs: int, *options: str) -> psutil.Popen:
    """Launch a run, and return once it is training."""
    arguments = (f"--data.source={data}", f"--out={out}", f"--trainer.max_epochs={epochs}")
    process = psutil.Popen(
        [sys.executable, "-m", "zoo", "train", *SETTINGS.split(), *arguments, *options],
        env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    if not any(line.startswith("Training") for line in process.stderr):
        sys.exit("The run did not start, or had already finished: raise --epochs.")
    return process


def wait_for_success(process: psutil.Popen) -> None:
    stderr = process.communicate()[1]
    if process.returncode:
        sys.exit(stderr)


def kill_random_rank(process: psutil.Popen, rng: random.Random, max_delay: float) -> str:
    ranks = [process, *process.children()]
    time.sleep(delay := rng.uniform(0, max_delay))
    rank, signal_number = rng.randrange(2), rng.choice([signal.SIGKILL, signal.SIGTERM])
    with suppress(psutil.NoSuchProcess):
        ranks[rank].send_signal(signal_number)
    process.communicate(timeout=60)
    if psutil.wait_procs(ranks[1:], timeout=30)[1]:
        sys.exit("A kill left a running process.")
    return f"{signal_number.name} to rank {rank} after {delay:.2f} s"


def check_resume(data: Path, kills: int, epochs: int, rng: random.Random) -> None:
    interrupted, uninterrupted = data.with_name("interrupted"), data.with_name("uninterrupted")
    for number in range(1, kills + 1):
        description = kill_random_rank(process := start_run(data, interrupted, epochs, "--resume"), rng, 1.5)
        if process.returncode == 0:
            sys.exit(f"Kill {number} left a zero exit code.")
        checkpoint = interrupted / "last.ckpt"
        step = torch.load(checkpoint, mmap=True)["global_step"] if checkpoint.exists() else 0
        print(f"{number}: {description}; saved step {step}", flush=True)
    for out in (interrupted, uninterrupted):
        wait_for_success(start_run(data, out, epochs, "--resume"))
    checkpoints = [torch.load(out / "last.ckpt") for out in (interrupted, uninterrupted)]
    for part in ("state_dict", "current_model_state"):
        torch.testing.assert_close(checkpoints[0][part], checkpoints[1][part], rtol=0, atol=0)
    print(f"All {kills} kills resumed, and the weights equal the uninterrupted run's.")


def read_results(data: Path, out: Path) -> dict[str, object]:
    """Return the files, weight hash and metrics of the run in `out`."""
    names = ("split.json", "metrics.json", "config.yaml")
    texts = {name: get_committed_path(out, name).read_text() for name in names}
    # After a resume in mid-epoch, that epoch's mean loss covers only its later steps.
    texts["metrics.json"] = re.sub('"train_loss": .*', "", texts["metrics.json"])
    weights = zoo.load(out).spec.weights_sha256
    return texts | {"weights": weights, "score": zoo.evaluate(data, out)}


def check_overwrite(data: Path, kills: int, rng: random.Random) -> None:
    out, first = data.with_name("overwritten"), data.with_name("first")
    wait_for_success(start_run(data, out, 2))
    old = read_results(data, out)
    shutil.copytree(out, first)
    process, start_time = start_run(data, out, 2, "--overwrite", "--seed=3"), time.monotonic()
    wait_for_success(process)
    seconds, new = time.monotonic() - start_time, read_results(data, out)
    if any(old[part] == new[part] for part in ("split.json", "config.yaml", "weights")):
        sys.exit("The two runs are indistinguishable.")
    for number in range(1, kills + 1):
        shutil.rmtree(out)
        shutil.copytree(first, out)
        description = kill_random_rank(start_run(data, out, 2, "--overwrite", "--seed=3"), rng, seconds)
        remaining = read_results(data, out)
        if remaining not in (old, new):
            sys.exit(f"Kill {number} ({description}) left parts of both runs.")
        state = "the old run" if remaining == old else "the new run"
        # Before its first checkpoint, the new run has nothing to resume.
        if any(out.glob(".*/last.ckpt")):
            wait_for_success(start_run(data, out, 2, "--resume", "--seed=3"))
            state += ", which resumed to the new one"
            if mismatches := [part for part, value in read_results(data, out).items() if value != new[part]]:
                sys.exit(f"Kill {number} ({description}) resumed to other {mismatches} than the new run's.")
        print(f"{number}: {description} left {state}", flush=True)
    print(f"All {kills} kills of --overwrite left the old run intact, or led to the new one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    logging.getLogger("zoo").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        data = draw_shapes(Path(scratch, "data"), per_class=10, size=48)
        check_overwrite(data, arguments.kills, rng)
        check_resume(data, arguments.kills, arguments.epochs, rng)


if __name__ == "__main__":
    main()
