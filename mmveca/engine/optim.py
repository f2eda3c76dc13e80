"""Parameter groups with layer-wise learning rate decay, bf16 training, and two optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from torch import Tensor, nn
from torch.optim import Optimizer

from mmveca.checkpoints.loading import compute_converted_backbone_lr
from mmveca.compat.muon_cpu import Float32OnCpu
from mmveca.config_tree import Options, get_type_name
from mmveca.console import get_logger
from mmveca.errors import OptionError
from mmveca.nn.runtime import is_experimental_gpu
from mmveca.option_checks import validate_float
from mmveca.wrappers import get_backbone, unwrap_model

# Tokens and position embeddings get no weight decay, in VECA and in the dense baselines.
TOKENS_AND_POSITIONS = (".cores.", "cls_token", "reg_token", "pos_embed", "rel_pos")
IMPLEMENTATION_KEYS = {"fused", "foreach", "capturable", "differentiable"}
MIN_SCALE = 1e-2  # in RelativeAdamW, so that zero-initialized tensors still train


class ParamGroupKey(NamedTuple):
    """The settings that a group's parameters share. Checkpoints store groups in this sort order."""

    layers_below_head: int
    has_weight_decay: bool
    uses_muon: bool
    lr_mult: float
    decay_mult: float


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class VECAOptimConstructor:
    """Layer-wise learning rate decay for any model with a `backbone`.

    Core tokens, coordinates, norms and biases get no weight decay. `paramwise_cfg` has these keys:

    - `backbone_lr` replaces the optimizer's `lr` in the backbone.
    - `layer_decay_rate` multiplies the learning rate once for each layer below the head.
    - `custom_keys` is as in mmengine. The `lr_mult` and `decay_mult` of the longest key that occurs
      in a parameter's name apply on top of the other two.
    """

    def __init__(self, optim_wrapper_cfg: Options, paramwise_cfg: Options | None = None) -> None:
        options = dict(paramwise_cfg or {})
        self.layer_decay_rate = validate_float(
            "layer_decay_rate", options.pop("layer_decay_rate", 1.0), 0
        )
        self.custom_keys = dict(options.pop("custom_keys", None) or {})
        self.has_explicit_backbone_lr = "backbone_lr" in options or "backbone" in self.custom_keys
        self.backbone_lr = options.pop("backbone_lr", None)
        if self.backbone_lr is not None:
            self.backbone_lr = validate_float("backbone_lr", self.backbone_lr, 0)
        for key, factors in self.custom_keys.items():
            if not isinstance(factors, dict) or set(factors) - {"lr_mult", "decay_mult"}:
                raise OptionError(
                    f"custom_keys[{key!r}] is {factors!r}. Give a dict of lr_mult and decay_mult."
                )
        if options:
            raise OptionError(
                f"VECAOptimConstructor takes layer_decay_rate, backbone_lr and custom_keys in "
                f"paramwise_cfg, not {', '.join(options)}. If a base config set those, add "
                "_delete_=True."
            )
        self.wrapper_cfg = {"type": "OptimWrapper", **optim_wrapper_cfg}
        self.optimizer_cfg = dict(self.wrapper_cfg.pop("optimizer"))
        self.with_muon = get_type_name(self.optimizer_cfg) == "MuonAdamW"

    def __call__(self, model: nn.Module) -> OptimWrapper:
        options = {**self.optimizer_cfg, "params": self._build_param_groups(unwrap_model(model))}
        device = next(model.parameters()).device
        is_default_adamw = (
            get_type_name(options) == "AdamW" and not options.keys() & IMPLEMENTATION_KEYS
        )
        if is_default_adamw and (device.type == "cpu" or is_experimental_gpu(device)):
            options["fused"] = True
        if not _can_fuse(device):
            options.pop("fused", None)
        optimizer = OPTIMIZERS.build(options)
        if "fused" in optimizer.defaults:
            optimizer.register_load_state_dict_pre_hook(_keep_implementation)
        wrapper = OPTIM_WRAPPERS.build(self.wrapper_cfg, default_args=dict(optimizer=optimizer))
        if getattr(wrapper, "clip_grad_kwargs", None):
            log_norm = partial(wrapper.message_hub.update_scalar, f"train/{wrapper.grad_name}")
            wrapper.clip_func = partial(_clip_gradients, wrapper.clip_func, log_norm)
        return wrapper

    def _build_param_groups(self, model: BaseModel) -> list[dict[str, Any]]:
        backbone = get_backbone(model)
        prefix = next(f"{name}." for name, module in model.named_modules() if module is backbone)
        if self.layer_decay_rate != 1 and not hasattr(backbone, "get_layer_depth"):
            raise OptionError(
                f"{type(backbone).__name__} has no get_layer_depth. Set layer_decay_rate=1."
            )
        if getattr(backbone, "is_converted", False) and not self.has_explicit_backbone_lr:
            max_lr = compute_converted_backbone_lr(self.layer_decay_rate, backbone.num_layers)
            self.backbone_lr = min(max_lr, self.optimizer_cfg["lr"])
        self._warn_of_unmatched_keys(model)

        parameters_by_key: dict[ParamGroupKey, list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                key = self._get_group_key(name, parameter, backbone, prefix)
                parameters_by_key.setdefault(key, []).append(parameter)
        groups = [
            dict(params=parameters_by_key[key], **self._get_group_options(key))
            for key in sorted(parameters_by_key)
        ]
        get_logger().info(_describe_learning_rates(groups, backbone))
        return groups

    def _warn_of_unmatched_keys(self, model: nn.Module) -> None:
        names = [name for name, _ in model.named_parameters()]
        unmatched = [key for key in self.custom_keys if not any(key in name for name in names)]
        if unmatched:
            get_logger().warning(f"These custom_keys match no parameter: {', '.join(unmatched)}.")

    def _get_group_key(
        self, name: str, parameter: nn.Parameter, backbone: Any, prefix: str
    ) -> ParamGroupKey:
        layers_below_head = 0
        if self.layer_decay_rate != 1:
            depth, depth_count = backbone.get_layer_depth(name, prefix)
            layers_below_head = depth_count - 1 - depth
        is_embedding = any(part in name for part in TOKENS_AND_POSITIONS)
        has_weight_decay = parameter.ndim > 1 and not is_embedding
        uses_muon = (
            self.with_muon and has_weight_decay and _should_use_muon(name, parameter, backbone)
        )
        matching_keys = [key for key in sorted(self.custom_keys) if key in name]
        factors = self.custom_keys.get(max(matching_keys, key=len, default=""), {})
        lr_mult = factors.get("lr_mult", 1.0)
        decay_mult = factors.get("decay_mult", float(has_weight_decay))
        if self.backbone_lr is not None and name.startswith(prefix):
            lr_mult *= self.backbone_lr / self.optimizer_cfg["lr"]
        return ParamGroupKey(layers_below_head, has_weight_decay, uses_muon, lr_mult, decay_mult)

    def _get_group_options(self, key: ParamGroupKey) -> dict[str, Any]:
        layer_lr = self.optimizer_cfg["lr"] * self.layer_decay_rate**key.layers_below_head
        options = dict(lr=layer_lr * key.lr_mult)
        if key.decay_mult == 0:
            options["weight_decay"] = 0.0
        elif key.decay_mult != 1:
            options["weight_decay"] = key.decay_mult * self._get_weight_decay()
        if self.with_muon:
            options["muon"] = key.uses_muon
        return options

    def _get_weight_decay(self) -> float:
        if "weight_decay" not in self.optimizer_cfg:
            raise OptionError("A decay_mult needs optim_wrapper.optimizer.weight_decay. Set it.")
        return self.optimizer_cfg["weight_decay"]


def _describe_learning_rates(groups: list[dict[str, Any]], backbone: nn.Module) -> str:
    """Return a log line with the peak learning rates of the head and the outermost blocks."""
    lr_by_parameter = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    backbone_parameters = set(backbone.parameters())
    parts = {"head": lr_by_parameter.keys() - backbone_parameters}
    blocks = getattr(backbone, "blocks", None) or getattr(backbone, "layers", None)
    if isinstance(blocks, nn.ModuleList | nn.Sequential):
        parts["last block"] = set(blocks[-1].parameters())
        parts["first block"] = set(blocks[0].parameters())
    else:
        parts["backbone"] = backbone_parameters

    descriptions = []
    for name, parameters in parts.items():
        lrs = [lr_by_parameter[parameter] for parameter in parameters & lr_by_parameter.keys()]
        if lrs:
            descriptions.append(f"{name} {max(lrs):.3g}")
        elif parameters:
            descriptions.append(f"{name} frozen")
    return f"Learning rates: {', '.join(descriptions)}."


def scale_one_cycle_by_group(scheduler: Any, optim_wrapper: OptimWrapper) -> Any:
    """Scale a `OneCycleLR`'s `eta_max` for each group, whose own learning rate it would replace."""
    if get_type_name(scheduler) != "OneCycleLR" or not isinstance(scheduler.get("eta_max"), Real):
        return scheduler
    base_lr = optim_wrapper.optimizer.defaults["lr"]
    ratios = [group["lr"] / base_lr if base_lr else 1 for group in optim_wrapper.param_groups]
    return {**scheduler, "eta_max": [scheduler["eta_max"] * ratio for ratio in ratios]}


def _can_fuse(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and torch.__version__ >= "2.4")


def _keep_implementation(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Make a loaded state use this optimizer's kernels. torch would take the stored run's."""
    implementation = {key: optimizer.defaults.get(key) for key in ("fused", "foreach")}
    state["param_groups"] = [{**group, **implementation} for group in state["param_groups"]]


def _clip_gradients(
    clip: Callable[..., Tensor | None],
    log_norm: Callable[[Tensor], None],
    *args: Any,
    **options: Any,
) -> None:
    """Log the norm as a tensor. mmengine would convert it to a float, which waits for a GPU."""
    norm = clip(*args, **options)
    if norm is not None:
        log_norm(norm)


def _should_use_muon(name: str, parameter: nn.Parameter, backbone: nn.Module) -> bool:
    """Return whether this is a linear weight other than a coordinate head's or the last `fc2`.

    That is the set of parameters that the authors train with Muon.
    """
    last_fc2 = f"backbone.blocks.{getattr(backbone, 'num_layers', 0) - 1}.fc2.weight"
    is_linear = parameter.ndim == 2 and name.startswith("backbone.")
    return is_linear and ".mover." not in name and name != last_fc2


@OPTIM_WRAPPERS.register_module()
class Bfloat16OptimWrapper(OptimWrapper):
    """Trains under bf16 autocast on any device. bf16 has fp32's range, so no loss is scaled."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        device = next(model.parameters()).device.type
        with super().optim_context(model), torch.autocast(device, dtype=torch.bfloat16):
            yield


@OPTIMIZERS.register_module()
class MuonAdamW(Optimizer):
    """Muon for the groups that `VECAOptimConstructor` marks with `muon=True`; AdamW for the rest.

    Muon's update is scaled to AdamW's RMS, so that both follow one learning rate.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.95
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise OptionError(
                f"torch {torch.__version__} has no Muon, which came in 2.9. Upgrade torch, or use "
                "AdamW alone: --cfg-options optim_wrapper.optimizer.type=AdamW"
            )
        groups = list(params)
        if not all(isinstance(group, dict) and "muon" in group for group in groups):
            raise OptionError("MuonAdamW needs optim_wrapper.constructor='VECAOptimConstructor'.")
        super().__init__(groups, dict(lr=lr, weight_decay=weight_decay))
        self._muon: Optimizer | None = None
        self._adamw: Optimizer | None = None
        muon_groups = self._select_groups(muon=True)
        if muon_groups:
            self._muon = torch.optim.Muon(
                muon_groups, momentum=momentum, nesterov=True, adjust_lr_fn="match_rms_adamw"
            )
        adamw_groups = self._select_groups(muon=False)
        if adamw_groups:
            self._adamw = torch.optim.AdamW(adamw_groups)

    def step(self, closure: Any = None) -> Any:
        loss = closure and closure()
        if self._muon is not None:
            with Float32OnCpu():
                self._step_optimizer(self._muon, muon=True)
        if self._adamw is not None:
            self._step_optimizer(self._adamw, muon=False)
        return loss

    def _select_groups(self, *, muon: bool) -> list[dict[str, Any]]:
        return [group for group in self.param_groups if group["muon"] == muon]

    def _step_optimizer(self, optimizer: Optimizer, *, muon: bool) -> None:
        # Loading a checkpoint replaces this object's groups and state, so share them at each step.
        optimizer.param_groups = self._select_groups(muon=muon)
        optimizer.state = self.state
        optimizer.step()


@OPTIMIZERS.register_module()
class RelativeAdamW(torch.optim.AdamW):
    """AdamW in which a tensor's learning rate is `lr` times its RMS at the first step."""

    def __init__(self, params: Iterable[Any], lr: float, **options: Any) -> None:
        groups = [item if isinstance(item, dict) else dict(params=[item]) for item in params]
        tensor_groups = [
            {**group, "params": [tensor]} for group in groups for tensor in group["params"]
        ]
        super().__init__(tensor_groups, lr, fused=torch.__version__ >= "2.4" or None, **options)

    def step(self, closure: Any = None) -> Any:
        unscaled_lrs = [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            if "scale" not in group:  # a checkpoint stores it with the group
                rms = group["params"][0].detach().square().mean().sqrt().item()
                group["scale"] = max(rms, MIN_SCALE)
            group["lr"] *= group["scale"]
        try:
            return super().step(closure)
        finally:
            for group, unscaled_lr in zip(self.param_groups, unscaled_lrs, strict=True):
                group["lr"] = unscaled_lr
