"""Runs under the environment variables that sbatch(1), srun(1) and torchrun document. The ranks run this file.

scripts/check_slurm.py checks the same cases on a real SLURM.
"""

import os
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning
import pytest
import torch
from classifier.test_unfreezing import ManualUnfreezing
from fault_injection import SignalInjector
from lightning.pytorch.callbacks import LambdaCallback
from support import ROOT, has_same_weights, run_python, run_tiny_finetune

import zoo
from zoo.data.transforms import Augmenter
from zoo.training import config_file, strategies
from zoo.utils import concurrency, distributed

SUBPROCESS_ENV = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))), "CUDA_VISIBLE_DEVICES": ""}


def make_sbatch_env(task_count, **variables):
    defaults = {"JOB_ID": 7, "JOB_NAME": "job.sh", "NTASKS": task_count, "NNODES": 1, "NODELIST": "localhost"}
    defaults |= {"PROCID": 0, "LOCALID": 0, "NODEID": 0}
    return {f"SLURM_{name}": str(value) for name, value in (defaults | variables).items()}


def make_srun_env(task_count, layout, **variables):
    return make_sbatch_env(task_count, STEP_ID=0, STEP_NUM_TASKS=task_count, STEP_TASKS_PER_NODE=layout, **variables)


def make_torchrun_env(world_size, local_size):
    return {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(local_size)}


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (make_srun_env(2, "2"), {"devices": 4}, "srun started 2 ranks.*Set devices=2"),
        (make_srun_env(2, "2"), {"devices": 1}, "srun started 2 ranks.*request 1"),
        (make_srun_env(2, "1(x2)"), {"devices": 2}, "1 per node.*num_nodes=2"),
        (make_srun_env(3, "2,1"), {}, "2,1 tasks.*--ntasks-per-node"),
        (make_torchrun_env(2, 2), {"devices": 1}, "torchrun started 2 ranks"),
        (make_torchrun_env(1, 1), {"devices": 2}, "torchrun started 1 ranks"),
        (make_sbatch_env(2, NNODES=2), {"trainer__num_nodes": 2}, "Start it with srun or torchrun"),
        ({}, {"trainer__num_nodes": 2}, "Start it with srun or torchrun"),
    ],
)
def test_rank_count_mismatch_is_rejected(env, options, message, shapes_directory, tmp_path, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(zoo.ZooError, match=message):
        run_tiny_finetune(shapes_directory, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (make_srun_env(8, "4(x2)", NTASKS_PER_NODE=8), (4, 2)),
        (make_srun_env(2, "2", JOB_NAME="bash"), (2, 1)),
        (make_srun_env(4, "4", JOB_NAME="bash", PTY_PORT=1234), (1, 1)),
        (make_sbatch_env(4, NTASKS_PER_NODE=4), (1, 1)),
        (make_srun_env(2, "1(x2)") | make_torchrun_env(6, 3), (3, 2)),
    ],
)
def test_default_rank_count_is_the_launched_one(env, expected, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    config = strategies.resolve_hardware_settings(config_file.fill_trainer_defaults(zoo.Config()), torch.device("cpu"))
    assert (config.trainer["devices"], config.trainer["num_nodes"]) == expected


def check_sbatch(data, out):
    decode_counts, decode_sample = Counter(), Augmenter.decode_sample

    def count_decode(augmenter, sample):
        decode_counts[sample.name] += 1
        return decode_sample(augmenter, sample)

    Augmenter.decode_sample = count_decode
    cached = run_tiny_finetune(data, out / "cached", devices=2, epochs=4)
    first, second = distributed.all_gather_object(decode_counts)
    assert first and second and list((first + second).values()) == [1] * 24
    Augmenter.decode_sample = decode_sample
    for name, options in {"uncached": {"data__cache_mb": 0}, "workers": {"data__workers": 1}}.items():
        assert has_same_weights(cached, run_tiny_finetune(data, out / name, devices=2, epochs=4, **options))
    with pytest.raises(zoo.ZooError, match="An earlier call in this script started 2 ranks"):
        run_tiny_finetune(data, out / "three", devices=3)
    with pytest.raises(zoo.ZooError, match=r"A sharded model cannot unfreeze net\.layer4"):
        callbacks = [ManualUnfreezing()]
        run_tiny_finetune(
            data, out / "fsdp", devices=2, epochs=2, trainer__strategy="fsdp", trainer__callbacks=callbacks
        )


@pytest.mark.slow
def test_sbatch_without_srun_starts_the_requested_ranks(shapes_directory, tmp_path):
    process = run_python(__file__, "sbatch", shapes_directory, tmp_path, env=SUBPROCESS_ENV | make_sbatch_env(2))
    assert "broadcast_buffers" not in process.stderr and "Traceback" not in process.stderr, process.stderr


def test_plain_trainer_rejects_fewer_ranks_than_devices(model, monkeypatch):
    for name, value in make_sbatch_env(1).items():
        monkeypatch.setenv(name, value)
    model.trainer = lightning.Trainer(accelerator="cpu", devices=2, logger=False)
    with pytest.raises(zoo.ZooError, match=r"devices=2.*the 1 that Lightning found"):
        model.setup("validate")


def check_srun(data, out):
    def run_training(name, **options):
        states = set()
        recorder = LambdaCallback(on_train_start=lambda t, _: states.add((t.world_size, torch.get_num_threads())))
        model = run_tiny_finetune(
            data, out / name, epochs=2, trainer__callbacks=[SignalInjector(), recorder], **options
        )
        assert states == {(2, 3)}
        return model

    # Each task is bound to three cores of its own, which Lightning would divide by two.
    del os.environ["OMP_NUM_THREADS"]
    os.sched_getaffinity = lambda _: {3 * int(os.environ["SLURM_LOCALID"]) + offset for offset in range(3)}
    concurrency.CGROUP = out
    torch.set_num_threads(3)
    with pytest.raises(zoo.ZooError, match="is a file"):  # Only rank zero checks, and the other must not wait for it.
        run_tiny_finetune(data, __file__)
    os.environ["INJECT_SIGNAL"] = "SIGTERM 1 1 0"
    with pytest.raises(SystemExit, match="143"):
        run_training("requeued", resume=True)
    assert torch.load(out / "requeued/last.ckpt")["global_step"] == 4
    del os.environ["INJECT_SIGNAL"]
    assert has_same_weights(run_training("requeued", resume=True), run_training("uninterrupted", data__workers=1))


@pytest.mark.slow
def test_srun_ranks_keep_their_cores_and_resume_exactly(shapes_directory, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        env = SUBPROCESS_ENV | {"MASTER_PORT": str(listener.getsockname()[1]), "OMP_WAIT_POLICY": "passive"}

    def run_task(rank):
        task_env = make_srun_env(2, "2", PROCID=rank, LOCALID=rank, CPUS_ON_NODE=6, CPUS_PER_TASK=3)
        run_python(__file__, "srun", shapes_directory, tmp_path, env=env | task_env)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_task, (0, 1)))


if __name__ == "__main__":
    {"sbatch": check_sbatch, "srun": check_srun}[sys.argv[1]](*map(Path, sys.argv[2:]))
