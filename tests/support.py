"""Small data, small versions of the shipped configs, and ways to run the tools."""

import contextlib
import csv
import io
import json
import os
import pkgutil
import socket
import subprocess
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

import mmveca
from mmveca import cli
from mmveca.data.sets.synthetic import draw_synthetic_sample
from mmveca.nn import VECANetwork

REPOSITORY_ROOT = Path(__file__).parents[1]
STORED_FILES = REPOSITORY_ROOT / "tests" / "files"
REFERENCE_CHECKPOINT = STORED_FILES / "tiny_checkpoint.pt"
MICRO_ARCH = dict(embed_dims=32, num_layers=2, num_heads=2, feedforward_channels=48)
LOCAL_KERNEL_OPTIONS = dict(local_kernel=5, position_table=6, feedforward="gelu", norm_eps=1e-6)
GATHERED_OPTIONS = dict(
    gathered_cores=True, window=3, global_tokens=2, position_table=6, position_antialias=True
)
WITHOUT_RANDOMNESS = {
    "model.backbone.drop_path_rate": 0.0,
    "model.backbone.coord_shift": 0.0,
    "model.backbone.coord_rescale": 1.0,
    "model.decode_head.dropout_ratio": 0,
    "model.auxiliary_head.dropout_ratio": 0,
}
OBJECT_CLASSES = ["sun", "house", "tree"]  # stored as 3, 4 and 5 in the generated masks
FAMILIES = {
    "seg": "upernet_veca_b_ade20k",
    "det": "mask_rcnn_veca_b_custom",
    "cls": "veca_b_in1k",
    "distill": "distill_veca_b_in1k",
}
STANDALONE_TOOLS = ("benchmark", "compare", "visualize")  # scripts in tools/ that are no commands
# mmengine and each toolbox import the others of these that are installed, which takes seconds.
SLOW_OPTIONAL_PACKAGES = ("mmseg", "mmdet", "mmpretrain", "timm", "transformers")
one_stack = pytest.mark.one_stack


def require_packages(*packages):
    missing_packages = [name for name in packages if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing_packages), reason=f"needs {missing_packages}")


def require_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


def build_perturbed_network(arch=MICRO_ARCH, **options):
    """Build a network with noise in every parameter, so that each affects the output."""
    network = VECANetwork(arch, **{"patch_size": 4, "max_cores": 16, "train_cores": 1, **options})
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    return network.eval()


def record_calls(monkeypatch, path, results):
    """Append the function's return values to `results`. A hook would disable the fast forms."""
    function = pkgutil.resolve_name(path)

    def record_call(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(path, record_call)


def draw_sample(seed, height=48, width=64):
    return tuple(
        image.crop((0, 64 - height, width, 64)) for image in draw_synthetic_sample(str(seed), 64)
    )


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(path, **options)
    return path


def write_tiff(path, values, **options):
    """Write `[bands, H, W]` or `[H, W]`, by default in UTM zone 40 with 10 m pixels."""
    import rasterio

    values = np.reshape(values, (-1, *values.shape[-2:]))
    georeference = dict(
        crs="EPSG:32640", transform=rasterio.Affine(10, 0, 320_000, 0, -10, 2_790_000)
    )
    sizes = dict(zip(("count", "height", "width"), values.shape, strict=True), dtype=values.dtype)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", driver="GTiff", **{**georeference, **sizes, **options}) as file:
        file.write(values)
    return Path(path)


def write_segmentation_dataset(root, splits=("training", "validation"), counts=(6, 3)):
    for split, count in zip(splits, counts, strict=True):
        for index in range(count):
            image, mask = draw_sample((split, index))
            save_image(image, root / "images" / split / f"{index}.jpg")
            save_image(mask, root / "annotations" / split / f"{index}.png")
    return root


def write_coco_dataset(root):
    from pycocotools.mask import encode

    for split, count in (("train2017", 6), ("val2017", 3)):
        images = []
        annotations = []
        for index in range(count):
            image, mask = draw_sample((split, index), 64, 48 if index % 2 else 64)
            save_image(image, root / split / f"{index}.jpg")
            images.append(dict(id=index, file_name=f"{index}.jpg", width=image.width, height=64))
            for category in (3, 4, 5):
                inside = np.asarray(mask) == category
                if inside.sum() > 20:
                    left, top, right, bottom = Image.fromarray(inside).getbbox()
                    runs = encode(np.asfortranarray(inside, np.uint8))
                    annotations.append(
                        dict(
                            id=len(annotations) + 1,
                            image_id=index,
                            category_id=category,
                            bbox=[left, top, right - left, bottom - top],
                            area=int(inside.sum()),
                            iscrowd=0,
                            segmentation=dict(size=runs["size"], counts=runs["counts"].decode()),
                        )
                    )
        categories = [dict(id=id_, name=name) for id_, name in enumerate(OBJECT_CLASSES, start=3)]
        (root / "annotations").mkdir(exist_ok=True)
        content = dict(images=images, annotations=annotations, categories=categories)
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return root


def write_classification_dataset(root):
    for split, count in (("train", 4), ("val", 1)):
        for name in ("ant", "bee", "cat"):
            for index in range(count):
                save_image(
                    draw_sample((split, name, index))[0], root / split / name / f"{index}.jpg"
                )
    return root


def write_random_vit(directory, kind="Dinov2", width=24, patch=14):
    """Save a transformers ViT with random weights."""
    import transformers

    sizes = dict(hidden_size=width, num_hidden_layers=1, num_attention_heads=2, patch_size=patch)
    if kind == "DINOv3ViT":
        sizes.update(num_register_tokens=4, intermediate_size=32)
    config = getattr(transformers, f"{kind}Config")(image_size=4 * patch, **sizes)
    getattr(transformers, f"{kind}Model")(config).save_pretrained(directory)
    return directory


def write_small_config(name, directory, data_root=None, plot=False, **overrides):
    """Write a shipped config with small widths, crops and batches, and return its path."""
    from mmveca.config_tree import SPLITS, iter_nested_dicts

    cfg = mmveca.load_config(name, data_root=data_root, pretrained="none")
    backbone = cfg.model.backbone
    if backbone.type == "VECA":
        backbone.arch = MICRO_ARCH
        if isinstance(backbone.get("frozen_stages"), int):
            backbone.frozen_stages = min(backbone.frozen_stages, 2)
    else:
        backbone.update(embed_dim=32, depth=4, num_heads=2)
    head = cfg.model.get("decode_head", {})
    if "num_queries" in head:
        head.update(num_queries=10, train_cfg=dict(head.train_cfg, num_points=256))
        head.transformer_decoder.num_layers = head.pixel_decoder.encoder.num_layers = 1
        head.pixel_decoder.norm_cfg.num_groups = 2
        for part in iter_nested_dicts(head):
            sizes = dict(embed_dims=16, feat_channels=16, out_channels=16, num_feats=8, num_heads=2)
            part.update(
                {k: v for k, v in dict(sizes, feedforward_channels=32).items() if k in part}
            )
    if cfg.model.get("auxiliary_head") or "num_queries" in head:
        backbone.out_indices = (0, 0, 1, 1) if backbone.type == "VECA" else (0, 1, 2, 3)
    widths = {384: 32, 768: 32, 256: 8, 512: 8, 1024: 8}
    for part in iter_nested_dicts(cfg.model):
        for key, value in part.items():
            if key.endswith(("channels", "embed_dim")) and key != "feedforward_channels":
                part[key] = [32] * 4 if isinstance(value, list) else widths.get(value, value)
            elif key in ("size", "crop_size", "stride"):
                part[key] = (64, 64)
            elif key in ("nms_pre", "max_per_img", "num"):
                part[key] = 8
            elif key == "pad_size_divisor":
                part[key] = min(value, 64)
            elif key == "sizes":
                part[key] = [side // 16 for side in value]
    if "roi_head" in cfg.model:  # so that an untrained model still finds something
        cfg.model.test_cfg.rcnn.score_thr = 0.0
        cfg.model.test_cfg.rpn.nms_pre = cfg.model.test_cfg.rpn.max_per_img = 100
    loaders = [cfg[f"{split}_dataloader"] for split in SPLITS]
    for step in iter_nested_dicts([loaders, cfg.get("test_pipeline"), cfg.get("tta_pipeline")]):
        for key in ("scale", "crop_size"):
            value = step.get(key)
            if isinstance(value, int):
                step[key] = 48 if step["type"] == "ResizeEdge" else 32
            elif value:
                step[key] = (64, 64)
        if "scales" in step:
            step["scales"] = [48, 64] if "max_size" in step else [(64, 48), (64, 64)]
    for loader in loaders:
        loader.update(num_workers=0, persistent_workers=False)
        loader.batch_size = min(loader.batch_size, 2)
    if cfg.model.type == "VECADistiller" and not hasattr(torch.optim, "Muon"):
        cfg.optim_wrapper.optimizer.type = "AdamW"
    if not plot:  # it takes as long as a short run
        cfg.default_hooks.curves = None
    cfg.merge_from_dict(overrides)
    cfg.work_dir = str(directory / "run")
    directory.mkdir(parents=True, exist_ok=True)
    type(cfg)(cfg.to_dict(), format_python_code=False).dump(directory / "config.py")  # yapf is slow
    return directory / "config.py"


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def call_cli(*arguments):
    """Run a command in this process."""
    out = io.StringIO()
    err = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        argv = [str(argument) for argument in arguments]
        if argv and argv[0] in STANDALONE_TOOLS:
            status = import_module(argv[0]).main(argv[1:])
        else:
            status = cli.main(argv)
    return CommandResult(status, out.getvalue(), err.getvalue())


def run_command(*arguments):
    outcome = call_cli(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out


def run_failing_command(*arguments):
    """Return the error message of a command that must fail before any step, with no traceback."""
    status, out, err = call_cli(*arguments)
    assert status == 1
    assert "Traceback" not in err
    assert "(train) [" not in out
    return err


def hide_packages_except(*needed_packages):
    """Return the `env` of a process that needs only these of `SLOW_OPTIONAL_PACKAGES`."""
    hidden_packages = set(SLOW_OPTIONAL_PACKAGES) - set(needed_packages)
    return {"MMVECA_TEST_HIDDEN_PACKAGES": " ".join(hidden_packages)}


def build_environment(env=()):
    """Return a child's environment: this one, with `env` and startup/sitecustomize.py."""
    environment = {**os.environ, "PYTHON": sys.executable, "OMP_NUM_THREADS": "1", **dict(env)}
    import_paths = [REPOSITORY_ROOT / "tests" / "startup", environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in import_paths if path)
    return environment


def spawn_process(*arguments, env=(), **options):
    return subprocess.Popen(
        [str(argument) for argument in arguments],
        env=build_environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def wait_for_process(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output[-4000:]
    return output


def run_python(*arguments, status=0, **options):
    """Run a fresh interpreter."""
    return wait_for_process(spawn_process(sys.executable, *arguments, **options), status)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_csv_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def start_endless_run(config, *options):
    """Start to train a segmentor in another process."""
    options = ["--cfg-options", "log_level=WARNING", *options]
    command = [
        sys.executable,
        REPOSITORY_ROOT / "tools" / "train.py",
        config,
        "--work-dir",
        "run",
        *options,
    ]
    return spawn_process(*command, env=hide_packages_except("mmseg"), start_new_session=True)


def assert_console_is_brief(console, work_dir):
    """Assert that a short run prints at most 60 lines, and logs the rest."""
    assert len(console.splitlines()) <= 60
    assert "Warning:" not in console
    for part in ("Data: ", "Model: ", "Effective batch", "eta: ", "(val) [", "iter_2"):
        assert part in console
    log = next(Path(work_dir).glob("*/*.log")).read_text()
    for part in ("System environment", "train_dataloader", "Hooks will be executed"):
        assert part in log
        assert part not in console
