"""Traversal of a config, which is a tree of dicts and lists, and accessors for its usual parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mmveca.errors import TOOLBOX_EXTRAS, import_optional

if TYPE_CHECKING:
    from mmengine.config import Config, ConfigDict
    from mmengine.registry import Registry

SPLITS = ("train", "val", "test")
Options = Mapping[str, Any]  # a config, or any dict within one
Pipeline = Sequence[Any]  # transform configs, or transforms that are already built
InitConfig = Options | Sequence[Options] | None  # a module's `init_cfg`
Sample = dict[str, Any]  # the input and output of a transform
KeyPath = tuple[str, ...]  # a dotted key of `--cfg-options`, split at its dots


def get_type_name(node: object) -> str:
    """Return the unscoped name of a dict's `type`, which may be a string or a class.

    The result is empty if `node` is not a dict, or has no `type`.
    """
    if not isinstance(node, Mapping):
        return ""
    node_type = node.get("type", "")
    return str(getattr(node_type, "__name__", node_type)).rpartition(".")[2]


def iter_nested_dicts(value: object) -> Iterator[ConfigDict]:
    """Yield every dict in `value`, including `value` itself, in pre-order."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from iter_nested_dicts(item)


def walk_config(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and the value of every node in `value`, in pre-order.

    A list that contains no dict is a leaf. Each key path starts with `key_path`.
    """
    yield key_path, value
    if _is_leaf(value):
        return
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield from walk_config(child, (*key_path, str(key)))


def _is_leaf(value: object) -> bool:
    return next(iter_nested_dicts(value), None) is None


def get_nested_value(tree: Any, key_path: KeyPath) -> Any:
    """Return the value at `key_path`, or None if there is none."""
    node = tree
    for key in key_path:
        if isinstance(node, list | tuple) and key.isdecimal() and int(key) < len(node):
            node = node[int(key)]
        elif hasattr(node, "get"):
            node = node.get(key)
        else:
            return None
    return node


def flatten_config(tree: object) -> dict[KeyPath, Any]:
    """Return the leaves of `tree` by key path, converted with `to_comparable`."""
    return {
        key_path: to_comparable(value)
        for key_path, value in walk_config(tree)
        if _is_leaf(value) and key_path[-1] not in ("_scope_", "_delete_")
    }


def to_comparable(value: object) -> object:
    """Convert `value` to built-in types, so that equal tuples, lists and arrays compare equal."""
    if isinstance(value, Mapping):
        return {key: to_comparable(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [to_comparable(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    return str(value)


def get_registered_class(node: object, registry: Registry, cfg: Config) -> type:
    """Return the class that a dict's `type` names in the scope of `cfg`, or `object` if none."""
    if not isinstance(node, Mapping):
        return object
    node_type = node.get("type")
    if isinstance(node_type, str):
        scope = cfg.get("default_scope")
        if scope in TOOLBOX_EXTRAS:  # mmengine would suppress the toolbox's ImportError.
            import_optional(f"{scope}.registry", "This config", extra=TOOLBOX_EXTRAS[scope])
        with registry.switch_scope_and_registry(scope) as scoped_registry:
            node_type = scoped_registry.get(node_type)
    if isinstance(node_type, type):
        return node_type
    return object


def list_leaf_datasets(dataset: ConfigDict) -> list[ConfigDict]:
    """Return the configs of the datasets inside a wrapper, or `[dataset]` if it is not one."""
    if dataset.get("datasets"):
        return [leaf for child in dataset["datasets"] for leaf in list_leaf_datasets(child)]
    if "dataset" in dataset:
        return list_leaf_datasets(dataset["dataset"])
    return [dataset]


def list_datasets(cfg: Config, split: str) -> list[ConfigDict]:
    """Return the configs of a split's datasets, from inside any wrappers."""
    loader = cfg.get(f"{split}_dataloader")
    if not isinstance(loader, dict):
        return []
    return list_leaf_datasets(loader["dataset"])


def list_non_loading_transforms(dataset: ConfigDict) -> list[ConfigDict]:
    """Return the transforms of a dataset's pipeline that apply to an image in memory."""
    pipeline = dataset.get("pipeline", ())
    return [transform for transform in pipeline if "Load" not in get_type_name(transform)]


def get_model_config(cfg: Config) -> ConfigDict:
    """Return `cfg.model`, or an empty dict if a runner was given an already built model."""
    model = cfg.get("model")
    return model if isinstance(model, dict) else {}


def get_backbone_config(cfg: Config) -> ConfigDict:
    """Return the backbone's config, from inside any wrapper such as mmpretrain's `LoRAModel`."""
    backbone = get_model_config(cfg).get("backbone") or {}
    while isinstance(backbone.get("module"), dict):
        backbone = backbone["module"]
    return backbone


def get_backbone_key_path(cfg: Config) -> KeyPath:
    """Return the key path of `get_backbone_config(cfg)`."""
    backbone = get_backbone_config(cfg)
    nodes = walk_config(cfg.model, ("model",))
    return next(key_path for key_path, node in nodes if node is backbone)


def uses_bf16(cfg: Config) -> bool:
    return get_type_name(cfg.get("optim_wrapper")) == "Bfloat16OptimWrapper"
