"""Resolves and validates the `trainer` settings for the hardware: devices, precision, and the DDP or FSDP strategy."""

import inspect
import os
import re
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from zoo.classifier.model import Classifier
from zoo.training.config import Config
from zoo.training.precision import FP16_PRECISIONS, select_precision
from zoo.utils import cluster, hardware, launcher, private_api
from zoo.utils.config_utils import apply_overrides
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.global_state import divide_cores

_PRECISIONS = ("32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed")
_AUTO_DEVICES = ("auto", -1, "-1")
_DDP_NAME = re.compile(r"ddp(?P<start_method>_spawn|_fork|_notebook)?(_find_unused_parameters_(?P<unused>true|false))?")


def resolve_device(config: Config) -> torch.device:
    """Return the device that `trainer.accelerator` names, or the fastest one that Lightning supports."""
    accelerator = config.trainer["accelerator"]
    if isinstance(accelerator, CPUAccelerator):
        accelerator = "cpu"
    elif accelerator == "gpu":
        accelerator = "mps" if MPSAccelerator.is_available() else "cuda"
    device = hardware.select_device(accelerator if accelerator in ("cpu", "cuda", "mps") else None)
    if accelerator in ("auto", device.type) and device.type not in AcceleratorRegistry:
        reason = f"Lightning has no accelerator for {device.type}"
        if accelerator != "auto":
            raise ZooError(f"{reason}, so it cannot train there. Use --device cpu.")
        log.warning("%s. Training on the CPU.", reason)
        device = torch.device("cpu")
    if device.type == "cpu":
        # With the NVML check, a GPU whose driver is too old counts as available, and Lightning reads its RNG state.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    return device


def count_node_processes(config: Config, device: torch.device) -> int:
    """Return the number of processes per node. Raise `ZooError` if `trainer.devices` is invalid."""
    devices = config.trainer["devices"]
    if devices in _AUTO_DEVICES:
        if launch := cluster.detect_launch():
            return launch.ranks_per_node
        return 1 if device.type == "cpu" else torch.accelerator.device_count()
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    count = str(len(devices) if isinstance(devices, list) else devices)
    if not count.isdecimal() or int(count) < 1:
        raise ZooError(f"devices must be a count of 1 or more, or a list of GPUs, not {devices}.")
    return int(count)


def is_sharded(config: Config) -> bool:
    """Return whether `config` trains with FSDP."""
    return config.trainer["strategy"] == "fsdp"


def resolve_hardware_settings(config: Config, device: torch.device) -> Config:
    """Return `config` with `precision`, the rank counts and `benchmark` resolved. Raise `ZooError` if unsupported."""
    trainer, count, overrides = config.trainer, count_node_processes(config, device), {}
    hardware.check_device_count(count, device)
    if trainer["precision"] is None:
        overrides["precision"] = select_precision(config, device)
    if trainer["devices"] in _AUTO_DEVICES:
        overrides["devices"] = count
        if trainer["num_nodes"] == 1 and (launch := cluster.detect_launch()):
            overrides["num_nodes"] = launch.world_size // count
    cluster.check_rank_count(count, overrides.get("num_nodes", trainer["num_nodes"]))
    if trainer["benchmark"] is None and device.type == "cuda" and not trainer["deterministic"]:
        overrides["benchmark"] = True
    config = apply_overrides(config, {"trainer": overrides})
    _validate_settings(config, device)
    return config


def _validate_settings(config: Config, device: torch.device) -> None:
    trainer, is_fsdp, is_cpu = config.trainer, is_sharded(config), device.type == "cpu"
    precision, strategy = str(trainer["precision"]), trainer["strategy"]
    is_fp16 = precision in FP16_PRECISIONS
    strategy_name = str(strategy.get("class_path") if isinstance(strategy, dict) else strategy).lower()
    is_other_sharding = not is_fsdp and any(name in strategy_name for name in ("fsdp", "deepspeed", "modelparallel"))
    checks = {
        f"Precision {precision} is not supported. Use 32-true, bf16-mixed or 16-mixed.": precision not in _PRECISIONS,
        "16-mixed needs a GPU. On a CPU, use bf16-mixed or 32-true.": is_fp16 and is_cpu,
        "sync_batchnorm needs GPUs.": trainer["sync_batchnorm"] and is_cpu,
        "FSDP cannot scale gradients for 16-mixed. Use bf16-mixed, or ddp.": is_fsdp and is_fp16,
        "FSDP ignores sync_batchnorm. Use ddp.": is_fsdp and trainer["sync_batchnorm"],
        "FSDP does not support a moving average of the weights. Unset ema, or use ddp.": is_fsdp and config.ema,
        f"cuda_graphs needs a CUDA device, not {device.type}. Unset it.": config.cuda_graphs and device.type != "cuda",
        "A CUDA graph cannot hold FSDP's communication. Unset cuda_graphs, or use ddp.": is_fsdp and config.cuda_graphs,
        "To shard the model, set trainer.strategy to exactly `fsdp`.": is_other_sharding,
        "trainer.max_epochs must be 1 or more.": trainer["max_epochs"] == 0,
    }
    if errors := [message for message, has_failed in checks.items() if has_failed]:
        raise ZooError(" ".join(errors))


def needs_new_ranks(config: Config, device: torch.device) -> bool:
    """Return whether all ranks are new processes, because the caller cannot or should not be run again for each."""
    if count_node_processes(config, device) == 1 or config.trainer["num_nodes"] > 1 or cluster.detect_launch():
        return False
    name = _DDP_NAME.fullmatch(str(config.trainer["strategy"]))
    return bool(name and name["start_method"]) or not launcher.can_rerun_script()


def build_strategy(config: Config, device: torch.device, requested: Any) -> Any:
    """Return the Lightning strategy, or its name, for `requested`: the instantiated `trainer.strategy`."""
    world_size = count_node_processes(config, device) * config.trainer["num_nodes"]
    options: dict[str, Any] = {"process_group_backend": cluster.select_backend(device)}
    if is_sharded(config):
        return ModelParallelStrategy(world_size, 1, save_distributed_checkpoint=False, **options)
    if not (name := _DDP_NAME.fullmatch("ddp" if requested == "auto" else str(requested))):
        return requested
    if world_size == 1:
        return "auto"
    # The model broadcasts its BatchNorm statistics itself, only before they are read. torch 2.13 renamed the option.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options["forward_sync_buffers" if is_renamed else "broadcast_buffers"] = False
    return DDPStrategy(find_unused_parameters=name["unused"] == "true", gradient_as_bucket_view=True, **options)


def start_process_group(trainer: Trainer, model: Classifier) -> None:
    """Start the process group before `trainer.fit`, so that the ranks prepare the run together, and divide the cores.

    Ranks that a user's strategy object forks or spawns do not exist yet, and inherit what this process prepares.

    Raises:
        ZooError: Nothing starts the ranks of the other nodes, or the strategy would start ranks that already exist.
    """
    strategy: Any = trainer.strategy
    strategy.connect(model)
    if trainer.world_size == 1:
        return
    is_unmanaged = isinstance(strategy.cluster_environment, LightningEnvironment) and "MASTER_ADDR" not in os.environ
    if trainer.num_nodes > 1 and is_unmanaged:
        raise ZooError(
            f"num_nodes={trainer.num_nodes} needs this command to run on every node. Start it with srun or torchrun, "
            "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
        )
    if script_launcher := private_api.get_script_launcher(trainer):
        with divide_cores():
            script_launcher.launch(strategy.setup_environment, trainer=trainer)
    elif strategy.launcher is None:
        with divide_cores():
            strategy.setup_environment()
    elif cluster.detect_launch():
        raise ZooError("trainer.strategy would fork or spawn ranks that are already running. Unset its start_method.")


def configure_execution(model: Classifier, config: Config, device: torch.device) -> None:
    """Apply FSDP sharding or the memory format for `device` to `model`, and compile it if `config.compile` is set."""
    if is_sharded(config):  # FSDP needs contiguous parameters.
        model.configure_model = partial(_shard_model, model)  # type: ignore[method-assign]
    else:
        model.net.to(memory_format=hardware.get_memory_format(device))
    if config.compile:
        model.net = torch.compile(model.net)


def _shard_model(model: Classifier) -> None:
    """Shard each block and then the whole model with FSDP2, which unlike FSDP1 also runs on CPUs."""
    mesh: Any = model.device_mesh
    stages = model.spec.family.get_stage_names(model.net)
    blocks = (block for stage in stages for block in model.net.get_submodule(stage))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh["data_parallel"])
