"""The overlay images of a test, and the list of the files that a test must not overwrite."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.hooks.hook import DATA_BATCH
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmveca.config_tree import iter_nested_dicts
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.files import check_output_path, protect_inputs, write_atomically
from mmveca.paths import StrPath
from mmveca.predict.predictor import Predictor


def list_test_files(runner: Runner) -> Iterator[str]:
    """Yield the paths of the images, labels and annotation files that a test reads."""
    dataset = runner.test_dataloader.dataset
    for index in range(len(dataset)):
        for key, value in dataset.get_data_info(index).items():
            if key.endswith("_path") and value:
                yield split_page_suffix(str(value))[0]
    for part in iter_nested_dicts([runner.cfg.test_dataloader, runner.cfg.test_evaluator]):
        if isinstance(part.get("ann_file"), str):
            yield os.path.join(part.get("data_root") or "", part["ann_file"])


@HOOKS.register_module()
class SaveOverlays(Hook):
    """A hook that saves each test image's overlay as a PNG in the directory `folder`."""

    def __init__(self, folder: StrPath = "overlays") -> None:
        self.output_directory = Path(folder)

    def before_test(self, runner: Runner) -> None:
        self.predictor = Predictor.from_runner(runner)
        dataset = runner.test_dataloader.dataset
        image_paths = {
            os.path.abspath(dataset.get_data_info(index)["img_path"])
            for index in range(len(dataset))
        }
        self.image_root = os.path.commonpath([os.path.dirname(path) for path in image_paths])
        self.stem_counts = Counter(os.path.splitext(path)[0] for path in image_paths)
        with protect_inputs(list_test_files(runner)):
            for path in image_paths:
                check_output_path(self._get_output_path(path))

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: DATA_BATCH = None, outputs: Any = None
    ) -> None:
        samples = data_batch["data_samples"]
        if isinstance(samples[0], list | tuple):  # --tta gives one list for each view
            samples = samples[0]
        for sample, output in zip(samples, outputs, strict=True):
            with write_atomically(self._get_output_path(sample.img_path)) as partial_path:
                prediction = self.predictor.build_prediction(sample.img_path, output)
                prediction.overlay().save(partial_path, "PNG")

    def after_test(self, runner: Runner) -> None:
        runner.logger.info(f"The overlays are in {self.output_directory}")

    def _get_output_path(self, image_path: str) -> Path:
        """Name an overlay after its image's stem, or its whole name if the stem is ambiguous."""
        name = os.path.abspath(image_path)
        stem, _ = os.path.splitext(name)
        if self.stem_counts[stem] == 1:
            name = stem
        return self.output_directory / f"{os.path.relpath(name, self.image_root)}.png"
