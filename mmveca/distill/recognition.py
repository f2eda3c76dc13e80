"""Recognition of a ViT's file among the models in timm's registry.

Tensor shapes do not give the head count, the LayerNorm epsilon, the activation or the input
normalization. A file is recognized only if all of timm's models that it may be agree on those.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath
from typing import Any

from torch import Tensor

from mmveca.distill.frozen_vit import import_vit_library
from mmveca.distill.timm_skeletons import (
    VIT_MODULES,
    build_one_layer_skeleton,
    build_skeleton,
    iter_one_layer_skeletons,
)
from mmveca.distill.timm_vit import (
    TIMM_ROPE_OPTIONS,
    check_timm_class,
    check_timm_layers,
    is_dinov3,
)
from mmveca.distill.vit_file import ViTFile, format_option_advice
from mmveca.distill.vit_weights import group_tensors, make_unsupported_error
from mmveca.errors import OptionError, format_truncated_list, suggest_close_match

Shapes = dict[str, tuple[int, ...]]
LATER_LAYER_KEY = re.compile(r"blocks\.[1-9]")
QKV_BIAS_KEY = re.compile(r".*\.(qkv\.bias|[qv]_bias)")
HEAD_COUNT = "head count"


@dataclass(frozen=True)
class Candidate:
    """One of timm's models, which a file may hold.

    Attributes:
        name: timm's name, `ARCHITECTURE.TAG`.
        skeleton: The architecture with one layer, on the meta device.
        config: timm's `PretrainedCfg`.
        num_heads: The file's head count if it is this model, or None if that is still unknown.
        is_named: Whether the user or the file names this model, so that its licence applies.
    """

    name: str
    skeleton: Any
    config: Any
    num_heads: int | None
    is_named: bool = False

    @property
    def properties(self) -> dict[str, object]:
        """What changes the features and leaves no trace in the tensors' shapes."""
        block = self.skeleton.blocks[0]
        rope = getattr(self.skeleton, "rope", None)
        activation = getattr(getattr(block, "mlp", None), "act", None)
        return {
            HEAD_COUNT: self.num_heads,
            "LayerNorm epsilon": _find_attribute(block, "eps"),
            "activation": type(activation).__name__,
            "mean": tuple(self.config.mean),
            "std": tuple(self.config.std),
            "pooling": "token" if is_dinov3(self.skeleton) else self.skeleton.global_pool,
            "layer class": type(block).__name__,
            "RoPE": rope and {name: getattr(rope, name, None) for name in TIMM_ROPE_OPTIONS},
        }

    def check_supported(self, location: str) -> None:
        """Raise `OptionError` if VECA cannot represent this model, whose file is at `location`."""
        check_timm_class(self.skeleton, location)
        check_timm_layers(self.skeleton, location)

    @property
    def is_supported(self) -> bool:
        try:
            self.check_supported(self.name)
        except OptionError:
            return False
        return True


def recognize_file(file: ViTFile, model_name: str | None, num_heads: int | None) -> Candidate:
    """Return the model that `file` holds, or raise `OptionError` with the options that decide.

    Args:
        model_name: The user's choice among timm's names, with or without its tag.
        num_heads: The user's head count.
    """
    if num_heads and file.num_heads and num_heads != file.num_heads:
        raise OptionError(
            f"{file.location} has {file.num_heads} heads, not {num_heads}. Omit num_heads."
        )
    if model_name:
        candidates = _list_requested_candidates(file, model_name.removeprefix("timm/"))
    else:
        candidates = _list_exact_candidates(file) or _list_resized_candidates(file)
        candidates = _select_named_candidates(file, candidates) or candidates
    if not candidates:
        group_tensors(file.state, file.location)  # This names the tensors that VECA cannot hold.
        raise make_unsupported_error(
            file.location,
            "its keys fit none of timm's ViTs. If tensors are missing, `mmveca convert --model "
            "TIMM_NAME` lists them",
        )
    candidates = [
        replace(
            candidate,
            num_heads=num_heads or file.num_heads or candidate.num_heads,
            config=replace(candidate.config, **file.training_normalization),
        )
        for candidate in candidates
    ]
    candidates.sort(key=lambda candidate: not candidate.is_supported)
    chosen = candidates[0]
    chosen.check_supported(file.location)
    differing_properties = [
        name
        for name, value in chosen.properties.items()
        if any(candidate.properties[name] != value for candidate in candidates)
    ]
    if differing_properties or chosen.num_heads is None:
        raise OptionError(_describe_choices(file, candidates, differing_properties))
    licenses = {candidate.config.license for candidate in candidates}
    # Fine-tuned weights have the same shapes as their base model, and may have another licence.
    if len(licenses) > 1 or not (chosen.is_named and chosen.config.has_weights):
        return replace(chosen, config=replace(chosen.config, license=None))
    return chosen


def _list_candidates(architecture: str, skeleton: Any, has_same_heads: bool) -> list[Candidate]:
    """Return a candidate for each pretrained tag of `architecture`."""
    num_heads = _find_attribute(skeleton.blocks[0], "num_heads") if has_same_heads else None
    configs = import_vit_library("timm").models.get_arch_pretrained_cfgs(architecture)
    return [Candidate(name, skeleton, config, num_heads) for name, config in configs.items()]


def _list_requested_candidates(file: ViTFile, model_name: str) -> list[Candidate]:
    """Return the models that `model_name` means. Their sizes may differ from the file's."""
    timm = import_vit_library("timm")
    architecture = timm.models.get_arch_name(model_name)
    candidates = []
    if architecture in timm.list_models(module=VIT_MODULES):
        skeleton = build_one_layer_skeleton(architecture) or build_skeleton(architecture)
        candidates = _list_candidates(architecture, skeleton, skeleton.embed_dim == file.width)
    candidates = [
        replace(candidate, is_named=True)
        for candidate in candidates
        if model_name in (candidate.name, architecture)
    ]
    if not candidates:
        known_names = timm.list_models(module=VIT_MODULES, include_tags=True)
        raise OptionError(
            f"model={model_name} is not the name of a ViT in timm."
            f"{suggest_close_match(model_name, known_names)}"
        )
    return candidates


def _list_exact_candidates(file: ViTFile) -> list[Candidate]:
    """Return the models with the shapes of `file`, apart from the image size and the classifier."""
    shapes = _get_comparable_shapes(file.state, file.position_side**2)
    candidates = []
    for architecture, skeleton in iter_one_layer_skeletons(file.patch_size):
        if _get_skeleton_shapes(skeleton) != shapes:
            continue
        # Some of timm's ViTs with RoPE differ from its DeiT III only in the name of LayerScale.
        is_eva_with_positions = file.position_side and hasattr(skeleton.blocks[0], "gamma_1")
        if is_eva_with_positions and file.has_module_layer_scale:
            continue
        if len(build_skeleton(architecture).blocks) == file.depth:
            candidates += _list_candidates(architecture, skeleton, has_same_heads=True)
    return sorted(candidates, key=lambda candidate: not candidate.config.has_weights)


def _list_resized_candidates(file: ViTFile) -> list[Candidate]:
    """Return the pretrained models that have the keys of `file` at other sizes, closest first."""
    shapes = _get_comparable_shapes(file.state, file.position_side**2)
    candidates = []
    for architecture, skeleton in iter_one_layer_skeletons():
        if _get_structure(_get_skeleton_shapes(skeleton)) == _get_structure(shapes):
            candidates += _list_candidates(architecture, skeleton, has_same_heads=False)

    def measure_distance(candidate: Candidate) -> tuple[int, int]:
        difference = _get_skeleton_shapes(candidate.skeleton).items() ^ shapes.items()
        has_other_patches = candidate.skeleton.patch_embed.patch_size[0] != file.patch_size
        return len(difference) + has_other_patches, abs(candidate.skeleton.embed_dim - file.width)

    return sorted(
        (item for item in candidates if item.config.has_weights and item.is_supported),
        key=measure_distance,
    )


def _select_named_candidates(file: ViTFile, candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the candidates that the file's name, or the training script's record, identifies."""
    file_name = PurePath(file.location).name.lower()
    selected = []
    for candidate in candidates:
        architecture, _, tag = candidate.name.partition(".")
        published_path = PurePath(candidate.config.url or "")
        # JAX's files are never read, and have generic names such as `ViT-B_16.npz`.
        published_stem = "" if published_path.suffix == ".npz" else published_path.stem
        # timm records no URL for DINOv3, whose files are named `..._pretrain_TAG-HASH.pth`.
        markers = [published_stem, tag and candidate.name, f"_pretrain_{tag}-"]
        is_in_file_name = any(marker and marker.lower() in file_name for marker in markers)
        if is_in_file_name or file.training_name in (candidate.name, architecture):
            selected.append(replace(candidate, is_named=True))
    return selected


def _get_comparable_shapes(state: Mapping[str, Tensor], patch_count: int) -> Shapes:
    """Return the shapes in the stem and the first layer, under keys that timm's classes share."""
    shapes = {}
    for key, tensor in state.items():
        if not LATER_LAYER_KEY.match(key):
            shared_key = re.sub(r"gamma_(\d)", r"ls\1.gamma", key).replace("fc_norm", "norm")
            shapes[shared_key] = tuple(tensor.shape)
    if "pos_embed" in shapes:  # Count only the tokens before the patches.
        shapes["pos_embed"] = (shapes["pos_embed"][1] - patch_count,)
    return shapes


@cache
def _get_skeleton_shapes(skeleton: Any) -> Shapes:
    return _get_comparable_shapes(skeleton.state_dict(), skeleton.patch_embed.num_patches)


def _get_structure(shapes: Shapes) -> tuple[set[str], bool]:
    """Return the keys apart from the optional biases, and whether `fc1` includes a gate."""
    up_shape = shapes.get("blocks.0.mlp.fc1.weight", ())
    down_shape = shapes.get("blocks.0.mlp.fc2.weight", ())
    keys = {key for key in shapes if not QKV_BIAS_KEY.fullmatch(key)}
    return keys, up_shape != down_shape[::-1]


def _find_attribute(block: Any, name: str) -> Any:
    """Return the attribute `name` of the first module in `block` that has it, or None."""
    return next((getattr(part, name) for part in block.modules() if hasattr(part, name)), None)


def format_properties(candidate: Candidate, names: Iterable[str]) -> str:
    """Return the values of the properties `names` of `candidate`, for a message."""
    return ", ".join(f"{name} {candidate.properties[name]}" for name in names)


def _describe_choices(
    file: ViTFile, candidates: Sequence[Candidate], differing_properties: Sequence[str]
) -> str:
    """Return the message that lists `candidates`, and the options that choose among them."""
    lines = []
    options = {}
    if differing_properties:
        lines.append(
            f"The keys of {file.location} fit several of timm's models, which compute different "
            "features. Name the one that it was trained as or fine-tuned from:"
        )
        # One name stands for each family, such as the first of the tags that start with `augreg`.
        groups: dict[str, dict[str, str]] = {}
        for candidate in candidates:
            family = re.sub(r"[\d_].*", "", candidate.name.partition(".")[2])
            description = format_properties(candidate, differing_properties)
            if not candidate.is_supported:
                description = "not convertible"
            groups.setdefault(description, {}).setdefault(family, candidate.name)
        for description, group in groups.items():
            lines.append(f"  {description}: {format_truncated_list(list(group.values()), 6)}")
        options["model"] = "NAME"
    if candidates[0].num_heads is None:
        lines.append(
            f"{file.location} does not store its {HEAD_COUNT}, and its sizes (width {file.width}, "
            f"{file.depth} layers) are not those of timm's model. Give the count as N."
        )
        options["num_heads"] = "N"
    return "\n".join([*lines, format_option_advice(options)])
