"""Helpers that copy a stored detection case, and build its dataset and evaluator as a run does."""

import io
import json
import shutil
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from uuid import uuid4

import torch
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, METRICS, DefaultScope
from support import STORED_FILES, read_json, run_command

import mmveca

CASES = STORED_FILES / "cases" / "detection"
TINY_DETECTOR = CASES / "tiny_detector.py"
TRAIN_FILE = Path("data/annotations/instances_train2017.json")
VAL_FILE = Path("data/annotations/instances_val2017.json")


def run_logged(*arguments):
    """Run a command that has no runner, and return its log."""
    log = io.StringIO()
    with redirect_stdout(log):
        MMLogger.get_instance(uuid4().hex)  # a new logger binds to the current stdout
    run_command(*arguments)
    return log.getvalue()


def read_histogram_rows(*arguments):
    """Run `check_data`, and return `[class name, count]` for each class that occurs in a split."""
    lines = run_command("check_data", *arguments).splitlines()
    return [line.split()[:2] for line in lines if "#" in line]


def copy_case(name):
    return shutil.copytree(CASES / name, Path("data"))


@contextmanager
def edit_json(path):
    """Yield a JSON file's content, and write it back after the block."""
    content = read_json(path)
    yield content
    Path(path).write_text(json.dumps(content))


def resolve_config(options=None, config=TINY_DETECTOR, data_root="data"):
    cfg = mmveca.load_config(config, options, data_root=data_root, pretrained="none")
    return mmveca.resolve(cfg)


def build_dataset(cfg, split):
    with DefaultScope.overwrite_default_scope("mmdet"):
        return DATASETS.build(cfg[f"{split}_dataloader"].dataset)


def get_samples(dataset):
    return [dataset.get_data_info(index) for index in range(len(dataset))]


def count_objects(cfg, split="train"):
    return [len(sample["instances"]) for sample in get_samples(build_dataset(cfg, split))]


def score_ground_truth(cfg, extra_label=None, samples=None):
    """Score the validation boxes as if they were predictions.

    Args:
        extra_label: If set, each box is also predicted with this label.
        samples: Samples whose boxes are predicted instead of the validation set's.
    """
    dataset = build_dataset(cfg, "val")
    with DefaultScope.overwrite_default_scope("mmdet"):
        metric = METRICS.build({**cfg.val_evaluator, "metric": "bbox"})
    metric.dataset_meta = dataset.metainfo
    for sample in samples or get_samples(dataset):
        boxes = [instance["bbox"] for instance in sample["instances"]]
        labels = [instance["bbox_label"] for instance in sample["instances"]]
        if extra_label is not None:
            labels += [extra_label] * len(boxes)
            boxes *= 2
        instances = dict(
            bboxes=torch.tensor(boxes).view(-1, 4).float(),
            labels=torch.tensor(labels).long(),
            scores=torch.ones(len(labels)),
        )
        image_shape = (sample["height"], sample["width"])
        metric.process({}, [dict(sample, pred_instances=instances, ori_shape=image_shape)])
    return metric.evaluate(len(dataset))
