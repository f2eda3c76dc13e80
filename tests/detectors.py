"""Small versions of the documented detectors, for the CPU and GPU tests."""

from pathlib import Path

from mmengine.config import Config
from support import MICRO_ARCH, REPOSITORY_ROOT, read_json, run_command, write_coco_dataset

import mmveca
from mmveca.config_tree import SPLITS, iter_nested_dicts

DETECTOR_NAMES = ["retinanet", "dino", "mask2former_veca_b_coco"]
SMALL_MODEL_OPTIONS = dict(
    num_layers=1,
    stacked_convs=1,
    feedforward_channels=16,
    num_points=4,
    num_queries=20,
    nms_pre=20,
    max_per_img=20,
    max_per_image=20,
    score_thr=0.0,
)
LOAD_LABEL_TYPES = ("LoadAnnotations", "LoadCroppedAnnotations")


def load_example_config(name, **options):
    return mmveca.load_config(REPOSITORY_ROOT / "docs" / "examples" / f"{name}.py", options)


def write_small_detector_config(cfg):
    """Write a COCO dataset and a small version of `cfg` that reads it. Return the config's path."""
    cfg = mmveca.load_config(cfg, data_root=write_coco_dataset(Path("coco")), pretrained="none")
    cfg.model.backbone.arch = MICRO_ARCH
    cfg.model.neck.in_channels = MICRO_ARCH["embed_dims"]
    for section in iter_nested_dicts(cfg.model):
        for key in SMALL_MODEL_OPTIONS.keys() & section.keys():
            section[key] = SMALL_MODEL_OPTIONS[key]
    cfg.model.data_preprocessor.update(batch_augments=None, pad_size_divisor=32)
    for split in SPLITS:
        loader = cfg[f"{split}_dataloader"]
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.type = "CheckedCocoDataset"
        load_image, *transforms, pack = loader.dataset.pipeline
        load_labels = [entry for entry in transforms if entry["type"] in LOAD_LABEL_TYPES]
        resize = dict(type="Resize", scale=(96, 64))
        loader.dataset.pipeline = [load_image, *load_labels, resize, pack]
    cfg.default_hooks.curves = None
    cfg.class_names = None
    Config(cfg.to_dict(), format_python_code=False).dump("small.py")
    return "small.py"


def check_detector(name, *flags):
    """Train the shipped or example config `name` for two steps, and predict with the result."""
    cfg = name
    if "veca" not in name:
        cfg = load_example_config(name)
    config = write_small_detector_config(cfg)
    log = run_command("train", config, "--max-iters", 2, "--work-dir", "w", *flags)
    assert "coco/bbox_mAP" in log
    run_command(
        "infer", "w/iter_2.pth", "coco/val2017", "--out-dir", "out", "--min-score", 0, *flags
    )
    objects = read_json("out/results.json")["results"][0]["objects"]
    assert ("mask" in objects[0]) == ("mask" in name)
