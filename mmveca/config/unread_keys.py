"""Detection of config keys that no code reads, such as `model.test_cfg.rcnn.max_per_image`.

Most dicts become keyword arguments, and their constructors reject an unknown one. The others are
read key by key and have no schema, so a key counts as read if the source that receives it names it.
"""

from __future__ import annotations

import ast
import difflib
import inspect
import re
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from mmengine import registry
from mmengine.config import Config

from mmveca.config.data_root import APPLIED_ROOT_KEY
from mmveca.config.plans import PLAN_KEYS, RECORD_KEYS, TASK_KEY
from mmveca.config_tree import (
    KeyPath,
    get_nested_value,
    get_registered_class,
    iter_nested_dicts,
    walk_config,
)
from mmveca.console import warn_once
from mmveca.data.pixels.reading_options import READING_KEYS
from mmveca.errors import OptionError, suggest_close_match

# The top-level keys that mmengine or mmveca reads. Any other key is a variable of its file.
RUNTIME_KEYS = (
    *(f"{split}_{part}" for split in ("train", "val", "test") for part in ("dataloader", "cfg")),
    *READING_KEYS,
    "activation_checkpointing",
    "auto_scale_lr",
    "auto_size",
    "auto_workers",
    "check_data",
    "class_names",
    "compile",
    "cuda_graphs",
    "custom_hooks",
    "data_preprocessor",
    "data_root",
    "default_hooks",
    "default_scope",
    "efficient_conv_bn_eval",
    "env_cfg",
    "experiment_name",
    "find_unused_parameters",
    "load_from",
    "log_level",
    "log_processor",
    "min_validations",
    "model",
    "model_wrapper_cfg",
    "native",
    "optim_wrapper",
    "param_scheduler",
    "randomness",
    "recipe",
    "reduce_zero_label",
    "probe_cores",
    "resume",
    "runner_type",
    "sync_bn",
    "test_evaluator",
    "tta_model",
    "tta_pipeline",
    "val_evaluator",
    "visualizer",
    "work_dir",
)
# The dotted keys of the dicts that are read key by key.
MODEL_SETTINGS_PATTERN = re.compile(r"model\.(.*\.)?(train|test)_cfg(\..*)?")
RUN_SETTINGS_PATTERN = re.compile(
    r"env_cfg|recipe|auto_scale_lr|optim_wrapper\.paramwise_cfg(\.custom_keys\..+)?|.*\.data_prefix"
)
REGISTRY_NAMES = ("MODELS", "TASK_UTILS", "METRICS", "DATASETS", "TRANSFORMS", "HOOKS")
# A key with this difflib similarity to another key of its dict is a likely misspelling.
MIN_MISSPELLING_SIMILARITY = 0.7


def warn_of_unused_variables(cfg: Config, path: Path) -> None:
    """Warn of each top-level variable that the child config or plan `path` sets and never uses.

    A base's variable is substituted when the base is parsed, so a child cannot override it.
    """
    text = path.read_text("utf-8-sig")
    words = re.findall(r"\w+", text)
    if "_base_" not in words and TASK_KEY not in words:
        return
    read_keys = {*RUNTIME_KEYS, *RECORD_KEYS, APPLIED_ROOT_KEY}
    read_keys.update(("_base_", "custom_imports", "launcher"))
    if TASK_KEY in words:
        read_keys.update(PLAN_KEYS)
    if "type" in (cfg.get("data_preprocessor") or ()) and "data_preprocessor" in cfg.model:
        read_keys.remove("data_preprocessor")  # The model's own preprocessor shadows it.
    for name in re.findall(r"^(\w+) *=", text, re.MULTILINE):
        if name not in read_keys and words.count(name) == 1 and cfg.get(name) is not None:
            warn_once(
                f"The config sets {name}, which has no effect: nothing reads that key, and the "
                f"file does not use it.{suggest_close_match(name, read_keys)}"
            )


def check_keys_are_read(cfg: Config, key_paths: Iterable[KeyPath]) -> None:
    """Raise `OptionError` for the first of the nested `key_paths` that nothing reads."""
    for key_path in key_paths:
        advice = _explain_unread_key(cfg, key_path[:-1], key_path[-1])
        if advice is not None:
            raise OptionError(f"{'.'.join(key_path)} would have no effect. {advice}")


def find_likely_misspellings(cfg: Config) -> list[KeyPath]:
    """Return the key paths that resemble another key of a dict that is read key by key."""
    key_paths = []
    for node_path, node in walk_config(cfg._cfg_dict):
        if not isinstance(node, dict) or "type" in node or not _is_settings_path(node_path):
            continue
        for key in node:
            other_keys = node.keys() - {key}
            if difflib.get_close_matches(key, other_keys, cutoff=MIN_MISSPELLING_SIMILARITY):
                key_paths.append((*node_path, key))
    return key_paths


def _is_settings_path(key_path: KeyPath) -> bool:
    key = ".".join(key_path)
    return bool(MODEL_SETTINGS_PATTERN.fullmatch(key) or RUN_SETTINGS_PATTERN.fullmatch(key))


def _explain_unread_key(cfg: Config, parent_path: KeyPath, key: str) -> str | None:
    """Return the advice for an unread `key`, and None if it is read or that cannot be known."""
    parent = get_nested_value(cfg, parent_path)
    if not isinstance(parent, dict) or key.startswith("_") or key == "type":
        return None
    parent_name = ".".join(parent_path)
    if "type" in parent:
        classes = _find_classes(cfg, [parent])
        is_read = not any(map(_discards_keywords, classes)) or key in _collect_names(classes)
    elif parent_name == "default_hooks":
        is_read = not parent[key] or "type" in parent[key]
    elif MODEL_SETTINGS_PATTERN.fullmatch(parent_name):
        for sibling_key in parent:
            if get_nested_value(parent, (sibling_key, key)) is not None:
                return f"Give the full path, such as {parent_name}.{sibling_key}.{key}."
        is_read = key in _collect_names(_find_classes(cfg, iter_nested_dicts(cfg.model)))
    elif RUN_SETTINGS_PATTERN.fullmatch(parent_name):
        is_read = key in _collect_run_names(cfg, parent_path[0])
    else:
        return None
    if is_read:
        return None
    suggestion = suggest_close_match(key, parent.keys() - {key})
    return f"Nothing reads {key!r} in {parent_name}.{suggestion} Correct the key, or remove it."


def _collect_run_names(cfg: Config, section: str) -> set[str]:
    """Return the names in mmveca, in mmengine's runner, and in the classes of `cfg[section]`."""
    from mmengine.optim import DefaultOptimWrapperConstructor
    from mmengine.runner import Runner

    runner = dict(type=cfg.get("runner_type"))
    constructor = dict(type=get_nested_value(cfg, ("optim_wrapper", "constructor")))
    classes = [
        Runner,
        DefaultOptimWrapperConstructor,
        get_registered_class(runner, registry.RUNNERS, cfg),
        *get_registered_class(constructor, registry.OPTIM_WRAPPER_CONSTRUCTORS, cfg).__mro__,
        *_find_classes(cfg, iter_nested_dicts(cfg[section])),
    ]
    names = _collect_names(classes)
    for source_path in Path(__file__).parents[1].rglob("*.py"):
        names |= _read_names(source_path)
    return names


def _find_classes(cfg: Config, nodes: Iterable[Any]) -> set[type]:
    """Return the classes that the types of `nodes` name, with their base classes."""
    classes: set[type] = set()
    for node in nodes:
        for registry_name in REGISTRY_NAMES:
            node_class = get_registered_class(node, getattr(registry, registry_name), cfg)
            if node_class is not object:
                classes.update(node_class.__mro__)
                break
    return classes


def _collect_names(classes: Iterable[type]) -> set[str]:
    """Return the names in the files of `classes`, and of the functions that those files import."""
    definitions: set[Any] = set(classes)
    for module in set(map(inspect.getmodule, definitions)):
        definitions.update(
            function for _, function in inspect.getmembers(module, inspect.isfunction)
        )
    names: set[str] = set()
    for definition in definitions:
        with suppress(TypeError, OSError):  # It is built in, or was not defined in a file.
            names |= _read_names(Path(inspect.getfile(definition)))
    return names


@cache
def _read_names(source_path: Path) -> set[str]:
    """Return the attributes, one-word strings, parameters and keywords in a source file."""
    source = source_path.read_text("utf-8")
    return set(re.findall(r"""(?<=[."'])\w+|\w+(?=[:=])""", source))


def _discards_keywords(cls: type) -> bool:
    """Return whether the class's own `__init__` takes `**kwargs` and never uses them."""
    try:
        source = textwrap.dedent(inspect.getsource(vars(cls)["__init__"]))
        function: Any = ast.parse(source).body[0]
    except (KeyError, TypeError, OSError, SyntaxError):
        return False
    used_names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    return function.args.kwarg is not None and function.args.kwarg.arg not in used_names
