"""The Muon optimizer, batched over weights of equal shape, with a float32 path for hardware without fast bfloat16."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from timm.optim import Muon
from timm.optim.muon import get_adamuon_lr_scale, get_lr_scale, reshape_for_muon, zeropower_via_newtonschulz
from torch import Tensor
from torch.optim.adamw import adamw

from zoo.utils import hardware, private_api

_Group = dict[str, Any]
_Coefficients = Sequence[tuple[float, float, float]]
_STEPS_PER_GRAM = 3  # Rounding errors in the Gram matrix grow tenfold with each step that reuses it.
_BLOCK_ROWS = 128
_BF16_KEY = "use_bf16"
"""The key in the first parameter group, which checkpoints store, that selects bfloat16 for the iterations."""


class StackedMuon(Muon):
    """timm's Muon and AdaMuon with a faster `step`. The hyperparameters, state keys and AdamW fallback are timm's.

    timm's own step has no option for stacked weights, for foreach kernels, or for the dtype of its iterations.
    A group's `lr` may be a tensor. The step reads no value from the device, so a CUDA graph can capture it.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give loaded state the device and memory format of its weight, as the fused AdamW kernel requires."""
        super().__setstate__(state)
        for weight, values in self.state.items():
            for key in values.keys() & {"momentum_buffer", "exp_avg", "exp_avg_sq"}:
                if values[key].stride() != weight.stride():
                    values[key] = torch.empty_like(weight).copy_(values[key])
            if "step" in values:
                values["step"] = values["step"].to(weight.device)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the parameters that have gradients, and return the loss from `closure`, if there is one."""
        first_group = self.param_groups[0]
        use_bf16 = first_group.setdefault(_BF16_KEY, hardware.has_bf16(first_group["params"][0].device))
        dtype = torch.bfloat16 if use_bf16 else torch.float32
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            matrices: list[Any] = []
            others: list[Any] = []
            for weight in group["params"]:
                if weight.grad is not None:
                    (matrices if self._get_state(weight, group)["use_muon"] else others).append(weight)
            if matrices and (group["algo"], group["conv_mode"]) == ("muon", "flatten") and _can_stack(matrices):
                self._update_stacked(matrices, group, dtype)
            else:
                for weight in matrices:
                    self._update_single(weight, group, dtype)
            if others:
                self._update_adamw(others, group)
        return loss

    def _get_state(self, weight: Any, group: _Group) -> dict[str, Any]:
        """Return the state of `weight`. Its first step selects Muon or AdamW, and creates the buffers."""
        if weight.grad.is_sparse:
            raise RuntimeError("Muon does not support sparse gradients")
        if not (state := self.state[weight]):
            use_muon = not group.get("use_fallback") and group.get("use_muon", private_api.is_muon_compatible(weight))
            state["use_muon"] = use_muon
            if use_muon:
                state["momentum_buffer"] = torch.zeros_like(weight)
            if not use_muon or group["algo"] == "adamuon":
                state["step"] = torch.zeros((), device=weight.device)
                for key in ("exp_avg_sq",) if use_muon else ("exp_avg", "exp_avg_sq"):
                    state[key] = torch.zeros_like(weight)
        return state

    def _update_stacked(self, weights: list[Any], group: _Group, dtype: torch.dtype) -> None:
        """Apply Muon to `weights`, with one batched orthogonalization for each matrix shape."""
        gradients, momenta = [w.grad for w in weights], [self.state[w]["momentum_buffer"] for w in weights]
        private_api.lerp_tensors(momenta, gradients, 1 - group["momentum"])
        views_by_shape = defaultdict(list)
        for tensors in zip(weights, gradients, momenta, strict=True):
            views = [flatten_to_matrix(tensor, tensors[0]) for tensor in tensors]
            views_by_shape[views[0].shape].append(views)
        for shape, members in views_by_shape.items():
            weights, gradients, momenta = map(list, zip(*members, strict=True))
            updates = _stack_tensors(momenta, dtype)
            if group["nesterov"]:
                updates.lerp_(_stack_tensors(gradients, dtype), 1 - group["momentum"])
            updates = _orthogonalize(updates, group, dtype).to(weights[0].dtype, memory_format=torch.contiguous_format)
            lr = group["lr"] * (get_lr_scale(shape, group["adjust_lr_fn"]) if group["adjust_lr_fn"] else 1)
            private_api.apply_updates(weights, group["lr"] * group["weight_decay"], [*updates], lr)

    def _update_single(self, weight: Any, group: _Group, dtype: torch.dtype) -> None:
        """Apply Muon or AdaMuon to one `weight`. This handles sharded weights and `conv_mode="batched"`."""
        state, lr_rule, is_adamuon = self.state[weight], group["adjust_lr_fn"], group["algo"] == "adamuon"
        momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
        update = weight.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        update = _orthogonalize(reshape_for_muon(update, group["conv_mode"])[0], group, dtype)
        if is_adamuon:
            scale, use_rms_norm = get_adamuon_lr_scale(update.shape, lr_rule) if lr_rule else (1.0, False)
        else:
            scale = get_lr_scale(update.shape, lr_rule) if lr_rule else 1.0
        if update.ndim == 3:  # One matrix for each kernel position.
            scale *= len(update) ** -0.5 if group["normalize_spatial"] else 1
            update = update.permute(1, 2, 0)
        update = update.reshape(weight.shape)
        if is_adamuon:
            beta2, step = group["betas"][1], state["step"].add_(1)
            variance = state["exp_avg_sq"].mul_(beta2).addcmul_(update, update, value=1 - beta2)
            if not use_rms_norm:  # Normalization makes the bias correction redundant.
                variance = variance / (1 - beta2**step)
            update = update / (variance.sqrt() + group["eps"])
            if use_rms_norm:
                update = update / (update.norm() + group["eps"])
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.to(weight.dtype) * (group["lr"] * scale))

    def _update_adamw(self, weights: list[Any], group: _Group) -> None:
        """Apply AdamW, or NAdamW with `nesterov`, to `weights`. The fused kernel is used unless they are sharded."""
        means, variances, steps = ([self.state[w][key] for w in weights] for key in ("exp_avg", "exp_avg_sq", "step"))
        gradients, (beta1, beta2) = [weight.grad for weight in weights], group["betas"]
        if group["nesterov"]:  # NAdamW is AdamW on a temporary mean, to which the gradient is added a second time.
            private_api.lerp_tensors(means, gradients, 1 - beta1)
            means = private_api.clone_tensors(means)
        options = {name: group[name] for name in ("weight_decay", "eps")}
        options |= {"lr": group["lr"] * group["fallback_lr_scale"], "beta1": beta1, "beta2": beta2}
        options |= {"fused": not _is_sharded(weights[0]), "foreach": False, "amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, variances, [], steps, **options)


def select_muon_dtype(trainer: Trainer) -> None:
    """Fix the dtype of each `StackedMuon` of `trainer`, unless its checkpoint has. All ranks must call this.

    The ranks need the same dtype, or their weights diverge. A checkpoint that does not store the dtype was written
    by a version that selected it together with the run's precision.
    """
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, StackedMuon) and _BF16_KEY not in (group := optimizer.param_groups[0]):
            is_faster = hardware.has_bf16(trainer.strategy.root_device)
            use_bf16 = trainer.precision == "bf16-mixed" if optimizer.state else is_faster
            group[_BF16_KEY] = trainer.strategy.reduce_boolean_decision(use_bf16)


def flatten_to_matrix(tensor: Tensor, like: Tensor) -> Tensor:
    """Flatten `tensor` to one row per output channel, with the columns in the memory order of `like`."""
    return (tensor.permute(0, 2, 3, 1) if like.ndim == 4 and not like.is_contiguous() else tensor).flatten(1)


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _can_stack(weights: list[Tensor]) -> bool:
    """Return whether `flatten_to_matrix` gives a local view of every weight, which can be updated in place."""
    is_dense = all(w.is_contiguous() or w.is_contiguous(memory_format=torch.channels_last) for w in weights)
    return is_dense and not any(map(_is_sharded, weights))


def _stack_tensors(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    stack = tensors[0].new_empty(len(tensors), *tensors[0].shape, dtype=dtype)
    private_api.copy_tensors([*stack], tensors)
    return stack


def _orthogonalize(update: Any, group: _Group, dtype: torch.dtype) -> Tensor:
    """Run Newton-Schulz iterations, X ← (a + bG + cG²)X with G = XXᵀ, on a matrix or a stack of matrices.

    bfloat16 uses timm's iterations. In float32, several steps are computed on the Gram matrix G and applied to X
    at once, which is faster because a convolution's matrix is wide and G is small.
    """
    steps, coefficients = group["ns_steps"], private_api.resolve_muon_coefficients(group["ns_coefficients"])
    eps, safety_factor, scale_eps = group["eps"], group["safety_factor"], group["scale_eps"]
    if dtype == torch.bfloat16:
        return zeropower_via_newtonschulz(update, steps, coefficients, eps, safety_factor, scale_eps=scale_eps)
    if _is_sharded(update):
        return type(update).from_local(_orthogonalize(update.full_tensor(), group, dtype), update.device_mesh)
    x, (rows, columns) = update.float(), update.shape[-2:]
    schedule = [coefficients[min(step, len(coefficients) - 1)] for step in range(steps)]
    norm = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True) * safety_factor
    scale = 1 / (norm + eps * (columns / rows) ** 0.5 if scale_eps else norm.clamp(min=eps))
    for start in range(0, steps, _STEPS_PER_GRAM):
        wide = x.mT if rows > columns else x
        gram = _multiply_symmetric(wide, wide.mT).mul_(scale**2)
        polynomial = _compute_polynomial(gram, schedule[start : start + _STEPS_PER_GRAM]).mul_(scale)
        x, scale = x @ polynomial if rows > columns else polynomial @ x, 1
    return x.to(update.dtype)


def _compute_polynomial(gram: Tensor, coefficients: _Coefficients) -> Tensor:
    """Return the matrix that applies one Newton-Schulz step for each (a, b, c) in `coefficients`."""
    (a, b, c), *remaining = coefficients
    factor = _multiply_symmetric(gram, gram).mul_(c).add_(gram, alpha=b)
    factor.diagonal(dim1=-2, dim2=-1).add_(a)
    if not remaining:
        return factor
    next_gram = _multiply_symmetric(_multiply_symmetric(factor, gram), factor)
    return _multiply_symmetric(_compute_polynomial(next_gram, remaining), factor)


def _multiply_symmetric(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, which must be symmetric. On a CPU, the blocks below the diagonal are copied."""
    size = left.shape[-2]
    if size <= _BLOCK_ROWS or left.device.type != "cpu":
        return left @ right
    product = left.new_empty(*left.shape[:-1], size)
    for start in range(0, size, _BLOCK_ROWS):
        end = start + _BLOCK_ROWS
        product[..., start:end, start:] = block = left[..., start:end, :] @ right[..., start:]
        product[..., end:, start:end] = block[..., _BLOCK_ROWS:].mT
    return product
