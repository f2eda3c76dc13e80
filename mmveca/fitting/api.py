"""The Python function `mmveca.fit`."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm.auto import tqdm

from mmveca import console
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.job import FitJob
from mmveca.paths import StrPath
from mmveca.predict.predictor import Predictor


def fit(
    data_root: StrPath,
    minutes: float | None = None,
    *,
    work_dir: StrPath | None = None,
    **flags: Any,
) -> Predictor:
    """Train a model on a directory of labelled images.

    Args:
        minutes: The time limit of the whole call. The default is 10 on a CPU, and 30 on a GPU.
        **flags: The command's other flags, such as `task="boxes"` or `fold=(2, 5)`. `options`
            is a dict of what it takes as `--cfg-options`.

    Returns:
        A predictor of the trained model, whose `scores` are those of the last validation.
    """
    job = FitJob(FitFlags(os.fspath(data_root), work_dir, minutes, **flags))
    with _preserve_random_state():
        with console.filter_console():
            job.run([ProgressBarHook()])
        predictor = Predictor(job.directory.model_path, device=job.flags.device)
    predictor.scores = job.scores
    return predictor


class ProgressBarHook(Hook):
    """Shows the progress of training in a terminal or a notebook."""

    def before_train(self, runner: Runner) -> None:
        self.bar = tqdm(desc="Training", total=runner.max_iters, initial=runner.iter, unit="step")

    def after_train_iter(self, runner: Runner, *_args: object, **_kwargs: object) -> None:
        self.bar.total = runner.max_iters  # `TimeBudgetHook` may have changed it.
        self.bar.update()

    def after_train(self, runner: Runner) -> None:
        self.bar.close()


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, which the runner seeds."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    # torch seeds every GPU, even for a run on the CPU.
    gpu_indices = range(torch.cuda.device_count())
    try:
        with torch.random.fork_rng(gpu_indices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
