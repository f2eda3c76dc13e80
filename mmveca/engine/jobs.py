"""The entry points for training and testing from a loaded config, which the commands share."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS

from mmveca.config.flags import Flags
from mmveca.config.resolver import resolve
from mmveca.config_tree import get_registered_class
from mmveca.console import get_logger
from mmveca.engine import distributed
from mmveca.engine.runner import VECARunner
from mmveca.errors import OptionError
from mmveca.paths import StrPath

TRAINING_REQUIREMENTS = ("train", "val", "weights")


def build_runner(cfg: Config) -> VECARunner:
    """Build a runner of the config's `runner_type`, which defaults to `VECARunner`."""
    cfg = resolve(cfg)
    runner_class: Any = get_registered_class(dict(type=cfg.runner_type), RUNNERS, cfg)
    if runner_class is object:
        raise OptionError(
            f"No runner is registered as {cfg.runner_type!r}. Add its module to custom_imports, or "
            "correct runner_type."
        )
    if issubclass(runner_class, VECARunner):
        return runner_class.from_cfg(cfg)

    distributed.set_up_process(cfg.get("launcher", "none"), cfg.get("env_cfg", {}))
    if isinstance(cfg.get("resume"), str):  # mmengine expects the path in `load_from`.
        cfg.load_from = cfg.resume
        cfg.resume = True
    runner = runner_class.from_cfg(cfg)
    get_logger().warning(
        f"{runner_class.__name__} does not derive from VECARunner, so this run has none of its "
        "checks, strict loading, atomic checkpoints or exact resuming."
    )
    return runner


def train(cfg: Config, flags: Flags | None = None, hooks: Sequence[Hook] = ()) -> VECARunner:
    """Resolve `cfg` with `flags`, train with the additional `hooks`, and return the runner."""
    flags = replace(flags or Flags(), required_inputs=TRAINING_REQUIREMENTS)
    runner = build_runner(resolve(cfg, flags))
    runner.register_custom_hooks(hooks)
    runner.train()
    return runner


def prepare_test(cfg: Config, checkpoint: StrPath, *, flags: Flags | None = None) -> VECARunner:
    """Return a runner whose `test()` evaluates `checkpoint`. The file is read only once."""
    if flags is not None and flags.checkpoint == checkpoint:
        flags = copy.copy(flags)  # Unlike `replace`, this keeps the cached checkpoint content.
    else:
        flags = replace(flags or Flags(), checkpoint=checkpoint)
    flags.required_inputs = ["test"]
    runner = build_runner(resolve(cfg, flags))
    runner.checkpoint_cache = {str(checkpoint): flags.checkpoint_content or {}}
    return runner
