"""The seed and step of the current training run, read from mmengine's message hub.

The hub works under every runner, including one whose config has no mmveca hook.
"""

from __future__ import annotations

from typing import Any

from mmengine.dist import broadcast_object_list
from mmengine.logging import MessageHub

ACCUMULATION_KEY = "accumulative_counts"  # set by VECARunner


def _get_training_hub() -> MessageHub | None:
    hub = MessageHub.get_current_instance()
    if hub.get_info("loop_stage") != "train":
        return None
    return hub


def get_seed_and_step() -> tuple[int, int] | None:
    """Return rank 0's seed and the optimizer step, or None outside a training loop."""
    hub = _get_training_hub()
    if hub is None:
        return None
    if hub.get_info("shared_seed") is None:  # With `diff_rank_seed`, the ranks' seeds differ.
        seeds: list[Any] = [hub.get_info("seed", 0)]
        broadcast_object_list(seeds)
        hub.update_info("shared_seed", int(seeds[0]), resumed=False)
    return hub.get_info("shared_seed"), hub.get_info("iter") // hub.get_info(ACCUMULATION_KEY, 1)


def get_total_steps() -> int | None:
    """Return the number of optimizer steps in the run, or None outside a training loop."""
    hub = _get_training_hub()
    if hub is None:
        return None
    return hub.get_info("max_iters") // hub.get_info(ACCUMULATION_KEY, 1)


def log_scalar(name: str, value: int) -> None:
    """Add a value to the training log. Outside a training loop, do nothing."""
    hub = _get_training_hub()
    if hub is not None:
        hub.update_scalar(f"train/{name}", value)
