"""Starts a single-node SLURM, and checks scripts/slurm.sbatch on two CPU ranks.

A job that is stopped in mid-epoch and requeued must end with the weights of an uninterrupted one, and `sbatch` without
`srun` must train on the requested ranks.

It needs root, two CPUs, iproute2, and `zoo` and SLURM's programs on PATH. SLURM runs without authentication, so the
script first enters a network namespace that has only a loopback interface. All state is in a temporary directory.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from zoo.data.synthetic import draw_shapes

SLURM_CONFIG = """
ClusterName=zoo
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=localhost CPUs=2
PartitionName=main Nodes=localhost Default=YES
"""
MODEL, EPOCH_STEPS, TIMEOUT_SECONDS = "dca_se_test_resnet", 60, 600
TRAINING_OPTIONS = (
    "--image_size=32 --data.batch_size=4 --recipe.lr=0.01 --recipe.mixup=0.2 --ema=0.9 --trainer.max_epochs=3 "
    "--trainer.accelerator=cpu"
)


def run_command(*command: object) -> str:
    """Run `command`, and return its standard output."""
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_until(condition: Callable[[], object], description: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Timed out after {TIMEOUT_SECONDS} s, waiting for {description}.")
        time.sleep(0.5)


@contextmanager
def run_slurm(directory: Path) -> Iterator[None]:
    """Run slurmctld and slurmd with their state in `directory`. On exit, cancel the jobs and stop both."""
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWUTS)
    socket.sethostname("localhost")
    run_command("ip", "link", "set", "lo", "up")
    # SLURM resolves names with AI_ADDRCONFIG, which needs an address other than 127.0.0.1.
    run_command("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    (config := directory / "slurm.conf").write_text(SLURM_CONFIG.format(directory=directory))
    os.environ |= {"SLURM_CONF": str(config), "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        daemons = []
        for name in ("slurmctld", "slurmd"):
            log_file = stack.enter_context((directory / f"{name}.log").open("w"))
            daemons.append(stack.enter_context(subprocess.Popen([name, "-D"], stdout=log_file, stderr=log_file)))
            stack.callback(daemons[-1].terminate)

        def is_node_idle() -> bool:
            if any(daemon.poll() is not None for daemon in daemons):
                sys.exit("".join(path.read_text() for path in directory.glob("slurm*.log")))
            return subprocess.run(["sinfo", "-ho%T"], capture_output=True, text=True).stdout.strip() == "idle"

        wait_until(is_node_idle, "the node to register")
        stack.callback(wait_until, is_node_idle, "the jobs to end")
        stack.callback(run_command, "scancel", "--partition=main")
        yield


class Job:
    """A batch job that `sbatch` submits with `arguments`, and that logs to a file beside its run directory `out`."""

    def __init__(self, out: Path, *arguments: object) -> None:
        self.out, self.log_path = out, out.with_suffix(".log")
        self.log_path.touch()
        self.job_id = run_command("sbatch", "--parsable", "--nodes=1", f"--output={self.log_path}", *arguments)

    def has_ended(self) -> bool:
        return not run_command("squeue", "--noheader", f"--jobs={self.job_id}")

    def wait_for_epoch(self, epoch: int) -> None:
        wait_until(lambda: f"Epoch {epoch}/3: loss" in self.log_path.read_text() or self.has_ended(), f"epoch {epoch}")

    def load_final_weights(self) -> dict[str, object]:
        """Wait for the job to succeed, and return the averaged and the current weights of its last checkpoint."""
        wait_until(self.has_ended, f"job {self.job_id}")
        if "JobState=COMPLETED" not in run_command("scontrol", "show", "job", self.job_id):
            sys.exit(f"Job {self.job_id} failed:\n{self.log_path.read_text()}")
        checkpoint = torch.load(self.out / "last.ckpt")
        return {key: checkpoint[key] for key in ("state_dict", "current_model_state")}


def submit_recipe(data: Path, out: Path) -> Job:
    """Submit scripts/slurm.sbatch, with options that replace its requests for nodes, GPUs and CPUs."""
    # sbatch has no option that cancels --gpus-per-node, so submit a copy without that line.
    script = re.sub(r"#SBATCH --gpus.*\n", "", Path(__file__).with_name("slurm.sbatch").read_text())
    (path := out.with_suffix(".sbatch")).write_text(script)
    return Job(out, "--ntasks-per-node=2", "--cpus-per-task=1", path, MODEL, data, out, *TRAINING_OPTIONS.split())


def check_requeue(data: Path, expected: dict[str, object]) -> None:
    job = submit_recipe(data, data.with_name("requeued"))
    job.wait_for_epoch(1)
    time.sleep(0.5)
    run_command("scancel", "--signal=TERM", job.job_id)  # What `--signal=TERM@300` does before the time limit.
    actual = job.load_final_weights()
    steps = list(map(int, re.findall(r"Stopped at step (\d+)", job.log_path.read_text())))
    if len(steps) != 1 or steps[0] % EPOCH_STEPS == 0:
        sys.exit(f"The job did not stop once in mid-epoch:\n{job.log_path.read_text()}")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    print(f"Requeued at step {steps[0]} of {3 * EPOCH_STEPS}: the weights equal the uninterrupted run's.")


def check_without_srun(data: Path, expected: dict[str, object]) -> None:
    """One rank would have other BatchNorm statistics, so equal weights show that two ranks trained."""
    for number, resources in enumerate(("--ntasks=1 --cpus-per-task=2", "--ntasks=2", "--ntasks-per-node=2")):
        out = data.with_name(f"without-srun-{number}")
        command = f"zoo train --config=imagenet_papers --model={MODEL} --data.source={data} --out={out}"
        job = Job(out, *resources.split(), f"--wrap={command} {TRAINING_OPTIONS} --trainer.devices=2")
        torch.testing.assert_close(job.load_final_weights(), expected, rtol=0, atol=0)
        print(f"sbatch {resources} without srun: the weights equal those of two srun tasks.")


def main() -> None:
    os.environ.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as scratch, run_slurm(Path(scratch)):
        print(run_command("sinfo", "--version"))
        data = draw_shapes(Path(scratch, "data"), per_class=100, size=48)
        expected = submit_recipe(data, data.with_name("uninterrupted")).load_final_weights()
        check_requeue(data, expected)
        check_without_srun(data, expected)


if __name__ == "__main__":
    main()
