"""Detects the ranks that srun or torchrun started, and checks them against the number that a call requests."""

import os
import re
import signal
from typing import NamedTuple

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from zoo.utils import concurrency, distributed
from zoo.utils.errors import ZooError

TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"
SRUN_WARNING = "The `srun` command is available"
"""The start of Lightning's advice to use srun, which the zoo does not need."""


class Launch(NamedTuple):
    """The ranks that are already running, including this process.

    Attributes:
        launcher: What started them, for error messages.
        ranks_per_node: Their number on each node.
        world_size: Their total number.
    """

    launcher: str
    ranks_per_node: int
    world_size: int


def detect_launch() -> Launch | None:
    """Return the ranks that this process is one of, or None if it has to start the other ranks itself.

    Raises:
        ZooError: srun distributed its tasks unevenly over the nodes.
    """
    if TORCHRUN_VARIABLE in os.environ:
        return Launch("torchrun", int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"]))
    if (task_count := _count_srun_tasks()) > 1:
        layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE", str(task_count))
        counts = set(re.sub(r"\(x\d+\)", "", layout).split(","))  # "4(x2),3" means 4, 4 and 3.
        if len(counts) > 1:
            raise ZooError(f"srun started {layout} tasks on its nodes, which must be equal. Set --ntasks-per-node.")
        return Launch("srun", int(counts.pop()), task_count)
    if distributed.get_world_size() > 1:
        return Launch("An earlier call in this script", concurrency.count_local_ranks(), distributed.get_world_size())
    return None


def _count_srun_tasks() -> int:
    """Count the processes that srun started with this command.

    sbatch and salloc also set SLURM_NTASKS, but run one process. So does the shell of `srun --pty`. The job name
    "interactive" is Lightning's convention for tasks that are not ranks.
    """
    job_name = os.environ.get("SLURM_JOB_NAME")
    # A batch job inherits SLURM_PTY_PORT from the shell that submitted it.
    is_shell = "SLURM_PTY_PORT" in os.environ and (job_name == "bash" or os.isatty(0))
    if "SLURM_STEP_ID" not in os.environ or is_shell or job_name == "interactive":
        return 0
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ["SLURM_NTASKS"])


def check_rank_count(device_count: int, node_count: int) -> None:
    """Raise `ZooError` unless `device_count` ranks on each of `node_count` nodes are running, or can be started."""
    launch = detect_launch()
    if launch and (launch.ranks_per_node, launch.world_size) != (device_count, device_count * node_count):
        launched_nodes = launch.world_size // launch.ranks_per_node
        raise ZooError(
            f"{launch.launcher} started {launch.world_size} ranks, {launch.ranks_per_node} per node, but "
            f"devices={device_count} and num_nodes={node_count} request {device_count * node_count}. Set "
            f"devices={launch.ranks_per_node} and trainer.num_nodes={launched_nodes}, or start that many ranks."
        )


class _SrunEnvironment(SLURMEnvironment):
    """Takes the ranks from the srun step. Lightning validates the job's options, which a step may override."""

    def __init__(self) -> None:  # The base constructor rejects --ntasks without --ntasks-per-node.
        self.auto_requeue, self.requeue_signal = True, signal.SIGUSR1

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        check_rank_count(num_devices, num_nodes)

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        # Concurrent steps of one job, and consecutive jobs on one node, get different ports.
        job_id, step_id = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        return int(os.environ.get("MASTER_PORT") or 15000 + (job_id + 1009 * step_id) % 10000)


def select_environments() -> list[ClusterEnvironment]:
    """Return the cluster environment plugin for a SLURM job. Elsewhere return none: Lightning's detection is right."""
    if TORCHRUN_VARIABLE in os.environ or "SLURM_NTASKS" not in os.environ:
        return []
    return [_SrunEnvironment() if _count_srun_tasks() > 1 else LightningEnvironment()]


def select_backend(device: torch.device) -> str:
    """Return the process group backend for `device`. torch selects NCCL for CUDA even on Windows, which lacks it."""
    return "nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"
