"""DeepSpeed's ZeRO, around PyTorch's optimizer. DeepSpeed itself neither clips, scales nor counts steps."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import Optimizer

from seetune.core.batch import Batch, Prediction
from seetune.core.device import collective_backend, is_gpu
from seetune.distributed.ranks import Ranks
from seetune.model.layers import change_input
from seetune.model.packed import PackedModel
from seetune.training.engines.base import Engine, NativeEngine, gradient_factor, joined_norms
from seetune.training.engines.optimizer import OptimizerRecipe, set_rate_factor
from seetune.training.engines.sharding import DEEPSPEED_BUCKET


def _config(stage: int, dtype: torch.dtype, offload: bool, model: PackedModel, pin_memory: bool) -> dict[str, Any]:
    trained = sum(parameter.numel() for parameter in model.trained().values())
    bucket = min(trained + 1024, DEEPSPEED_BUCKET)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:
        # The rules of transformers' "auto": norms stay gathered, and about one matrix is fetched ahead.
        width = model.head_weight().shape[1]
        zero |= {"stage3_param_persistence_threshold": 10 * width, "stage3_prefetch_bucket_size": width**2}
        # Pieces of the optimizer step, each of which needs a float32 copy of its gradients.
        zero |= {"sub_group_size": DEEPSPEED_BUCKET}
    if offload:
        host = {"device": "cpu", "pin_memory": pin_memory}
        zero["offload_optimizer"] = host
        if stage == 3:
            zero["offload_param"] = host
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0,  # left out, it would be 1
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _start(ranks: Ranks) -> None:
    utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated")  # DeepSpeed's calls, not the user's
    # Private. On CPU, DeepSpeed would compile this for minutes and leave its files in /dev/shm; gloo does the job.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(collective_backend(ranks.device), verbose=False)


def _gather_whole(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Makes DeepSpeed gather each layer whole, so that the calls inside may depend on the data, as experts do."""

    def with_gradient(hidden: Tensor) -> Tensor:
        # DeepSpeed frees a layer when its input's gradient is done. Without one, that is before the backward pass.
        return hidden if hidden.requires_grad else hidden.detach().requires_grad_()

    utils.set_z3_leaf_modules(model, list({type(block) for block in blocks}))
    for block in blocks:
        if any(parameter.requires_grad for parameter in block.parameters()):
            change_input(block, with_gradient)


@contextmanager
def _without_its_hooks(model: nn.Module) -> Iterator[None]:
    """Takes DeepSpeed's hooks off for a while. They would free each layer after use, and compare the ranks' calls."""
    # Private. DeepSpeed has no switch for them, and to register them again would count each module twice.
    tables = [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    complete = [dict(table) for table in tables]
    for table, hooks in zip(tables, complete, strict=True):
        for number, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith("deepspeed."):
                del table[number]
    try:
        yield
    finally:
        for table, hooks in zip(tables, complete, strict=True):
            table.clear()
            table.update(hooks)


def _accumulate(engine: Any, batch: Batch, loss: Callable[[Prediction], Tensor], factor: float, last: bool) -> Tensor:
    if not engine.module.training:
        engine.train()
    engine.set_gradient_accumulation_boundary(last)
    value = loss(engine(batch))
    engine.backward(value * factor, scale_wrt_gas=False)
    return value.detach()


class DeepSpeedReplicas(NativeEngine):
    """DeepSpeed at stage 0. It only sums the gradients, since its bf16 mode would hide the float32 masters."""

    def __init__(self, model: PackedModel, recipe: OptimizerRecipe, ranks: Ranks) -> None:
        _start(ranks)
        super().__init__(model, recipe, ranks)
        config = _config(0, torch.float32, offload=False, model=model, pin_memory=False)
        self.wrapped = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)[0]

    def accumulate(self, batch: Batch, loss: Callable[[Prediction], Tensor], loss_scale: float, last: bool) -> Tensor:
        return _accumulate(self.wrapped, batch, loss, loss_scale * self.ranks.count, last)


class DeepSpeedZero(Engine):
    """DeepSpeed at stages 1 to 3.

    DeepSpeed's `step` is always called, since skipping it leaks gradients into the next step. A hook on the optimizer
    inside decides whether the update is applied. DeepSpeed calls it once for each flat piece of the weights.
    """

    def __init__(self, model: PackedModel, recipe: OptimizerRecipe, ranks: Ranks, stage: int, offload: bool) -> None:
        _start(ranks)
        super().__init__(model, recipe, ranks)
        self._stage = stage
        self._trained: dict[str, nn.Parameter] = model.trained()
        self._optimizer = recipe.build(self._trained)
        self.part_norms = {group["part"]: 0.0 for group in self._optimizer.param_groups}
        config = _config(stage, model.compute_dtype, offload, model, pin_memory=is_gpu(ranks.device))
        finer = {name: p.data for name, p in self._trained.items() if p.dtype.itemsize > model.compute_dtype.itemsize}
        for module in (*model.blocks(), model):
            model.place(module, ranks.device, own_masters=False)
            if stage == 3:  # one layer at a time, so no rank ever holds the whole model
                deepspeed.zero.Init(module=module, config_dict_or_path=config, remote_device="cpu" if offload else None)
        if stage == 3:
            deepspeed.zero.register_external_parameter(model, model.head_weight())
            if blocks := model.own_blocks():
                _gather_whole(model, blocks)
        buffers = [(owner, *named) for owner in model.modules() for named in owner.named_buffers(recurse=False)]
        self._engine, self._zero, *_ = deepspeed.initialize(model=model, optimizer=self._optimizer, config=config)
        self.module = self._engine
        for owner, name, buffer in buffers:  # DeepSpeed lowers the rotary frequencies too
            setattr(owner, name, buffer)

        flat = self._zero.fp32_partitioned_groups_flat if stage == 3 else self._zero.single_partition_of_fp32_groups
        self._moments = recipe.moments(self._optimizer)
        self._moments.allocate(flat)
        if stage < 3:
            # Private. It ties each parameter to its stretch of the state, and else runs only after the first step.
            self._zero._lazy_init_hp_params_optimizer_state()
        for name, value in finer.items():  # DeepSpeed made its masters from the rounded copies
            self.write(name, "weight", value.to(ranks.device))
        self._allowed, self._loss_scale = False, 1.0
        self._withheld: list[tuple[Tensor, Tensor]] = []
        self._optimizer.register_step_pre_hook(self._gate)
        self._optimizer.register_step_post_hook(self._give_back)

    def _norm(self) -> float:
        # Private. The public getter is only filled after the step.
        norm = math.nan if self._zero.overflow else float(self._zero._global_grad_norm)
        return norm / self._loss_scale if norm >= 0 else math.nan  # -1 is DeepSpeed's word for not finite

    def _gate(self, optimizer: Optimizer, *_: Any) -> None:
        """Clips the gradients, or hides them from the optimizer if the step is not to be applied."""
        norm = self._norm()
        pieces = [(g["part"], p, p.grad) for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        for part, piece, gradient in pieces:
            self.part_norms[part] = math.hypot(self.part_norms[part], float(gradient.norm()))
            if self._allowed and math.isfinite(norm):
                gradient.mul_(gradient_factor(norm, self._max_norm, self._loss_scale))
            else:
                self._withheld.append((piece, gradient))
                piece.grad = None

    def _give_back(self, *_: Any) -> None:
        """Puts the withheld gradients back, since with offload DeepSpeed keeps using these buffers."""
        for piece, gradient in self._withheld:
            piece.grad = gradient
        self._withheld.clear()

    def accumulate(self, batch: Batch, loss: Callable[[Prediction], Tensor], loss_scale: float, last: bool) -> Tensor:
        return _accumulate(self._engine, batch, loss, loss_scale * self.ranks.count, last)

    def gradient_sizes(self) -> dict[str, float]:
        gradients = ((name, utils.safe_get_full_grad(parameter)) for name, parameter in self._trained.items())
        return {name: float(gradient.abs().max()) for name, gradient in gradients if gradient is not None}

    def step(self, rate_factor: float, loss_scale: float, allowed: bool) -> float:
        self._allowed, self._loss_scale = allowed, loss_scale
        set_rate_factor(self._optimizer, rate_factor)
        self.part_norms = dict.fromkeys(self.part_norms, 0.0)
        self._engine.step()
        self.part_norms = joined_norms(self.ranks.gather(self.part_norms), loss_scale)
        return self._norm()

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        if self._stage < 3:
            yield self.module
            return
        self._zero.empty_partition_cache()  # a weight that is still being fetched ahead would be passed over
        with deepspeed.zero.GatheredParameters(self.model.parameters()), _without_its_hooks(self.model):
            yield self.model

    def read(self, name: str, key: str) -> Tensor:
        parameter = self._trained[name]
        if key == "weight":
            return utils.safe_get_full_fp32_param(parameter)
        return utils.safe_get_full_optimizer_state(parameter, key)

    def write(self, name: str, key: str, value: Tensor) -> None:
        parameter, count = self._trained[name], self.ranks.count
        if self._stage == 3:
            # There the setters of whole tensors fail unless the size divides by the ranks, so we cut the share.
            set_weight, set_state = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            given = pad(value.flatten(), (0, -value.numel() % count)).view(count, -1)[self.ranks.rank]
        else:
            set_weight, set_state = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
            given = value
        if key != "weight":
            set_state(parameter, given, key)
            return
        # The master first, then the working copy, which DeepSpeed would refresh only at its next step.
        set_weight(parameter, given)
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.data.copy_(value)
