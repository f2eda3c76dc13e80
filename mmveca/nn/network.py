"""The VECA network."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmveca.errors import (
    OptionError,
    WeightsError,
    check_pixel_count,
    get_max_pixels,
    suggest_close_match,
)
from mmveca.nn.arch import Arch
from mmveca.nn.block import Activation, Block, GatheredBlock, swiglu
from mmveca.nn.budget import CoreBudget, TrainCores
from mmveca.nn.dispatch import configure_gathering
from mmveca.nn.fast.forms import Form, choose_form
from mmveca.nn.fast.plan import LayerPlan, plan_gathered_layers, plan_learned_layers
from mmveca.nn.gathered import GatheredCores
from mmveca.nn.graphs import InferenceGraphs
from mmveca.nn.learned_cores import CoreBank
from mmveca.nn.patches import Grid, PatchEmbed, get_patch_positions, jitter_positions
from mmveca.nn.rope import Rope
from mmveca.nn.runtime import (
    HAS_KERNEL_SUPPORT,
    is_experimental_gpu,
    is_tracing,
    requires_backward,
    upcast_to_float32,
)
from mmveca.nn.tokens import TokenSubset, select_tokens
from mmveca.option_checks import validate_choice, validate_float, validate_integer

OUT_TYPES = ("featmap", "cls_token", "avg_featmap")
ACTIVATIONS: dict[str, Activation] = {
    "swiglu": swiglu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
# The options that the paper's network does not have.
EXTENSION_OPTIONS = (
    "gathered_cores",
    "global_tokens",
    "class_token",
    "local_kernel",
    "position_table",
    "position_antialias",
    "feedforward",
    "norm_eps",
)
NORM_EPS = 1e-5  # the paper's value
DEFAULT_MAX_LEARNED_CORES = 64
DEFAULT_MAX_GATHERED_CORES = 256
DEFAULT_WINDOW = 8


class VECANetwork(nn.Module):
    """A vision transformer whose patches exchange information through a few core tokens.

    Args:
        arch: `tiny`, `small`, `small_plus`, `base`, `large`, or a dict of `embed_dims`,
            `num_layers`, `num_heads` and optionally `feedforward_channels`.
        max_cores: The largest core count. None is 64, or 256 for gathered core tokens.
        active_cores: The core count outside training, 1 to `max_cores`. None is all learned core
            tokens, or 64 gathered ones. With gathered core tokens and a window, it may be 0.
        train_cores: The core counts sampled in training: a number, a list, or
            `dict(budgets=..., weights=...)`. None is the multiples of 8, larger ones more often.
        out_indices: The layers to return, in this order. Negative indices count from the end.
        out_type: `featmap` is `[B, D, rows, columns]`. `cls_token` (the first core token) and
            `avg_featmap` are `[B, D]`.
        output_cls_token: Return `[feature_map, cls_token]` for each layer, as mmseg's ViT does.
        drop_path_rate: The stochastic depth of the last layer. It rises from 0 at the first.
        frozen_stages: -1 freezes nothing, 0 the patch embedding and the core tokens, and n also the
            first n layers. `all`, or `num_layers`, freezes everything and keeps it in eval mode.
        with_cp: Recompute each layer in the backward pass, to save memory.
        projection_dims: The width of a final linear layer that only `forward_tokens` applies.
        patch_norm: Add a LayerNorm after the patch embedding.
        still_periods: How many of each axis's (shortest, longest) RoPE periods are not rotated.
            None is the longest eighth.
        coord_shift: In training, shift the patches' positions by up to this much.
        coord_rescale: In training, scale them up or down by up to this factor.
        gathered_cores: Gather the core tokens from the image (see `gathered.py`) instead of
            learning them. This and the next eight options are our additions for pretrained ViTs.
        window: With gathered core tokens, each patch also attends to its window of
            `window` x `window` patches. With 0, no patch attends to a patch.
        global_tokens: With gathered core tokens, the number of class and register tokens.
        class_token: Whether the first global token is a class token. Without one, the global
            feature is the mean of the patches.
        local_kernel: The kernel size of a depthwise filter on the patches' values, or 0 for none.
        position_table: The side length of a learned position embedding, or 0 for none.
        position_antialias: Resize that embedding with the antialiased bicubic kernel.
        feedforward: `swiglu`, `gelu`, or its approximation `gelu_tanh`.
        norm_eps: The epsilon of every LayerNorm.
        fast_forms: False disables folding, the optimized forms for inference and the kernels.
        cuda_graphs: On a GPU and without gradients, replay a CUDA graph once an input size repeats.
    """

    head_layout: Tensor
    cores: CoreBank | GatheredCores

    def __init__(
        self,
        arch: str | Mapping[str, int] | Arch | None = "base",
        *,
        max_cores: int | None = None,
        active_cores: int | None = None,
        train_cores: TrainCores = None,
        out_indices: int | Sequence[int] = -1,
        out_type: str = "featmap",
        output_cls_token: bool = False,
        patch_size: int = 16,
        in_channels: int = 3,
        drop_path_rate: float = 0.0,
        frozen_stages: int | str = -1,
        with_cp: bool = False,
        projection_dims: int | None = None,
        patch_norm: bool = False,
        still_periods: Sequence[int] | None = None,
        coord_shift: float = 0.08,
        coord_rescale: float = 2.0,
        gathered_cores: bool = False,
        window: int = DEFAULT_WINDOW,
        global_tokens: int = 1,
        class_token: bool = True,
        local_kernel: int = 0,
        position_table: int = 0,
        position_antialias: bool = False,
        feedforward: str = "swiglu",
        norm_eps: float = NORM_EPS,
        fast_forms: bool = True,
        cuda_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.arch = Arch.parse(arch)
        self.embed_dims = self.arch.embed_dims
        self.num_layers = self.arch.num_layers
        self.gathered_cores = bool(gathered_cores)
        if max_cores is None:
            max_cores = DEFAULT_MAX_GATHERED_CORES if gathered_cores else DEFAULT_MAX_LEARNED_CORES
        if frozen_stages == "all":
            frozen_stages = self.num_layers
        self.max_cores = validate_integer("max_cores", max_cores)
        self.window = validate_integer("window", window, 0)
        self.global_tokens = validate_integer("global_tokens", global_tokens, 0)
        self.class_token = bool(class_token) and global_tokens > 0
        self.position_antialias = bool(position_antialias)
        self.patch_size = validate_integer("patch_size", patch_size)
        self.in_channels = validate_integer("in_channels", in_channels)
        self.frozen_stages = validate_integer("frozen_stages", frozen_stages, -1, self.num_layers)
        self.coord_shift = validate_float("coord_shift", coord_shift, 0)
        self.coord_rescale = validate_float("coord_rescale", coord_rescale, 1)
        drop_path_rate = validate_float("drop_path_rate", drop_path_rate, 0, below=1)
        self.out_indices = parse_layer_indices("out_indices", out_indices, self.num_layers)
        self.out_type = validate_choice("out_type", out_type, OUT_TYPES)
        self.output_cls_token = bool(output_cls_token)
        self.feedforward = validate_choice("feedforward", feedforward, list(ACTIVATIONS))
        self.norm_eps = validate_float("norm_eps", norm_eps, 0)
        self.local_kernel = validate_integer("local_kernel", local_kernel, 0)
        self.position_table = validate_integer("position_table", position_table, 0)
        self._check_option_combination()

        self.with_cp = with_cp
        self.source_model: dict[str, Any] = {}  # the source model's `name`, `license` and `steps`
        self.max_pixels = get_max_pixels()
        self.fast_forms = fast_forms
        self.graphs = InferenceGraphs() if cuda_graphs else None
        self.form: Form | None = None  # overrides the choice by shape and device
        self.channels_last = False  # A neck that prefers channels-last feature maps sets this.
        self.rope = Rope.from_head_dims(self.arch.head_dims, still_periods)
        min_cores = 0 if gathered_cores and window else 1
        self.budget = CoreBudget(max_cores, train_cores, self.gathered_cores, min_cores)
        self.budget.set_active(active_cores)

        self.patch_embed = PatchEmbed(
            in_channels,
            self.embed_dims,
            patch_size,
            norm=patch_norm,
            table_side=position_table,
            antialias=position_antialias,
        )
        if gathered_cores:
            self.cores = GatheredCores(global_tokens, self.embed_dims, self.arch.num_heads)
        else:
            self.cores = CoreBank(max_cores, self.embed_dims)
        self.blocks = nn.ModuleList(
            self._build_block(index, drop_path_rate) for index in range(self.num_layers)
        )
        self.final_norm = nn.LayerNorm(self.embed_dims)
        self.output_proj = None
        if projection_dims is not None:
            projection_dims = validate_integer("projection_dims", projection_dims)
            self.output_proj = nn.Linear(self.embed_dims, projection_dims)
        self._register_option_buffers()
        self._initialize_modules()
        for module in [*self._list_frozen_modules(), *self._list_unused_modules()]:
            module.requires_grad_(False)
        self.train()

    def _check_option_combination(self) -> None:
        if self.output_cls_token and self.out_type != "featmap":
            raise OptionError(
                f"output_cls_token=True needs out_type='featmap', not {self.out_type!r}. Remove "
                "one of the two."
            )
        if self.local_kernel and self.local_kernel % 2 == 0:
            raise OptionError(
                f"local_kernel must be odd, such as 5, or 0; got {self.local_kernel}."
            )
        if self.gathered_cores and self.local_kernel:
            raise OptionError(
                f"local_kernel={self.local_kernel} cannot be combined with gathered_cores=True, "
                "which uses a window instead. Set local_kernel=0."
            )
        has_gathered_options = (
            self.window != DEFAULT_WINDOW or self.global_tokens != 1 or self.position_antialias
        )
        if has_gathered_options and not self.gathered_cores:
            raise OptionError(
                "window, global_tokens and position_antialias require gathered_cores=True, but "
                "this is the paper's network. Remove them, or start from a pretrained ViT, as with "
                "--pretrained facebook/dinov2-base."
            )

    def _build_block(self, index: int, max_drop_path_rate: float) -> nn.Module:
        drop_path_rate = None
        if max_drop_path_rate:
            drop_path_rate = max_drop_path_rate * index / max(self.num_layers - 1, 1)
        activation = ACTIVATIONS[self.feedforward]
        if self.gathered_cores:
            return GatheredBlock(self.arch, drop_path_rate=drop_path_rate, activation=activation)
        return Block(
            self.arch,
            self.rope,
            moves_cores=index > 0,
            drop_path_rate=drop_path_rate,
            local_kernel=self.local_kernel,
            activation=activation,
        )

    def _register_option_buffers(self) -> None:
        """Store in the state dict the options that cannot be inferred from the weights' shapes."""
        self._head_layout = [self.arch.num_heads, *self.rope.still_periods]
        self.register_buffer("head_layout", torch.tensor(self._head_layout))
        if self.norm_eps != NORM_EPS:
            # The bits are stored as an integer, which `half()` does not round.
            bits = torch.tensor([self.norm_eps], dtype=torch.float64).view(torch.int64)
            self.register_buffer("norm_eps_bits", bits)
        if self.global_tokens and not self.class_token:
            self.register_buffer("registers_only", torch.tensor(1))
        if self.feedforward == "gelu_tanh":
            self.register_buffer("gelu_tanh", torch.tensor(1))

    def _initialize_modules(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = self.norm_eps
            if isinstance(module, nn.Linear | nn.Conv2d):
                # The authors truncate at 2, which is 100 standard deviations and has no effect.
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def _list_frozen_modules(self) -> list[nn.Module]:
        if self.frozen_stages == self.num_layers:
            return [self]
        if self.frozen_stages < 0:
            return []
        return [self.patch_embed, self.cores, *self.blocks[: self.frozen_stages]]

    def _list_unused_modules(self) -> list[nn.Module]:
        """List the modules that no output depends on. DDP would wait for their gradients."""
        last_index = max(self.out_indices)
        modules = list(self.blocks[last_index + 1 :])
        if self.local_kernel and self.out_type == "cls_token":
            modules.append(self.get_submodule(f"blocks.{last_index}.attn.local"))
        return modules

    @property
    def active_cores(self) -> int:
        """The core count outside training. Assign a number, or None for the default."""
        return self.budget.active

    @active_cores.setter
    def active_cores(self, count: int | None) -> None:
        self.budget.set_active(count)

    @contextmanager
    def override_active_cores(self, count: int | None) -> Iterator[None]:
        """Set `active_cores` within a `with` block. None leaves it unchanged."""
        previous_count = self.budget.requested_count
        try:
            if count is not None:
                self.active_cores = count
            yield
        finally:
            self.budget.set_active(previous_count, quiet=True)

    def forward(self, images: Tensor) -> tuple[Any, ...]:
        """Return one output for each of `out_indices`, from normalized `[B, 3, H, W]` images."""
        if self.graphs is None:
            outputs = self._compute_outputs(images)
        else:
            self._check_input(images)
            settings = self.get_inference_settings()
            outputs = self.graphs.run(self._compute_outputs, self, images, settings)
        if self.output_cls_token:
            return tuple(list(outputs[index : index + 2]) for index in range(0, len(outputs), 2))
        return outputs

    def forward_tokens(
        self, images: Tensor, layer_outputs: list[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return a `[B, D]` global feature and `[B, N, D]` patches, as the authors' model does.

        If `layer_outputs` is a list, each layer's `[B, C + N, D]` tokens are appended to it.
        """
        (tokens,), grid = self._run_layers(images, (self.num_layers - 1,), "all", layer_outputs)
        if self.output_proj is not None:
            tokens = self.output_proj(tokens)
        return self._split_global_feature(tokens, grid)

    def _split_global_feature(self, tokens: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return the `[B, D]` global feature and the `[B, N, D]` patches of all of the tokens."""
        patches = tokens[:, -grid.rows * grid.columns :]
        if self.class_token:
            return tokens[:, 0], patches
        return patches.mean(dim=1), patches

    def _compute_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the tensors of `forward` as a flat tuple, which a CUDA graph needs."""
        if self.output_cls_token:
            outputs, grid = self._run_layers(images, self.out_indices, "all")
            tensors = []
            for tokens in outputs:
                global_feature, patches = self._split_global_feature(tokens, grid)
                tensors += [self._build_feature_map(patches, grid), global_feature]
            return tuple(tensors)
        if self.out_type == "cls_token" and self.class_token:
            outputs, _ = self._run_layers(images, self.out_indices, "cores")
            return tuple(cores[:, 0] for cores in outputs)
        outputs, grid = self._run_layers(images, self.out_indices, "patches")
        if self.out_type != "featmap":
            return tuple(patches.mean(dim=1) for patches in outputs)
        return tuple(self._build_feature_map(patches, grid) for patches in outputs)

    def _build_feature_map(self, patches: Tensor, grid: Grid) -> Tensor:
        """Convert `[B, N, D]` patches to `[B, D, rows, columns]`."""
        size = (grid.rows, grid.columns)
        # On a CPU, convolutions train faster on NCHW.
        is_cpu_inference = patches.is_cpu and not torch.is_grad_enabled()
        if self.channels_last and (is_cpu_inference or is_experimental_gpu(patches.device)):
            return patches.unflatten(1, size).permute(0, 3, 1, 2)
        # mmcv's compiled ops assume contiguous NCHW memory without checking.
        return patches.mT.unflatten(2, size).contiguous()

    def _run_layers(
        self,
        images: Tensor,
        out_indices: tuple[int, ...],
        subset: TokenSubset,
        layer_outputs: list[Tensor] | None = None,
        *,
        norm: bool = True,
    ) -> tuple[list[Tensor], Grid]:
        """Return the `subset` of the tokens after each of `out_indices`, normalized if `norm`."""
        self._check_input(images)
        core_count = self._get_core_count()
        # `core_state` is the coordinates of learned core tokens, or the clusters of gathered ones.
        tokens, core_state, grid = self._embed_images(images, core_count)
        prefix_count = self.global_tokens if self.gathered_cores else core_count
        blocks = list(self.blocks)[: max(out_indices) + 1]
        plans = self._plan_layers(blocks, tokens, grid, subset)

        outputs = {}
        for index, block in enumerate(blocks):
            grid, run_block = plans[index]
            if self.training and not self.gathered_cores:
                self._mark_core_count_dynamic(tokens, core_state)
            if self.with_cp and requires_backward(block, tokens):
                tokens, core_state = checkpoint(
                    block, tokens, core_state, grid, use_reentrant=False
                )
            else:
                tokens, core_state = run_block(block, tokens, core_state, grid)
            if layer_outputs is not None:
                layer_outputs.append(tokens)
            if index not in out_indices:
                continue
            outputs[index] = tokens
            if grid.output_tokens != subset:
                outputs[index] = select_tokens(tokens, prefix_count, subset)
            if norm:
                outputs[index] = self.final_norm(outputs[index])
        return [outputs[index] for index in out_indices], grid

    def _plan_layers(
        self, blocks: list[nn.Module], tokens: Tensor, grid: Grid, subset: TokenSubset
    ) -> list[LayerPlan]:
        if not self.fast_forms:
            return [LayerPlan(grid)] * len(blocks)
        if self.gathered_cores:
            return plan_gathered_layers(blocks, tokens, grid, self.arch)
        form = self.form or choose_form(self.arch, tokens, grid, training=self.training)
        return plan_learned_layers(blocks, tokens, grid, subset, form)

    def _get_core_count(self) -> int:
        if self.training:
            return self.budget.draw_count()
        return self.budget.active

    def _embed_images(self, images: Tensor, core_count: int) -> tuple[Tensor, Tensor, Grid]:
        """Return the first layer's inputs: the tokens, the core tokens' state and the grid."""
        patches = self.patch_embed(images)
        batch_size, rows, columns, _ = patches.shape
        positions = get_patch_positions(rows, columns, upcast_to_float32(self.final_norm.weight))
        if self.training:
            positions = jitter_positions(positions, self.coord_shift, self.coord_rescale)
        if self.gathered_cores:
            grid = self._build_gathered_grid(patches, positions, core_count)
            prefix_tokens, core_state = self.cores(batch_size, grid)
        else:
            prefix_tokens, core_state = self.cores(core_count, batch_size)
            grid = Grid(rows, columns, self.rope.compute_rotations(positions).unsqueeze(0))
        # Under autocast, the residual stream keeps the weights' precision.
        patches = patches.flatten(1, 2).to(prefix_tokens.dtype)
        return torch.cat((prefix_tokens, patches), dim=1), core_state, grid

    def _build_gathered_grid(self, patches: Tensor, positions: Tensor, core_count: int) -> Grid:
        _, rows, columns, _ = patches.shape
        # The global tokens are at position zero, so RoPE does not rotate them.
        positions = F.pad(positions, (0, 0, self.global_tokens, 0))
        rotations = None
        if not self.rope.is_identity:
            rotations = self.rope.compute_rotations(positions).unsqueeze(0)
        grid = Grid(rows, columns, rotations, core_count, allow_kernels=self.fast_forms)
        return configure_gathering(grid, self.window, patches, self.arch.num_heads)

    def _check_input(self, images: Tensor) -> None:
        if images.ndim != 4 or images.shape[1] != self.in_channels or images.numel() == 0:
            raise OptionError(
                f"VECA takes a batch of images, [B, {self.in_channels}, height, width] with no "
                f"empty axis; got {list(images.shape)}."
            )
        if not images.is_floating_point():
            raise OptionError(
                f"VECA takes floating-point images, not {images.dtype}. Convert them, and "
                "normalize with ImageNet's mean and standard deviation."
            )
        if not is_tracing():
            check_pixel_count("The input", images.shape[2], images.shape[3], self.max_pixels)

    def _mark_core_count_dynamic(self, tokens: Tensor, coords: Tensor) -> None:
        """Keep a compiled layer from first building a graph that serves only one core count."""
        if HAS_KERNEL_SUPPORT and len(self.budget.budgets) > 1 and not is_tracing():
            torch._dynamo.maybe_mark_dynamic(tokens, 1)
            torch._dynamo.maybe_mark_dynamic(coords, 1)

    def get_compile_targets(self) -> list[tuple[nn.Module, str]]:
        """Return the methods that training compiles. The layers share their graphs."""
        blocks = list(self.blocks)[: max(self.out_indices) + 1]
        if self.out_type == "cls_token" and not self.gathered_cores:
            # Uncompiled, the last layer skips the patches, which saves more than compiling would.
            blocks.pop()
        return [(block, "forward") for block in blocks]

    def get_inference_settings(self) -> Hashable:
        """Return the attributes that a caller may change between passes, as a CUDA graph's key."""
        output_format = (self.out_type, self.output_cls_token, self.channels_last)
        outputs = (tuple(self.out_indices), *output_format)
        return self.active_cores, self.window, self.fast_forms, self.form, outputs

    def train(self, mode: bool = True) -> VECANetwork:
        """Set the training mode, but keep the frozen modules in eval mode."""
        frozen_modules = self._list_frozen_modules()
        if self in frozen_modules:
            return super().train(False)
        super().train(mode)
        for module in frozen_modules:
            module.eval()
        return self

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """Return a parameter's depth and the number of depths, for layer-wise decay."""
        return compute_layer_depth(param_name, prefix, self.num_layers, ("patch_embed", "cores"))

    @property
    def variant(self) -> str:
        """A description of the type of network, for logs and reports."""
        return describe_variant(self.get_options())

    def get_options(self) -> dict[str, Any]:
        """Return the options that define the weights and their training, as built-in types."""
        return dict(
            arch=asdict(self.arch),
            max_cores=self.max_cores,
            train_cores=dict(budgets=self.budget.budgets, weights=self.budget.weights),
            patch_size=self.patch_size,
            in_channels=self.in_channels,
            projection_dims=self.output_proj and self.output_proj.out_features,
            patch_norm=isinstance(self.patch_embed.norm, nn.LayerNorm),
            still_periods=list(self.rope.still_periods),
            coord_shift=self.coord_shift,
            coord_rescale=self.coord_rescale,
            window=self.window,
            **{name: getattr(self, name) for name in EXTENSION_OPTIONS},
        )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        head_layout = state_dict.get(f"{prefix}head_layout")
        if head_layout is not None:
            self._check_stored_options(head_layout.tolist(), read_norm_eps(state_dict, prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_stored_options(self, head_layout: list[int], norm_eps: float) -> None:
        if head_layout != self._head_layout:
            raise WeightsError(
                f"These weights were trained with (num_heads, *still_periods) = {head_layout}, "
                f"but the model has {self._head_layout}. Build it with the weights' values."
            )
        if norm_eps != self.norm_eps:
            raise WeightsError(
                f"These weights were trained with norm_eps={norm_eps}, but the model has "
                f"{self.norm_eps}. Build it with the weights' value."
            )


def describe_variant(options: Mapping[str, Any]) -> str:
    """Describe the type of network that `options` build."""
    extension_note = "(mmveca's addition, not the paper's network)"
    if options.get("gathered_cores"):
        window = options.get("window", DEFAULT_WINDOW)
        if not window:
            return f"gathered core tokens and no window {extension_note}"
        return f"gathered core tokens and a window of {window} x {window} patches {extension_note}"
    if options.get("local_kernel"):
        return f"learned core tokens and a local filter {extension_note}"
    return "learned core tokens (the paper's network)"


def read_norm_eps(state_dict: Mapping[str, Tensor], prefix: str = "") -> float:
    """Return the LayerNorm epsilon that the weights in `state_dict` were trained with."""
    bits = state_dict.get(f"{prefix}norm_eps_bits")
    if bits is None:
        return NORM_EPS
    return bits.view(torch.float64).item()


def check_option_names(names: Iterable[str], extra_names: Sequence[str] = ()) -> None:
    """Raise `OptionError` for a name that is neither a network's option nor in `extra_names`."""
    valid_names = [*inspect.signature(VECANetwork).parameters, *extra_names]
    for name in names:
        if name not in valid_names:
            raise OptionError(
                f"VECA has no option {name!r}.{suggest_close_match(name, valid_names)} Its options "
                f"are {', '.join(valid_names)}. If this one came from a base config's backbone, "
                "add _delete_=True to the backbone dict."
            )


def compute_layer_depth(
    param_name: str, prefix: str, num_layers: int, stem_names: Sequence[str]
) -> tuple[int, int]:
    """Return a parameter's depth and the number of depths.

    The depth is 0 in the stem, n + 1 in `blocks.n`, and `num_layers + 1` everywhere else.
    """
    depth_count = num_layers + 2
    if param_name.startswith(prefix):
        module_name, _, remainder = param_name.removeprefix(prefix).partition(".")
        if module_name in stem_names:
            return 0, depth_count
        if module_name == "blocks":
            return int(remainder.partition(".")[0]) + 1, depth_count
    return depth_count - 1, depth_count


def parse_layer_indices(
    option_name: str, indices: int | Sequence[int], num_layers: int
) -> tuple[int, ...]:
    """Validate the `indices` of the option `option_name`, and make them non-negative."""
    values = list(indices) if isinstance(indices, list | tuple | range) else [indices]
    if not values:
        raise OptionError(f"{option_name} is empty. Name at least one layer, such as -1.")
    name = f"With {num_layers} layers, each of {option_name}"
    return tuple(
        validate_integer(name, value, -num_layers, num_layers - 1) % num_layers for value in values
    )
