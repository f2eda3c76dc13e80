"""The core count of each forward pass: fixed in evaluation, and sampled in training."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from mmveca.errors import OptionError
from mmveca.option_checks import validate_integer

TrainCores = int | Sequence[int] | Mapping[Any, Any] | None
CORE_COUNT_STEP = 8
DEFAULT_GATHERED_CORES = 64
GATHERED_SAMPLING_WEIGHTS = {1: 1, 8: 2, 16: 2, 32: 3, 64: 4}  # by core count


def parse_train_cores(
    spec: TrainCores, max_cores: int, gathered: bool = False
) -> tuple[list[int], list[float]]:
    """Return the core counts and their sampling weights, from any form of `train_cores`."""
    counts: Any = spec
    weights: Any = None
    if spec is None:
        counts, weights = _get_default_distribution(max_cores, gathered)
    elif isinstance(spec, Mapping):
        if "budgets" not in spec or set(spec) - {"budgets", "weights"}:
            raise OptionError(
                "train_cores must be a number, a list, or dict(budgets=[...], weights=[...]); "
                f"got {dict(spec)!r}."
            )
        counts = spec["budgets"]
        weights = spec.get("weights")
    if not isinstance(counts, list | tuple | range):
        counts = [counts]
    counts = [validate_integer("Each of train_cores", count, 1, max_cores) for count in counts]
    if weights is None:
        weights = [1] * len(counts)
    if not (
        counts
        and isinstance(weights, list | tuple)
        and len(weights) == len(counts)
        and all(isinstance(weight, Real) and 0 < float(weight) < math.inf for weight in weights)
    ):
        raise OptionError(
            "train_cores needs at least one core count, and one positive weight for each; "
            f"got budgets={counts} and weights={weights!r}."
        )
    return counts, [float(weight) for weight in weights]


def _get_default_distribution(max_cores: int, gathered: bool) -> tuple[list[int], list[int]]:
    if gathered:
        counts = [count for count in GATHERED_SAMPLING_WEIGHTS if count <= max_cores]
        return counts, [GATHERED_SAMPLING_WEIGHTS[count] for count in counts]
    # For max_cores=64, these are the authors' 8, 16, ..., 64 with weights 1, 1, 2, 2, 3, 3, 4, 4.
    counts = [*range(CORE_COUNT_STEP, max_cores, CORE_COUNT_STEP), max_cores]
    return counts, [index // 2 + 1 for index in range(len(counts))]


def draw_weighted_choice(choices: Sequence[int], weights: Sequence[float], *key: object) -> int:
    """Draw one of `choices`. The result depends only on `key`, on every rank and machine."""
    return random.Random(repr(key)).choices(choices, weights)[0]


class CoreBudget:
    """The core count for evaluation, and the sampler of core counts for training.

    A training step's core count is a function of `seed` and `step`, which counts the draws.

    Attributes:
        budgets: The core counts that training samples, in proportion to `weights`.
        requested_count: The last argument of `set_active`. None stands for `default_count`.
        get_seed_and_step: A training framework's callback, which overrides `seed` and `step`.
        on_draw: A callback that receives each sampled core count.
    """

    def __init__(
        self, max_cores: int, train_cores: TrainCores, gathered: bool = False, min_cores: int = 1
    ) -> None:
        self.max_cores = max_cores
        self.min_cores = min_cores
        self.gathered = gathered
        self.default_count = min(DEFAULT_GATHERED_CORES, max_cores) if gathered else max_cores
        self.budgets, self.weights = parse_train_cores(train_cores, max_cores, gathered)
        self.seed = 0
        self.step = 0
        self.last_drawn: int | None = None
        self.get_seed_and_step: Callable[[], tuple[int, int] | None] | None = None
        self.on_draw: Callable[[int], None] | None = None
        self.requested_count: int | None = None
        self._active = _encode_as_size(self.default_count)
        self._held_count: int | None = None

    @property
    def active(self) -> int:
        """The core count outside training."""
        return self._active.shape[0]

    def set_active(self, count: int | None, *, quiet: bool = False) -> None:
        """Set the core count outside training. Unless `quiet`, warn if it is below `budgets`."""
        if count is not None:
            count = validate_integer("active_cores", count, self.min_cores, self.max_cores)
        self.requested_count = count
        if count is None:
            count = self.default_count
        if count < min(self.budgets) and not (quiet or self.gathered):
            warnings.warn(
                f"active_cores={count} is below the smallest trained core count, "
                f"{min(self.budgets)}. It runs, but expect a lower score.",
                stacklevel=3,
            )
        self._active = _encode_as_size(count)

    @contextmanager
    def hold_count(self, count: int) -> Iterator[None]:
        """Make every training pass within the block use `count`, without sampling."""
        self._held_count = count
        try:
            yield
        finally:
            self._held_count = None

    @torch._disable_dynamo  # Unlike `torch.compiler.disable`, this imports Dynamo only when called.
    def draw_count(self) -> int:
        """Draw the core count of this training step, outside any compiled graph."""
        if self._held_count is not None:
            return self._held_count
        seed_and_step = None
        if self.get_seed_and_step is not None:
            seed_and_step = self.get_seed_and_step()
        seed, step = seed_and_step or (self.seed, self.step)
        self.step += 1
        self.last_drawn = draw_weighted_choice(self.budgets, self.weights, "cores", seed, step)
        if self.on_draw is not None:
            self.on_draw(self.last_drawn)
        return self.last_drawn


def _encode_as_size(count: int) -> Tensor:
    """Store `count` as a tensor's size, since torch.compile recompiles for each value of an int."""
    return torch.empty(count, 0, device="cpu")
