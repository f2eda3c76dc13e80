"""The validation and test loops, which add bf16, test-time augmentation and batch merging."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from mmengine.evaluator import Evaluator
from mmengine.hooks.hook import DATA_BATCH
from mmengine.registry import LOOPS
from mmengine.runner import Runner, TestLoop, ValLoop, autocast
from mmengine.runner.loops import _update_losses
from mmengine.structures import BaseDataElement

from mmveca.devices import check_bf16
from mmveca.heartbeat import announce_stage, update_stage
from mmveca.inference.tiling import is_batch_full
from mmveca.tasks import get_task
from mmveca.wrappers import unwrap_model


class _EvaluationLoopMixin:
    """The behavior that `VECAValLoop` and `VECATestLoop` add to mmengine's loops.

    Args:
        bf16: Run the model under bf16 autocast.
        tta: Wrap the model in the config's `tta_model`.
    """

    split: str
    runner: Runner
    evaluator: Evaluator
    fp16: bool
    dataloader: Any

    def __init__(
        self, *args: object, bf16: bool = False, tta: bool = False, **options: object
    ) -> None:
        super().__init__(*args, **options)
        model = unwrap_model(self.runner.model)
        cfg = self.runner.cfg
        self.bf16 = bf16
        self.device = next(model.parameters()).device
        if bf16:
            check_bf16(self.device)
        self.step = get_task(cfg).select_step(model, cfg, f"{self.split}_step", tta=tta)
        self._queued_batches: dict[int, DATA_BATCH] = {}  # by their index in the loader

    def run(self) -> dict[str, float]:
        with announce_stage("Evaluating"):
            return super().run()  # type: ignore[misc]

    def predict(self, data_batch: DATA_BATCH) -> list[BaseDataElement]:
        """Return the model's outputs for one batch, in the loop's precision."""
        if self.bf16:
            precision = torch.autocast(self.device.type, torch.bfloat16)
        else:
            precision = autocast(enabled=self.fp16)
        with precision, _disable_cudnn_benchmark():
            return self.step.run(data_batch)

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: DATA_BATCH) -> None:
        """Evaluate a batch, or queue it until there are enough images to fill the device."""
        update_stage(f"Evaluating batch {idx + 1} of {len(self.dataloader)}")
        self.runner.call_hook(f"before_{self.split}_iter", batch_idx=idx, data_batch=data_batch)
        if not self.step.accepts_mixed_sizes:
            outputs = self._predict_batches(_split_mixed_sizes(data_batch))
            self._process_outputs(idx, data_batch, outputs)
            return

        if idx == 0:
            self._queued_batches.clear()  # An interrupted pass may have left some.
        self._queued_batches[idx] = data_batch
        merged_batch = _merge_batches(list(self._queued_batches.values()))
        is_last = idx + 1 >= len(self.dataloader)
        if not is_last and not is_batch_full(merged_batch["inputs"], self.device):
            return
        remaining_outputs = iter(self._predict_batches([merged_batch]))
        for index, batch in self._queued_batches.items():
            outputs = list(islice(remaining_outputs, len(batch["inputs"])))
            self._process_outputs(index, batch, outputs)
        self._queued_batches.clear()

    def _predict_batches(self, batches: list[DATA_BATCH]) -> list[BaseDataElement]:
        """Return the outputs of all `batches`, and record any losses that come with them."""
        losses = getattr(self, f"{self.split}_loss")
        outputs = []
        for batch in batches:
            batch_outputs, _ = _update_losses(self.predict(batch), losses)
            outputs.extend(batch_outputs)
        return outputs

    def _process_outputs(
        self, index: int, batch: DATA_BATCH, outputs: list[BaseDataElement]
    ) -> None:
        self.evaluator.process(data_samples=outputs, data_batch=batch)
        self.runner.call_hook(
            f"after_{self.split}_iter", batch_idx=index, data_batch=batch, outputs=outputs
        )


@LOOPS.register_module()
class VECAValLoop(_EvaluationLoopMixin, ValLoop):
    """A replacement for `ValLoop`, with the further options `bf16` and `tta`."""

    split = "val"


@LOOPS.register_module()
class VECATestLoop(_EvaluationLoopMixin, TestLoop):
    """A replacement for `TestLoop`, with the further options `bf16` and `tta`."""

    split = "test"


@contextmanager
def _disable_cudnn_benchmark() -> Iterator[None]:
    """Disable `cudnn.benchmark`, which would time every convolution again for each input shape."""
    was_enabled = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def _merge_batches(batches: list[DATA_BATCH]) -> DATA_BATCH:
    merged_batch: dict[str, list[Any]] = {key: [] for key in batches[0]}
    for batch in batches:
        for key, values in merged_batch.items():
            values.extend(batch[key])
    return merged_batch


def _split_mixed_sizes(batch: DATA_BATCH) -> list[DATA_BATCH]:
    """Return `[batch]`, or one batch per image if their sizes differ: padding changes scores."""
    if not isinstance(batch, dict) or "data_samples" not in batch:
        return [batch]
    inputs = batch.get("inputs")
    if not isinstance(inputs, list | tuple) or not inputs:
        return [batch]
    # With test-time augmentation, each value of the batch holds one list of images per view.
    has_views = isinstance(inputs[0], list | tuple)
    views = inputs if has_views else [inputs]
    if all(map(_has_single_shape, views)):
        return [batch]

    single_batches = []
    for index in range(len(views[0])):
        single_batch = {}
        for key, values in batch.items():
            if has_views:
                single_batch[key] = [view[index : index + 1] for view in values]
            else:
                single_batch[key] = values[index : index + 1]
        single_batches.append(single_batch)
    return single_batches


def _has_single_shape(images: Sequence[Any]) -> bool:
    return len({getattr(image, "shape", None) for image in images}) == 1
