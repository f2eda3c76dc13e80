"""Training runs on generated data that converge in under a minute, unless training is broken."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from support import (
    MICRO_ARCH,
    read_json,
    run_command,
    save_image,
    write_segmentation_dataset,
    write_small_config,
)

from mmveca.data.sets import synthetic

TRIANGLE_COLORS = {"red": (220, 50, 40), "green": (40, 190, 70), "blue": (50, 70, 230)}
IMAGE_SIZE = 64
# These are the stock types, which the resolver replaces as in a user's config.
MINIMAL_TRANSFORMS = ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")
COMMON_OPTIONS = {
    "model.backbone.patch_size": 8,
    "model.backbone.max_cores": 8,
    "model.backbone.drop_path_rate": 0.0,
    "optim_wrapper.optimizer.lr": 4e-3,
    "optim_wrapper.paramwise_cfg.layer_decay_rate": 1.0,
    "val_cfg": None,
    "val_dataloader": None,
    "val_evaluator": None,
}
SEGMENTOR_OPTIONS = {
    "model.backbone.patch_size": 4,
    "model.neck.rescales": [2, 1, 0.5, 0.25],
    "model.decode_head.channels": 16,
    "model.auxiliary_head": None,
    "train_dataloader.batch_size": 4,
    "optim_wrapper.optimizer.lr": 2e-2,
}


class ConvergenceResult(NamedTuple):
    """A trained model, its test scores, and the minimum of each score that shows convergence."""

    config: Path
    checkpoint: Path
    scores: dict
    min_scores: dict

    def assert_converged(self):
        for name, min_score in self.min_scores.items():
            assert self.scores[name] >= min_score, f"{name} is below {min_score}: {self.scores}"


def draw_triangles(seed, color_names):
    """Return an image of up to two triangles on gray noise, and their COCO annotations.

    A triangle points up or down at random, so its mask cannot be inferred from its box.
    """
    rng = random.Random(str(seed))
    noise_rng = np.random.default_rng(rng.getrandbits(32))
    noise = noise_rng.integers(100, 140, (IMAGE_SIZE, IMAGE_SIZE, 3))
    image = Image.fromarray(noise.astype(np.uint8))
    half_width = IMAGE_SIZE // 2
    annotations = []
    for name, x_offset in zip(color_names, rng.sample((0, half_width), 2), strict=False):
        width = rng.randint(20, 28)
        height = rng.randint(20, 30)
        x = x_offset + rng.randint(0, half_width - width)
        y = rng.randint(0, IMAGE_SIZE - height)
        base_y, apex_y = rng.sample((y, y + height), 2)
        corners = [x, base_y, x + width, base_y, x + width / 2, apex_y]
        ImageDraw.Draw(image).polygon(corners, fill=TRIANGLE_COLORS[name])
        annotations.append(dict(bbox=[x, y, width, height], segmentation=[corners]))
    return image, annotations


def write_triangle_dataset(root):
    """Write a COCO dataset whose classes are the triangles' colors."""
    names = list(TRIANGLE_COLORS)
    categories = [dict(id=label, name=name) for label, name in enumerate(names)]
    for split, count in (("train2017", 96), ("val2017", 12)):
        images = []
        annotations = []
        for index in range(count):
            labels = random.Random(index).sample(range(len(names)), 2)
            image, triangles = draw_triangles((split, index), [names[label] for label in labels])
            file_name = f"{index}.png"
            save_image(image, root / split / file_name)
            images.append(dict(id=index, file_name=file_name, width=IMAGE_SIZE, height=IMAGE_SIZE))
            for label, triangle in zip(labels, triangles, strict=True):
                annotations.append(dict(triangle, image_id=index, category_id=label))
        (root / "annotations").mkdir(exist_ok=True)
        content = dict(images=images, annotations=annotations, categories=categories)
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return root


def write_depth_dataset(root):
    """Write NYU's layout. A region's color determines its depth, and the left edge has none."""
    rng = np.random.default_rng(0)
    colors = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)])
    for split, count in (("train", 24), ("test", 6)):
        for index in range(count):
            color_indices = rng.integers(0, 3, (2, 2)).repeat(32, 0).repeat(32, 1)
            image = colors[color_indices] + rng.integers(0, 30, (64, 64, 3))
            millimeters = np.take([1500, 3000, 6000], color_indices) * (np.arange(64) > 3)
            stem = f"study_{index}"  # NYUDataset reads the room type from the name.
            save_image(image.astype(np.uint8), root / "images" / split / f"{stem}.jpg")
            save_image(millimeters.astype(np.uint16), root / "annotations" / split / f"{stem}.png")
    return root


def train_and_score(config_name, directory, data_root, step_count, flags, options):
    """Train and test a small version of a config. Return its path, checkpoint and scores."""
    config = write_small_config(config_name, directory, data_root, **{**COMMON_OPTIONS, **options})
    run_command("train", config, "--max-iters", step_count, *flags)
    checkpoint = directory / "run" / f"iter_{step_count}.pth"
    scores_path = directory / "scores.json"
    run_command("test", config, checkpoint, "--out", scores_path, *flags)
    return config, checkpoint, read_json(scores_path)


def train_upernet(directory, *flags):
    """Train on the synthetic landscapes. Predicting one class everywhere scores under 10 mIoU."""
    data_root = write_segmentation_dataset(directory / "data", ("train", "val"), (48, 8))
    options = {
        **SEGMENTOR_OPTIONS,
        "plot": True,
        "class_names": list(synthetic.CLASS_COLORS),
        "train_dataloader.dataset.pipeline": [dict(type=name) for name in MINIMAL_TRANSFORMS],
        "train_dataloader.dataset.reduce_zero_label": True,
        "test_dataloader.dataset.reduce_zero_label": True,
    }
    run = train_and_score("upernet_veca_b_custom", directory, data_root, 80, flags, options)
    return ConvergenceResult(*run, {"mIoU": 45})


def train_mask2former(directory, *flags):
    """Train on the same images as `train_upernet`."""
    data_root = write_segmentation_dataset(directory / "data", ("training", "validation"), (48, 8))
    options = {
        "class_names": list(synthetic.CLASS_COLORS),
        "model.backbone.patch_size": 4,
        "model.neck.rescales": [2, 1, 0.5, 0.25],
        "train_dataloader.batch_size": 4,
        "train_dataloader.dataset.pipeline": [dict(type=name) for name in MINIMAL_TRANSFORMS],
        "optim_wrapper.optimizer.lr": 1e-2,
        "optim_wrapper.paramwise_cfg.backbone_lr": 1e-2,
    }
    for split in ("train", "test"):
        options[f"{split}_dataloader.dataset.type"] = "CheckedSegDataset"
        options[f"{split}_dataloader.dataset.reduce_zero_label"] = True
    run = train_and_score("mask2former_veca_b_ade20k", directory, data_root, 120, flags, options)
    return ConvergenceResult(*run, {"mIoU": 45})


def train_mask_rcnn(directory, *flags):
    """Train on triangles. With misaligned RoIs, their class and direction could only be guessed."""
    options = {
        "model.backbone.arch": dict(MICRO_ARCH, num_layers=1),
        "model.neck.in_channels": 32,
        "model.neck.scales": (1,),
        "model.neck.num_outs": 1,
        "model.neck.out_channels": 16,
        "model.rpn_head.in_channels": 16,
        "model.rpn_head.feat_channels": 16,
        "model.rpn_head.anchor_generator": dict(strides=[8], scales=[3], ratios=[1.0]),
        "model.roi_head.bbox_head.in_channels": 16,
        "model.roi_head.bbox_head.fc_out_channels": 64,
        "model.roi_head.mask_head.in_channels": 16,
        "model.roi_head.mask_head.conv_out_channels": 16,
        "model.train_cfg.rpn.sampler.num": 32,
        "model.train_cfg.rpn_proposal": dict(nms_pre=32, max_per_img=16),
        "model.train_cfg.rcnn.sampler.num": 16,
        "model.test_cfg.rpn": dict(nms_pre=32, max_per_img=16),
        "train_dataloader.batch_size": 4,
    }
    for branch in ("bbox", "mask"):
        extractor = dict(out_channels=16, featmap_strides=[8], roi_layer=dict(sampling_ratio=1))
        options[f"model.roi_head.{branch}_roi_extractor"] = extractor
    data_root = write_triangle_dataset(directory / "data")
    run = train_and_score("mask_rcnn_veca_t_overfit", directory, data_root, 150, flags, options)
    return ConvergenceResult(*run, {"coco/bbox_mAP": 0.4, "coco/segm_mAP": 0.35})


def train_classifier(directory, *flags):
    """Train on the triangles' colors. Guessing scores 33%."""
    data_root = directory / "data"
    for split, count in (("train", 16), ("val", 10)):
        for name in TRIANGLE_COLORS:
            for index in range(count):
                image, _ = draw_triangles((split, name, index), [name, name])
                save_image(image, data_root / split / name / f"{index}.png")
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackInputs")]
    options = {
        "train_dataloader.dataset.pipeline": pipeline,
        "test_dataloader.dataset.pipeline": pipeline,
        "train_dataloader.batch_size": 8,
        "model.train_cfg": None,  # This disables Mixup.
    }
    run = train_and_score("veca_b_custom", directory, data_root, 60, flags, options)
    return ConvergenceResult(*run, {"accuracy/top1": 85})


def train_depth_estimator(directory, *flags):
    """Train on three depths. Predicting the best constant scores a `d1` of one third."""
    options = {
        "model.backbone.frozen_stages": -1,
        "model.decode_head.bins": 16,
        "train_dataloader.batch_size": 4,
        "test_evaluator.crop_type": None,
    }
    data_root = write_depth_dataset(directory / "data")
    run = train_and_score("linear_veca_b_nyu", directory, data_root, 160, flags, options)
    return ConvergenceResult(*run, {"d1": 0.7})


CONVERGENCE_RUNS = {
    "segmentation": train_upernet,
    "detection": train_mask_rcnn,
    "classification": train_classifier,
    "queries": train_mask2former,
    "depth": train_depth_estimator,
}
