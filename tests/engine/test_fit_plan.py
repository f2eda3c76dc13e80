"""The plan file of `fit`, its expansion into a config, and the rules that choose its values."""

import ast
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fit_support import (
    PLAN_PATH,
    build_plan_runner,
    edit_plan,
    load_plan,
    override_cpu_defaults,
    run_fit,
    small_fit,  # noqa: F401
    write_short_plan,
    write_spot_dataset,
    write_street_dataset,
)
from mmengine.config import Config
from support import (
    REPOSITORY_ROOT,
    STORED_FILES,
    one_stack,
    run_command,
    save_image,
    write_segmentation_dataset,
    write_tiff,
)

import mmveca
from mmveca.analysis.cost import count_cost
from mmveca.config.plans import PLAN_KEYS
from mmveca.data.sets.discovery import find_split
from mmveca.errors import OptionError
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.plan import Choice, read_plan, update_plan, write_plan
from mmveca.fitting.source_data import discover_data

LEGACY_PLAN_PATH = STORED_FILES / "v0.4/fit/plan.py"


def write_legacy_values(**changes):
    """Write a plan with the values of release 0.4's, but without its program."""
    plan = dict(fit_task=Choice("semantic", "a reason"))
    for statement in ast.parse(LEGACY_PLAN_PATH.read_text()).body[1:]:
        key = statement.targets[0].id
        if key == "model":
            break
        plan[key] = Choice(ast.literal_eval(statement.value), "a reason")
    plan.update({key: Choice(value, "a reason") for key, value in changes.items()})
    write_plan(plan, PLAN_PATH)


def test_plan_expands_to_the_config_that_a_legacy_plan_computes():
    write_legacy_values()
    actual = load_plan().to_dict()
    expected = mmveca.load_config(LEGACY_PLAN_PATH).to_dict()
    for variable in ("augment", "pipeline", "shares", "warm_up"):  # The legacy program's own.
        del expected[variable]
    expected["train"] = actual["train"]  # The legacy program modifies it.
    assert actual == expected


def test_plan_is_literal_data_whose_keys_are_all_documented():
    write_spot_dataset(count=2)
    write_short_plan()
    manual = (REPOSITORY_ROOT / "docs/fit.md").read_text()
    cfg = Config.fromfile(PLAN_PATH)
    for statement in ast.parse(PLAN_PATH.read_text()).body:
        assert ast.literal_eval(statement.value) == cfg[statement.targets[0].id]
    assert [key for key in (*PLAN_KEYS, *cfg) if f"`{key}`" not in manual] == []


def test_mmengine_keys_in_a_plan_override_the_derived_ones():
    write_legacy_values(train_cfg=dict(val_interval=7), model=dict(decode_head=dict(channels=5)))
    cfg = load_plan()
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (60, 7)
    assert (cfg.model.decode_head.channels, cfg.model.decode_head.probe) == (5, True)


def test_child_config_of_a_plan_can_change_a_plan_key():
    write_legacy_values()
    Path("child.py").write_text('_base_ = "w/plan.py"\nkeep_features = False\ncrop = 96\n')
    cfg = mmveca.load_config("child.py")
    assert (cfg.native.window, cfg.custom_hooks) == (96, [])


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("crop =", "crp =", "does not set crop"),
        ("'semantic'", "'depth'", "fit_task='depth'.*one of: semantic"),
        ("crop = 64", "crop = (64", r"plan\.py could not be read"),
    ],
)
def test_invalid_edit_of_a_plan_is_reported(old_text, new_text, message):
    write_legacy_values()
    edit_plan(old_text, new_text)
    with pytest.raises(OptionError, match=message):
        read_plan(PLAN_PATH)


def test_user_text_in_a_plan_is_neither_executed_nor_substituted():
    names = ["a{{ fileDirname }}", "b'\né"]
    write_plan(dict(class_names=Choice(names, "{{ fileDirname }}\nraise SystemExit")), PLAN_PATH)
    assert Config.fromfile(PLAN_PATH).to_dict() == dict(class_names=names)


def test_update_plan_replaces_one_assignment_and_preserves_other_edits():
    path = Path("plan.py")
    path.write_text("# a note\nbatch=(\n    4 * 2\n)\nrate = 0.5  # batch = 8\n")
    update_plan(path, "batch", Choice(4, "halved"))
    assert path.read_text() == "# a note\nbatch = 4  # halved\nrate = 0.5  # batch = 8\n"
    with pytest.raises(OptionError, match="Add `steps = 9`"):
        update_plan(path, "steps", Choice(9, "a reason"))


@one_stack
def test_fit_follows_and_resumes_a_plan_of_release_0_4():
    write_segmentation_dataset(Path("data"), ("train", "val"))
    shutil.copytree(LEGACY_PLAN_PATH.parent, "fit")
    shutil.copy(STORED_FILES / "v0.4/converted.pth", "converted.pth")
    flags = FitFlags("data", max_iters=60)
    data_stamp = discover_data(flags, find_split).stamp
    changes = dict(asked=flags.to_record(), data_stamp=data_stamp, detail=None, steps=2)
    for key, value in changes.items():
        update_plan(Path("fit/plan.py"), key, Choice(value, "for this test"))
    command = ["fit", "data", "--work-dir", "fit", "--max-iters", 60]
    assert "[2/2]" in run_command(*command)
    assert "iter_2.pth at step 2" in run_command(*command)
    assert "_base_" in Path("fit/plan.py").read_text()


@one_stack
@pytest.mark.parametrize(
    ("write_dataset", "weights", "freeze_backbone", "expected_zoom"),
    [
        (write_street_dataset, "micro.pth", True, 2),
        (write_street_dataset, "micro.pth", False, 2),
        (write_street_dataset, "none", True, 1),
        (partial(write_street_dataset, size=(320, 480)), "micro.pth", True, 1),
        (partial(write_street_dataset, size=(128, 128), pole_width=32), "micro.pth", True, 1),
        (write_spot_dataset, "micro.pth", False, 1),
    ],
    ids=["frozen", "fine-tuned", "random weights", "large images", "thick objects", "not upright"],
)
def test_backbone_zooms_only_small_upright_images_with_thin_objects(
    monkeypatch, write_dataset, weights, freeze_backbone, expected_zoom
):
    override_cpu_defaults(monkeypatch, freeze_backbone=freeze_backbone)
    write_dataset("d/train", count=8)
    write_dataset("d/val", count=1)
    write_short_plan("--pretrained", weights)
    model = build_plan_runner().model.eval()
    feature_maps = model.extract_feat(torch.zeros(1, 3, 64, 96))
    assert feature_maps[0].shape[2:] == (4 * expected_zoom, 6 * expected_zoom)
    assert feature_maps[-1].shape[2:] == (4, 6)  # This one is the detail path's.
    if expected_zoom > 1:  # Concatenation in the decoder would downsample the finer feature maps.
        assert model.decode_head.conv_seg_probe


@one_stack
def test_zoom_is_stored_in_the_model_and_inherited_by_a_later_fit():
    write_street_dataset("d/train", count=8)
    write_street_dataset("d/val", count=1)
    run_fit("--max-iters", 1)
    assert mmveca.Predictor("w/model.pth").model.backbone_zoom == 2
    write_short_plan("--pretrained", "w/model.pth", root=write_spot_dataset("spots", count=2))
    assert load_plan().model.backbone_zoom == 2


@one_stack
def test_cost_of_a_plan_counts_each_encoder_at_its_input_size():
    write_spot_dataset(count=2)
    write_short_plan()

    def count_plan_cost(image_size, **model_options):
        return count_cost(load_plan(dict(model=model_options)), (image_size, image_size))

    expected = count_plan_cost(128)
    assert count_plan_cost(64, backbone_zoom=2).backbone_reference == expected.backbone_reference
    assert count_plan_cost(256, scale=0.5).total == expected.total


@one_stack
@pytest.mark.parametrize(
    ("band_count", "weights", "requires_grad"),
    [(3, "micro.pth", False), (5, "micro.pth", True), (3, "none", True)],
)
def test_first_detail_layers_are_frozen_only_if_pretrained_on_all_bands(
    band_count, weights, requires_grad
):
    rng = np.random.default_rng(0)
    for index in range(2):
        write_tiff(f"d/images/{index}.tif", rng.integers(0, 900, (band_count, 64, 64), np.int16))
        write_tiff(f"d/labels/{index}.tif", rng.integers(0, 2, (64, 64), np.int16))
    write_short_plan("--pretrained", weights)
    resnet = build_plan_runner().model.detail.resnet
    assert resnet.conv1.weight.requires_grad == requires_grad
    assert resnet.layer1[0].conv1.weight.requires_grad == requires_grad
    assert resnet.layer2[0].conv1.weight.requires_grad


@pytest.mark.parametrize(("has_thin_lines", "expected_scale"), [(False, 0.25), (True, 1.0)])
def test_images_are_downscaled_only_without_thin_structures(has_thin_lines, expected_scale):
    mask = np.zeros((512, 512), np.uint8)
    mask[:256] = 255
    if has_thin_lines:
        mask[256:, ::128] = 255
        for offset in (1, 2, 3):
            mask[300:, offset::128] = 255
    save_image(mask, Path("d/masks/a.png"))
    save_image(255 - mask, Path("d/images/a.png"))
    write_short_plan()
    assert load_plan().scale == expected_scale


def test_a_users_script_named_plan_is_not_read_even_if_it_does_not_parse():
    Path("plan.py").write_text("def unfinished(")
    assert read_plan(Path("plan.py")) == {}
