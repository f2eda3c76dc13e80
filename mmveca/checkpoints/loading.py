"""Strict loading of a backbone's weights, or of a whole model's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmveca.checkpoints.class_layers import copy_class_outputs, split_class_axis
from mmveca.checkpoints.layouts import (
    PATCH_KERNEL_KEY,
    StoredBackbone,
    get_state_dict,
    needs_conversion,
)
from mmveca.checkpoints.publishing import convert_pretrained_vit
from mmveca.checkpoints.reading import (
    Checkpoint,
    get_mmveca_metadata,
    get_trained_classes,
    read_checkpoint,
)
from mmveca.checkpoints.saving import Backbone
from mmveca.checkpoints.sources import find_checkpoint_file
from mmveca.config_tree import Options, get_nested_value
from mmveca.console import get_logger
from mmveca.distill.conversion import release_converted_vit
from mmveca.distill.pretrained_vit import is_pretrained_vit
from mmveca.errors import OptionError, WeightsError, format_truncated_list
from mmveca.nn import Arch, VECANetwork
from mmveca.nn.network import EXTENSION_OPTIONS, check_option_names, describe_variant
from mmveca.paths import StrPath
from mmveca.weight_files.source import add_source_options, parse_source

# The options that must be equal in a checkpoint and in the network that loads it.
WEIGHT_DEPENDENT_OPTIONS = (
    "patch_size",
    "in_channels",
    "patch_norm",
    "still_periods",
    *EXTENSION_OPTIONS,
)
# In a converted ViT, higher learning rates than these destroy the pretrained features.
MAX_FIRST_BLOCK_LR = 1e-5
MAX_BACKBONE_LR = 1e-4


def compute_converted_backbone_lr(layer_decay_rate: float, num_layers: int) -> float:
    """Return the highest `backbone_lr` that is safe for a converted ViT under this layer decay."""
    first_block_factor = layer_decay_rate**num_layers
    if MAX_BACKBONE_LR * first_block_factor <= MAX_FIRST_BLOCK_LR:
        return MAX_BACKBONE_LR
    return float(f"{MAX_FIRST_BLOCK_LR / first_block_factor:.2g}")


def read_weights(source: StrPath, *, num_heads: int | None = None) -> Checkpoint:
    """Read a checkpoint, or convert the pretrained ViT that `source` names or holds into one.

    `num_heads` is the head count of a ViT in a single file, and is otherwise ignored.
    """
    path = find_checkpoint_file(source)
    if path or not is_pretrained_vit(source):
        checkpoint = read_checkpoint(path or source)
        if not needs_conversion(checkpoint):
            return checkpoint
        del checkpoint  # Converting reads the file again, unless its result is cached.
    if parse_source(source).is_file:
        source = add_source_options(source, num_heads=num_heads)
    return convert_pretrained_vit(source)


def is_weights_available(source: StrPath) -> bool:
    """Return whether `source` is a URL, a model's name, or a path that holds weights."""
    if parse_source(source).is_file or is_pretrained_vit(source):
        return True
    return find_checkpoint_file(source) is not None


def read_converted_options(source: StrPath) -> Options | None:
    """Return the network options that a pretrained ViT or a converted file determines.

    Return None if `source` is the paper's network or is missing. Loading reports a missing file.
    """
    if not is_weights_available(source):
        return None
    stored = StoredBackbone.from_checkpoint(read_weights(source), str(source))
    if not stored.is_converted:
        return None
    return stored.infer_inherited_options()


def load_backbone(path: StrPath, *, num_heads: int | None = None, **options: Any) -> Backbone:
    """Load the backbone in a checkpoint, in eval mode. This needs no OpenMMLab package.

    Args:
        path: The authors' file, a state dict, a safetensors file, a checkpoint of any task, a work
            directory, the directory or Hub name of a model that `save_pretrained` wrote, or a
            pretrained ViT's name, directory or file, which is converted.
        num_heads: Required only if the file does not store it and has no published architecture.
        **options: Options of `VECANetwork`, such as `out_indices`. The sizes come from the file.
    """
    check_option_names(options)  # Converting a ViT is slow, so a misspelled option fails first.
    checkpoint = read_weights(path, num_heads=num_heads)
    return build_backbone(checkpoint, str(path), num_heads=num_heads, **options)


def build_backbone(
    checkpoint: Checkpoint, source: str, *, num_heads: int | None = None, **options: Any
) -> Backbone:
    """Build what `load_backbone` returns, from a `checkpoint` that was read from `source`."""
    stored = StoredBackbone.from_checkpoint(checkpoint, source)
    file_options = stored.infer_options(num_heads)
    file_num_heads = file_options["arch"]["num_heads"]
    if num_heads not in (None, file_num_heads):
        raise OptionError(f"{source} has {file_num_heads} heads, not {num_heads}. Omit num_heads.")
    check_option_names(file_options)
    network = Backbone(**{**file_options, **options})
    _load_stored_backbone(network, stored)
    if network.source_model and "steps" in stored.source_model:  # for `save_pretrained`
        network.source_model["steps"] = stored.source_model["steps"]
    network.reading = get_nested_value(checkpoint, ("meta", "dataset_meta", "reading"))
    return network.eval()


def load_pretrained(
    network: VECANetwork, path: StrPath, rgb_channels: Sequence[int] | None = None
) -> None:
    """Load the backbone in `path` into `network`, or raise `WeightsError` if they differ.

    With `rgb_channels`, an RGB patch embedding is adapted by `adapt_kernel_to_bands`.
    """
    stored = StoredBackbone.from_checkpoint(read_weights(path), str(path))
    kernel = stored.state.get(PATCH_KERNEL_KEY)
    if rgb_channels is not None and kernel is not None and kernel.shape[1:2] == (3,):
        stored.state[PATCH_KERNEL_KEY] = adapt_kernel_to_bands(
            kernel, network.in_channels, list(rgb_channels)
        )
    _load_stored_backbone(network, stored)


def adapt_kernel_to_bands(kernel: Tensor, in_channels: int, rgb_channels: list[int]) -> Tensor:
    """Convert an RGB convolution kernel `[D, 3, K, K]` to `[D, in_channels, K, K]`.

    `rgb_channels` are the 0-based channels that receive the red, green and blue weights, and the
    others are zero. If it is empty, the sum of the weights is divided equally among all channels.
    """
    if not rgb_channels:
        get_logger().info(
            f"No band is named red, green or blue, so each of the {in_channels} starts from an "
            "equal share of the pretrained kernels' sum. To name them, set rgb_bands."
        )
        return kernel.sum(dim=1, keepdim=True).repeat(1, in_channels, 1, 1) / in_channels
    get_logger().info(
        f"The pretrained red, green and blue kernels go to input channels {rgb_channels} of "
        f"{in_channels}, counted from 0. The kernels of any other channel start at zero."
    )
    zeros = kernel.new_zeros(len(kernel), in_channels, *kernel.shape[2:])
    return zeros.index_add(1, torch.tensor(rgb_channels), kernel)


def check_compatibility(network: VECANetwork, stored: StoredBackbone) -> None:
    """Raise `WeightsError` unless `stored` has the variant and the sizes of `network`."""
    source = stored.source
    model_options = network.get_options()
    file_options = stored.infer_options(network.arch.num_heads)
    if file_options["gathered_cores"] != network.gathered_cores:
        raise WeightsError(
            f"{source} holds a network with {describe_variant(file_options)}, and the model has "
            f"{network.variant}. Remove the backbone's gathered_cores, so that the file sets it."
        )
    if file_options["arch"] != model_options["arch"]:
        raise WeightsError(
            f"{source} holds weights of another architecture, {Arch(**file_options['arch'])}; the "
            f"model is {network.arch}. Use a config and weights with the same arch."
        )
    if not network.gathered_cores and file_options["max_cores"] != network.max_cores:
        hint = " (veca_b_c256_in1k.py trains them)" if network.max_cores == 256 else ""
        raise WeightsError(
            f"{source} has {file_options['max_cores']} core tokens, and the model has "
            f"max_cores={network.max_cores}. Use weights with {network.max_cores} core tokens"
            f"{hint}, or set max_cores={file_options['max_cores']}."
        )
    for name in WEIGHT_DEPENDENT_OPTIONS:
        if name in file_options and file_options[name] != model_options[name]:
            raise WeightsError(
                f"{source} has {name}={file_options[name]}, and the model has "
                f"{name}={model_options[name]}. Set the backbone's {name} to the file's, or set "
                "auto_size=True, or use other weights."
            )


def list_state_mismatches(
    expected: Mapping[str, Tensor],
    actual: Mapping[str, Tensor],
    format_key: Callable[[str], str] = str,
) -> list[str]:
    """Describe each tensor of `actual` that is missing, unexpected or of the wrong shape."""
    return list(_find_mismatches(expected, actual, format_key).values())


def _find_mismatches(
    expected: Mapping[str, Tensor],
    actual: Mapping[str, Tensor],
    format_key: Callable[[str], str] = str,
) -> dict[str, str]:
    """Return the descriptions of `list_state_mismatches` by state-dict key."""
    mismatches = {}
    for key, tensor in expected.items():
        if key not in actual:
            mismatches[key] = f"{format_key(key)} is missing"
        elif actual[key].shape != tensor.shape:
            shape = list(actual[key].shape)
            mismatches[key] = f"{format_key(key)} is {shape}, not {list(tensor.shape)}"
    for key in actual:
        if key not in expected:
            mismatches[key] = f"{format_key(key)} is unexpected"
    return mismatches


def _load_stored_backbone(network: VECANetwork, stored: StoredBackbone) -> None:
    check_compatibility(network, stored)
    state = dict(stored.state)
    expected = dict(network.state_dict())
    # `check_compatibility` has compared the head layout, which the authors' files do not store.
    state.pop("head_layout", None)
    del expected["head_layout"]
    projection_keys = [key for key in state if key.startswith("output_proj.")]
    skips_projection = bool(projection_keys) and network.output_proj is None
    if skips_projection:
        for key in projection_keys:
            del state[key]

    problems = list_state_mismatches(expected, state, stored.get_stored_key)
    for key, tensor in state.items():
        if not tensor.isfinite().all():
            problems.append(f"{stored.get_stored_key(key)} is not finite")
    if problems:
        raise WeightsError(
            f"{stored.source} does not fit the backbone: "
            f"{format_truncated_list(problems, 8, '; ')}. Use a complete checkpoint of this model."
        )
    network.load_state_dict({**state, "head_layout": network.head_layout})
    release_converted_vit()
    network.source_model = _select_attribution(stored.source_model)

    message = f"Loaded {len(state)} backbone tensors from {stored.source}."
    if skips_projection:
        message += " Its output_proj is only for distillation, and was skipped."
    if network.source_model:
        name = network.source_model["name"]
        message += f" They come from {name}, whose licence applies to them."
    get_logger().info(message)
    if stored.source_model.get("steps") == 0 and not network.gathered_cores:
        get_logger().warning(f"{stored.source} is untrained: it was converted with --max-iters 0.")


def _select_attribution(source_model: Options | None) -> dict[str, str]:
    """Return the `name` and `license` in a checkpoint's `teacher`, which training passes on."""
    if not source_model or not source_model.get("name"):
        return {}
    return {key: str(source_model[key]) for key in ("name", "license") if source_model.get(key)}


def match_classes(
    model: nn.Module, checkpoint: Checkpoint, source: str, classes: list[str]
) -> None:
    """Reorder the per-class weights in `checkpoint` by name, to fine-tune `model` on `classes`.

    A class that the checkpoint lacks gets the initial weights of `model`.
    """
    # mmpretrain's EMAHook would load this, with the old classes. `state_dict` has the average.
    checkpoint.pop("ema_state_dict", None)
    trained_classes = get_trained_classes(checkpoint)
    shared_classes = [name for name in classes if name in trained_classes]
    if not shared_classes:
        return
    state = _get_unwrapped_state_dict(checkpoint)
    matched_state = {}
    for key, initial_tensor in model.state_dict().items():
        if key not in state:
            continue
        if trained_classes == classes and state[key].shape == initial_tensor.shape:
            continue
        source_outputs = split_class_axis(model, key, state[key])
        target_outputs = split_class_axis(model, key, initial_tensor)
        if source_outputs is None or target_outputs is None:
            continue
        tensor = copy_class_outputs(source_outputs, target_outputs, trained_classes, classes)
        if tensor is not None:
            matched_state[key] = tensor
    if matched_state:
        checkpoint["state_dict"] = {**state, **matched_state}
        new_classes = [name for name in classes if name not in shared_classes]
        get_logger().info(
            f"Classes kept from {source}: {format_truncated_list(shared_classes)}. "
            f"New classes: {format_truncated_list(new_classes) or 'none'}."
        )


def build_state_dict(
    model: nn.Module, checkpoint: Checkpoint, source: str, *, allow_new_heads: bool = False
) -> dict[str, Tensor]:
    """Return a complete state dict for `model` from `checkpoint`, or raise `WeightsError`.

    With `allow_new_heads`, tensors outside the backbone may be missing or differ in shape, as
    when fine-tuning on other classes. Those keep the model's values, and a warning names them.
    """
    model_state = model.state_dict()
    file_state = _get_unwrapped_state_dict(checkpoint)
    if not any(key in model_state for key in file_state):
        raise WeightsError(
            f"{source} holds no weights of a whole {type(model).__name__}. If it is a pretrained "
            "backbone, train a model from it first: train.py CONFIG --pretrained FILE."
        )
    source_model = get_mmveca_metadata(checkpoint).get("teacher")
    for module in model.modules():  # An adapter may wrap the backbone.
        if isinstance(module, VECANetwork):
            module.source_model = _select_attribution(source_model)
    backbone = getattr(model, "backbone", None)
    if isinstance(backbone, VECANetwork):
        stored = StoredBackbone.from_checkpoint(checkpoint, source)
        check_compatibility(backbone, stored)
        if not (allow_new_heads or backbone.gathered_cores):
            _warn_of_untrained_core_count(backbone, stored)

    mismatches = _find_mismatches(model_state, file_state)
    errors = [
        description
        for key, description in mismatches.items()
        if not allow_new_heads or key.startswith("backbone.")
    ]
    if errors:
        raise WeightsError(
            f"{source} does not fit the model: {format_truncated_list(errors, 6, '; ')}. Use the "
            "config that it was trained with, which is in the run's work directory."
        )
    if mismatches:
        descriptions = format_truncated_list(list(mismatches.values()), 20, "; ")
        get_logger().warning(f"Not taken from {source}: {descriptions}.")
    loaded_state = {key: tensor for key, tensor in file_state.items() if key not in mismatches}
    get_logger().info(f"Loaded {len(loaded_state)} tensors from {source}.")
    model_state.update(loaded_state)
    release_converted_vit()
    return model_state


def _warn_of_untrained_core_count(backbone: VECANetwork, stored: StoredBackbone) -> None:
    min_count = min(stored.stored_options.get("train_cores", {}).get("budgets", [1]))
    if backbone.active_cores < min_count:
        get_logger().warning(
            f"active_cores={backbone.active_cores} is below the smallest core count that "
            f"{stored.source} was trained at, {min_count}. Expect a lower score."
        )


def _get_unwrapped_state_dict(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the state dict without the `module.` prefix of `DistributedDataParallel`."""
    state = get_state_dict(checkpoint)
    return {key.removeprefix("module."): tensor for key, tensor in state.items()}
