"""A hook with which tests record a run's steps and inject faults."""

import json
import os
import signal
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class Recorder(Hook):
    """A hook that appends each step's images, learning rate and core count to `steps-RANK.jsonl`.

    Args:
        terminate_at: The step, counted from 1, before which this process gets SIGTERM.
        terminate_in_val: Send SIGTERM after a validation batch.
        nan_at_step: The step before which a weight is set to NaN.
    """

    def __init__(self, terminate_at=None, terminate_in_val=False, nan_at_step=None):
        self.terminate_at = terminate_at
        self.terminate_in_val = terminate_in_val
        self.nan_at_step = nan_at_step

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.learning_rate = runner.optim_wrapper.optimizer.param_groups[0]["lr"]
        if runner.iter + 1 == self.terminate_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if runner.iter + 1 == self.nan_at_step:
            runner.backbone.final_norm.weight.data.fill_(torch.nan)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        images = [sample.img_path for sample in data_batch["data_samples"]]
        step = dict(images=images, lr=self.learning_rate, cores=runner.backbone.budget.last_drawn)
        with Path(runner.work_dir, f"steps-{runner.rank}.jsonl").open("a") as file:
            print(json.dumps(step), file=file)

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if self.terminate_in_val:
            os.kill(os.getpid(), signal.SIGTERM)

    def after_train(self, runner):
        torch.save(runner.model.state_dict(), Path(runner.work_dir, f"weights-{runner.rank}.pt"))


def read_recorded_steps(work_dir, rank=0):
    lines = Path(work_dir, f"steps-{rank}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
