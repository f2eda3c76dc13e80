"""Finding the largest training batch that fits in a device's memory."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object
from mmengine.model import BaseModel
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

from mmveca.config_tree import uses_bf16
from mmveca.console import get_logger
from mmveca.engine.probes import add_probes
from mmveca.errors import OptionError
from mmveca.nn import VECANetwork
from mmveca.predict.model_builder import build_model
from mmveca.profiling import get_free_bytes, measure_peak_bytes
from mmveca.wrappers import get_backbone, list_training_batch_norms

# The rest is headroom for fragmentation, larger images and a trained detector's positive RoIs.
USABLE_MEMORY_FRACTION = 0.75
TRIAL_MEMORY_FRACTION = 0.9  # for the upper bound of a batch that has not been measured yet
# Copies of the trainable weights that a step adds: Adam's two moments, DDP's buckets and an EMA.
EXTRA_WEIGHT_COPIES = 4
INSPECTED_SAMPLE_COUNT = 64


def find_max_batch_size(cfg: Config, device: torch.device, world_size: int) -> int:
    """Return the largest batch size that fits on `device` and divides its share of the recipe's.

    It measures training passes of the resolved config `cfg` with random weights. In a process
    group, every rank must call it, and all get the same result.
    """
    candidates = _list_candidates(cfg, world_size)
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        batch_size = _search_batch_size(cfg, device, world_size, candidates)
    gc.collect()
    torch.cuda.empty_cache()
    get_logger().info(
        f"The batch size on each device is {batch_size}, of at most {candidates[-1]}."
    )
    return batch_size


def _list_candidates(cfg: Config, world_size: int) -> list[int]:
    """Return the batch sizes from which accumulation reaches the recipe's, in ascending order."""
    recipe_batch_size = cfg.get("recipe", {}).get("batch_size")
    if recipe_batch_size is None:
        raise OptionError(
            "--batch-size auto needs the batch size that the config was written for. Put "
            "recipe = dict(batch_size=N) in the config, or give --batch-size N."
        )
    pass_count = cfg.optim_wrapper.get("accumulative_counts", 1)
    max_batch_size, remainder = divmod(recipe_batch_size, world_size * pass_count)
    if remainder:
        raise OptionError(
            f"--batch-size auto cannot divide recipe.batch_size={recipe_batch_size} among "
            f"{world_size} device(s) and {pass_count} accumulated pass(es). Give --batch-size N."
        )
    return [size for size in range(1, max_batch_size + 1) if max_batch_size % size == 0]


def _search_batch_size(
    cfg: Config, device: torch.device, world_size: int, candidates: Sequence[int]
) -> int:
    """Measure the candidates in ascending order, and return the last that fits.

    The measured memory per image includes a share of the fixed costs, so it gives an upper bound
    for a larger batch. No batch is tried whose bound exceeds the free memory.
    """
    model = _build_worst_case_model(cfg).to(device).train()
    if list_training_batch_norms(model):  # BatchNorm cannot train on one image.
        candidates = candidates[1:] or candidates
    free_bytes = _get_bytes_for_activations(model, device, world_size)
    if len(candidates) == 1 or free_bytes is None:  # unknown on a CPU outside Linux
        return candidates[0]
    # Some losses reduce across ranks, so all ranks must run the same passes.
    free_bytes = min(all_gather_object(free_bytes))

    build_batch = _make_batch_builder(cfg)
    batch_size = candidates[0]
    bytes_per_image = 0.0
    for size in candidates:
        if size * bytes_per_image > TRIAL_MEMORY_FRACTION * free_bytes:
            break
        peak_bytes = _measure_pass(model, build_batch(size), device, uses_bf16(cfg))
        if peak_bytes is None:
            break
        peak_bytes = max(all_gather_object(peak_bytes))
        if peak_bytes > USABLE_MEMORY_FRACTION * free_bytes:
            break
        batch_size = size
        bytes_per_image = peak_bytes / size
        if candidates[-1] * bytes_per_image <= USABLE_MEMORY_FRACTION * free_bytes:
            return candidates[-1]
    return batch_size


def _build_worst_case_model(cfg: Config) -> BaseModel:
    """Build the model that trains, with the largest core count and image size that it samples."""
    cfg = copy.deepcopy(cfg)
    size_phases = cfg.model.get("size_phases")
    if size_phases:
        max_size = max(size for phase in size_phases for size in phase["sizes"])
        cfg.model.size_phases = [dict(until=1.0, sizes=[max_size], weights=[1])]
    model = build_model(cfg)
    if cfg.get("probe_cores"):
        add_probes(model, cfg.probe_cores)
    backbone = get_backbone(model)
    if isinstance(backbone, VECANetwork):
        budget = backbone.budget
        budget.weights = [float(count == max(budget.budgets)) for count in budget.budgets]
    return model


def _get_bytes_for_activations(
    model: BaseModel, device: torch.device, world_size: int
) -> int | None:
    """Allocate the gradients, and return the free memory less the optimizer's future state."""
    weight_bytes = 0
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
            weight_bytes += parameter.nbytes
    free_bytes = get_free_bytes(device)
    if free_bytes is None:
        return None
    if device.type == "cpu":
        free_bytes //= world_size  # the ranks share the host's memory
    return free_bytes - EXTRA_WEIGHT_COPIES * weight_bytes


def _make_batch_builder(cfg: Config) -> Callable[[int], object]:
    """Return a function that builds a batch of any size, padded to the worst-case size."""
    keys = ("dataset", "sampler", "batch_sampler", "collate_fn")
    loader_cfg = {key: cfg.train_dataloader[key] for key in keys if key in cfg.train_dataloader}
    loader = Runner.build_dataloader(dict(loader_cfg, batch_size=INSPECTED_SAMPLE_COUNT), seed=0)
    # The batch sampler may group images by orientation, which limits the padding.
    samples = [loader.dataset[index] for index in next(iter(loader.batch_sampler))]
    tallest = max(samples, key=lambda sample: sample["inputs"].shape[-2])
    widest = max(samples, key=lambda sample: sample["inputs"].shape[-1])

    def build_batch(batch_size: int) -> object:
        batch = islice(cycle([tallest, widest]), batch_size)
        return loader.collate_fn([copy.deepcopy(sample) for sample in batch])

    return build_batch


def _measure_pass(
    model: BaseModel, batch: object, device: torch.device, is_bf16: bool
) -> int | None:
    """Return the peak bytes of one forward and backward pass."""

    def run_pass() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
            losses = model._run_forward(model.data_preprocessor(batch, True), mode="loss")
        total_loss, _ = model.parse_losses(losses)
        total_loss.backward()

    return measure_peak_bytes(run_pass, device)
