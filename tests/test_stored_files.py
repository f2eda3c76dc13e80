"""Files that earlier releases wrote. They are never regenerated: a failure needs a migration."""

import json
import lzma
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    STORED_FILES,
    one_stack,
    read_json,
    run_command,
    write_coco_dataset,
    write_segmentation_dataset,
)
from torch.testing import assert_close

import mmveca
from mmveca.config.flags import Flags
from mmveca.config.loading import read_config
from mmveca.config.resolver import format_config
from mmveca.config.unread_keys import RUNTIME_KEYS
from mmveca.config_tree import flatten_config
from mmveca.errors import OptionError

V03 = STORED_FILES / "v0.3"
V04 = STORED_FILES / "v0.4"
for_each_release = pytest.mark.parametrize("release", [V03, V04], ids=lambda path: path.name)


def load_expected(release):
    return np.load(release / "expected.npz")


@for_each_release
@pytest.mark.parametrize(
    ("name", "path"), [("converted", "converted.pth"), ("run", "run/iter_40.pth")]
)
def test_stored_backbone_reproduces_its_features(release, name, path):
    expected = load_expected(release)
    backbone = mmveca.load_backbone(release / path, active_cores=8)
    (actual,) = backbone(torch.tensor(expected["images"]).float())
    assert_close(actual, torch.tensor(expected[f"{name}_features"]), atol=1e-4, rtol=0)


@for_each_release
@pytest.mark.parametrize("kind", ["run", "fit"])
def test_stored_segmentor_predicts_and_scores_with_or_without_its_config(release, kind):
    data_root = write_segmentation_dataset(Path("data"), ("train", "val"))
    expected = load_expected(release)
    if kind == "run":
        config = release / "run/config.py"
        checkpoint = release / "run/iter_40.pth"
        published = [[path] for path in release.glob("published-*.pth")]
    else:
        config = release / "fit/plan.py"
        checkpoint = Path("model.pth")
        checkpoint.write_bytes(lzma.decompress((release / "fit/model.pth.xz").read_bytes()))
        shutil.copytree(release / "fit", "fit")  # The plan refers to the image lists in it.
        published = []
    for files in ([config, checkpoint], [checkpoint], *published):
        labels = mmveca.Predictor(*files)(data_root / "images/val/0.jpg").segmentation
        assert (labels == expected[kind]).mean() > 0.995
        run_command(
            "test", *files, "--data-root", data_root, "--work-dir", "test", "--out", "scores.json"
        )
        assert read_json("scores.json")["mIoU"] == pytest.approx(expected[f"{kind}_miou"], abs=0.2)


@pytest.mark.parametrize(
    ("release", "variant"), [(V03, "a local filter"), (V04, "gathered core tokens")]
)
def test_stored_run_resumes_and_stored_plan_trains(release, variant):
    write_segmentation_dataset(Path("data"), ("train", "val"))
    resume_flags = ["--work-dir", "run", "--resume", release / "run/iter_40.pth", "--max-iters", 41]
    assert "at step 40 of 41" in run_command("train", release / "run/config.py", *resume_flags)

    shutil.copytree(release / "fit", "fit")
    shutil.copy(release / "converted.pth", "converted.pth")
    plan = (release / "fit/plan.py").read_text().replace("'resnet.pth'", "None")
    if release == V03:  # `compare` ended its plans with this line
        plan += 'custom_imports = dict(imports=["mmveca", "mmveca.experiments.rivals"])'
    Path("plan.py").write_text(plan)
    assert variant in run_command("train", "plan.py", "--max-iters", 2)


def test_stored_detector_predicts_scores_and_resumes():
    data_root = write_coco_dataset(Path("coco"))
    expected = load_expected(V04)
    config = V04 / "detector/config.py"
    checkpoint = V04 / "detector/iter_200.pth"
    for files in ([config, checkpoint], [checkpoint]):
        prediction = mmveca.Predictor(*files, min_score=0)(data_root / "val2017/0.jpg")
        assert prediction.labels.tolist() == expected["detector_labels"].tolist()
        assert_close(prediction.scores, expected["detector_scores"], atol=1e-3, rtol=0)
        assert_close(prediction.boxes, expected["detector_boxes"], atol=0.05, rtol=0)
        assert (prediction.masks != expected["detector_masks"]).sum() <= 5
        run_command(
            "test", *files, "--data-root", data_root, "--work-dir", "test", "--out", "scores.json"
        )
        for kind in ("bbox", "segm"):
            score = read_json("scores.json")[f"coco/{kind}_mAP"]
            assert score == pytest.approx(expected[f"detector_{kind}_map"], abs=0.002)
    resume_flags = ["--work-dir", "run", "--resume", checkpoint, "--max-iters", 201]
    assert "at step 200 of 201" in run_command("train", config, *resume_flags)


def test_benchmark_appends_to_stored_results():
    shutil.copy(V04 / "benchmark.json", "benchmark.json")
    case = ["--models", "veca", "--arch", "tiny", "--sizes", 32, "--cores", 8, "--rounds", 1]
    run_command("benchmark", *case, "--out-dir", ".", "--append")
    stored_run, _ = read_json("benchmark.json")["runs"]
    assert [stored_run] == read_json(V04 / "benchmark.json")["runs"]
    assert stored_run["command"] in Path("benchmark.md").read_text()


def test_infer_archives_stored_results():
    data_root = write_segmentation_dataset(Path("data"), ("train", "val"))
    Path("out").mkdir()
    shutil.copy(V04 / "results.json", "out")
    run_command(
        "infer", V04 / "run/iter_40.pth", data_root / "images/val/1.jpg", "--out-dir", "out"
    )
    (archived,) = Path("out").glob("earlier_*/results.json")
    assert read_json(archived) == read_json(V04 / "results.json")


def test_shrunk_context_is_migrated_to_windows():
    directory = STORED_FILES / "v0.2/raster_run"
    text = (directory / "config.py").read_text()
    assert "context='windows'" in text
    Path("config.py").write_text(text.replace("context='windows'", "context='shrunk'"))
    assert mmveca.load_config("config.py").native.context == "windows"

    checkpoint = torch.load(directory / "iter_30.pth", weights_only=True)
    checkpoint["meta"]["mmveca"]["inference"]["native"]["context"] = "shrunk"
    torch.save(checkpoint, "model.pth")
    assert mmveca.Predictor("model.pth").get_native_options().context == "windows"


# The flattened result of resolving each "CONFIG VARIANT" in release 0.3.
V03_RESULTS = json.loads(lzma.decompress((V03 / "resolved.json.xz").read_bytes()))
REMOVED_CONFIGS = {
    "distill_veca_t_study.py",
    "light_veca_t_camvid.py",
    "linear_dinov2_s_imagenette.py",
    "local_veca_t_camvid.py",
    "upernet_vit_t_camvid.py",
    "upernet_windowed_vit_t_camvid.py",
}
V03_CONFIGS = sorted({case.partition(" ")[0] for case in V03_RESULTS} - REMOVED_CONFIGS)
BAND_STATS = dict(bands=[1, 2], count=2, dtype="uint16", mean=[5.0, 6.0], std=[1.0, 2.0], rgb=[])
VARIANTS = {  # the options and the flags of each variant
    "": ({}, {}),
    "short": ({}, dict(max_iters=1000, amp=True, accumulate=0, data_root="d", pretrained="none")),
    "scaled": ({"model.backbone.active_cores": 16}, dict(auto_scale_lr=True, resume=True)),
    "tta": ({}, dict(tta=True, split="test", show_dir="s")),
    "native": ({}, dict(native={})),
    "large": ({"model.backbone.arch": "large"}, {}),
}
# Other top-level keys are variables of a config's file, which have no effect after parsing.
COMPARED_KEYS = (*RUNTIME_KEYS, "accumulated", "custom_imports", "resolved", "test_pipeline")
INTENDED_DIFFERENCES = {  # the reason for each pattern of "CONFIG VARIANT KEY"
    r" auto_workers\.": "the number of workers is chosen per machine",
    r" auto_size$": "the own-data configs mark derived sizes with None",
    r"^(light|linear|mask2|uper).* data_preprocessor\.": "mmengine ignored this second copy",
    r" recipe\.val_interval$": "the upper limit of a derived val_interval",
    r"^(light|uper).*(_t_|custom|raster|camvid).*reduce_zero_label$": "left at its default",
    r"^veca_b_custom.py short train_cfg.val_interval": "five validations instead of one per epoch",
    r"^light_veca_t_dubai.* model\.test_cfg\.": "derived from the crop, and unused with native",
    r"^distill_veca_s_convert.*\.local\.": "there is no local filter to train",
    r"_rcnn.*(custom|overfit).*\.filter_cfg\.": "empty and small images are used in training",
    r"_rcnn.*(custom|overfit).*_evaluator\.with_f1$": "the F1 and the count error are logged",
    r"^mask_rcnn.*(custom|overfit).*\.save_best$": "the best checkpoint is selected by mask AP",
    r"(in1k|imagenette|^veca_b_custom)\.py .*_evaluator\.type$": "the same scores, kept by image",
    r"^linear.*\.frozen_stages$": "all, instead of the depth",
    r"_rcnn_.* model\.(roi_head\.)?type$": "the batched Mask R-CNN",
    r"_rcnn_.*pipeline\.[1-6]\.type$": "the same samples, faster",
    r" test_pipeline\.[0-2]\.type$": "the variable names the loaders that the dataset runs",
    r"^faster_rcnn.* test_pipeline\.2\.with_mask$": "the variable equals the dataset's pipeline",
    r"(dubai|raster)\.py .* tta_pipeline\.0\.type$": "inherited, and unused with native",
    r"context\.py native tta_pipeline\..*reduce_zero_label$": "unused with native",
    r"^distill.*(pipeline\.0|_cfg|checkpoint)\.type$": "resolved without data, so as in the file",
}


def list_unintended_differences(case, cfg):
    """Return the keys at which `cfg` differs from the result of `case` in release 0.3."""
    expected = V03_RESULTS[case]
    actual = {".".join(path): value for path, value in flatten_config(cfg._cfg_dict).items()}
    keys = []
    for key in sorted(expected.keys() | actual.keys()):
        if key.partition(".")[0] not in COMPARED_KEYS or expected.get(key) == actual.get(key):
            continue
        if not any(re.search(pattern, f"{case} {key}") for pattern in INTENDED_DIFFERENCES):
            keys.append(key)
    return keys


@one_stack
@pytest.mark.parametrize("name", V03_CONFIGS)
def test_shipped_config_resolves_as_in_release_0_3_and_idempotently(name):
    shipped_cfg = read_config(name)
    data_options = {}
    if "band_stats" in shipped_cfg:
        data_options["band_stats"] = BAND_STATS
    if shipped_cfg.get("class_names", []) is None and not shipped_cfg.get("class_colors"):
        data_options["class_names"] = ["a", "b", "c"]
    has_data = "distill" not in name  # With data, a distillation config would open its teacher.

    for variant, (options, flags) in VARIANTS.items():
        case = f"{name} {variant}"
        if case not in V03_RESULTS:
            continue
        options = {**options, **data_options}
        if case == "veca_b_custom.py short":
            options["recipe.steps_per_epoch"] = 100
        if "error" in V03_RESULTS[case]:
            with pytest.raises(OptionError):
                mmveca.resolve(read_config(shipped_cfg, options), Flags(**flags, has_data=has_data))
            continue
        cfg = mmveca.resolve(read_config(shipped_cfg, options), Flags(**flags, has_data=has_data))
        assert list_unintended_differences(case, cfg) == [], case
        assert format_config(mmveca.resolve(cfg, Flags(has_data=has_data))) == format_config(cfg)
