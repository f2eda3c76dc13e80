"""The resolver keeps the values that a user sets, or rejects them by name."""

import copy
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from support import (
    OBJECT_CLASSES,
    build_perturbed_network,
    call_cli,
    one_stack,
    run_command,
    run_failing_command,
)

import mmveca
from mmveca.config.flags import Flags
from mmveca.config.loading import read_config
from mmveca.config.resolver import format_config
from mmveca.config_tree import (
    SPLITS,
    flatten_config,
    get_nested_value,
    iter_nested_dicts,
    to_comparable,
)
from mmveca.errors import OptionError
from mmveca.predict.model_builder import build_model

SEG = "upernet_veca_b_custom.py"
RASTER = "upernet_veca_b_raster.py"
DET = "mask_rcnn_veca_b_custom.py"
CLS = "veca_b_custom.py"
CLASS_OPTIONS = dict(class_names=["a", "b"])
SIZE_OPTIONS = {"model.backbone.arch": "large", "model.data_preprocessor.size": (128, 128)}
BAND_STATS = dict(bands=[1, 2], count=2, dtype="uint16", mean=[5.0, 6.0], std=[1.0, 2.0], rgb=[])
# The config, options and flags of each case. Together they run every step that derives a value.
CASES = {
    "seg": (
        SEG,
        dict(CLASS_OPTIONS, **SIZE_OPTIONS, reduce_zero_label=True),
        dict(max_iters=50, amp=True),
    ),
    "raster": (
        RASTER,
        dict(CLASS_OPTIONS, **SIZE_OPTIONS, band_stats=BAND_STATS),
        dict(accumulate=2, pretrained="none"),
    ),
    "det": (
        DET,
        {**CLASS_OPTIONS, "model.backbone.arch": "small"},
        dict(data_root="d", max_iters=70),
    ),
    "cls": (
        CLS,
        {**CLASS_OPTIONS, "recipe.steps_per_epoch": 9},
        dict(max_iters=20, auto_scale_lr=True),
    ),
}
# The resolver rebuilds these keys, or keeps its own records in them.
RESOLVER_OWNED_KEYS = (
    "test_pipeline",
    "tta_pipeline",
    "data_preprocessor",
    "auto_size",
    "resolved",
    "accumulated",
    "data_root",
    "data_root_applied",
)
read_shipped_config = cache(read_config)


def resolve_config(config, options=None, **flags):
    if config in (SEG, RASTER, DET, CLS):
        config = read_shipped_config(config)
    return mmveca.resolve(read_config(config, options), Flags(**flags))


def write_child(parent, *lines, encoding="utf-8"):
    Path("child.py").write_text("\n".join([f"_base_ = 'mmveca::{parent}'", *lines]), encoding)
    return "child.py"


def get_comparable_value(cfg, key):
    return to_comparable(get_nested_value(cfg, tuple(key.split("."))))


def list_loader_types(pipeline):
    type_names = [node.get("type", "") for node in iter_nested_dicts(pipeline)]
    return [type_name for type_name in type_names if type_name.startswith("Load")]


@cache
def list_derived_values(case):
    """Return the dotted key and the value of each number and path that resolving changes."""
    name, options, flags = CASES[case]
    before = flatten_config(read_config(read_shipped_config(name), options)._cfg_dict)
    after = flatten_config(resolve_config(name, options, **flags)._cfg_dict)
    derived_values = []
    for key_path, value in after.items():
        if key_path[0] in RESOLVER_OWNED_KEYS or key_path[-1] == "type" or "scenes" in key_path:
            continue
        if before.get(key_path) != value and isinstance(value, int | float | str | list):
            derived_values.append((".".join(key_path), value))
    return derived_values


def perturb_value(value, offset):
    if isinstance(value, list):
        return [perturb_value(item, offset) for item in value]
    if isinstance(value, bool):
        return not value
    if value == "base":
        return "small"
    if isinstance(value, str):
        return value + str(offset)
    return value + offset


@one_stack
@pytest.mark.parametrize("case", CASES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.integers(1, 3))
def test_override_of_a_derived_value_is_kept_or_rejected_by_name(case, data, offset):
    name, options, flags = CASES[case]
    key, derived_value = data.draw(st.sampled_from(list_derived_values(case)))
    user_value = perturb_value(derived_value, offset)
    try:
        cfg = resolve_config(name, {**options, key: user_value}, **flags)
    except OptionError as error:
        message = str(error)
    else:
        assert get_comparable_value(cfg, key) == user_value
        return
    assert key in message
    causes = ("--", "size", "wide", *options)
    assert any(cause in message.replace(key, "") for cause in causes)


@pytest.mark.parametrize("case", CASES)
def test_resolving_is_idempotent_in_memory_and_through_a_dump(case):
    name, options, flags = CASES[case]
    cfg = resolve_config(name, options, **flags)
    text = format_config(cfg)
    assert format_config(mmveca.resolve(cfg, Flags(**flags))) == text
    Path("dump.py").write_text(text)
    assert format_config(resolve_config("dump.py")) == text
    assert format_config(resolve_config("dump.py", **flags)) == text


def test_dump_accepts_new_class_names_and_rejects_a_conflicting_edit():
    text = format_config(resolve_config(SEG, CLASS_OPTIONS))
    Path("dump.py").write_text(text)
    cfg = resolve_config("dump.py", dict(class_names=["a", "b", "c"]))
    assert cfg.model.decode_head.num_classes == 3
    Path("dump.py").write_text(text.replace("num_classes=2", "num_classes=5"))
    with pytest.raises(OptionError, match=r"num_classes is set to 5, but class_names"):
        resolve_config("dump.py")


@one_stack
@pytest.mark.parametrize(
    ("name", "key", "value", "other_options"),
    [
        (SEG, "model.backbone.out_indices", (3, 5, 7, 11), {"model.backbone.arch": "large"}),
        (SEG, "model.decode_head.in_channels", [768] * 4, {"model.backbone.arch": "large"}),
        (SEG, "train_cfg.val_interval", 150_000, {}),
        (DET, "model.rpn_head.num_classes", 1, {}),
    ],
)
@pytest.mark.parametrize("origin", ["option", "file", "assignment"])
def test_user_value_is_kept_from_any_origin(name, key, value, other_options, origin):
    options = {**CLASS_OPTIONS, **other_options}
    if origin == "option":
        cfg = read_config(read_shipped_config(name), {**options, key: value})
    elif origin == "file":
        section, *nested_keys = key.split(".")
        content = value
        for nested_key in reversed(nested_keys):
            content = {nested_key: content}
        cfg = read_config(write_child(name, f"{section} = {content!r}"), options)
    else:
        cfg = read_config(read_shipped_config(name), options)
        cfg.merge_from_dict({key: value})
    assert get_comparable_value(mmveca.resolve(cfg), key) == to_comparable(value)


def test_max_iters_rescales_the_files_schedule_and_keeps_an_override():
    child = write_child(SEG, "train_cfg = dict(max_iters=160_000)", "class_names = ['a', 'b']")
    cfg = resolve_config(child, {"param_scheduler.0.end": 7}, max_iters=100)
    assert cfg.train_cfg.max_iters == 100
    assert [scheduler.end for scheduler in cfg.param_scheduler] == [7, 100]
    arguments = ["--max-iters", 9, "--print-config", "--cfg-options", "train_cfg.max_iters=8"]
    message = run_failing_command("train", child, *arguments)
    assert "train_cfg.max_iters is set to 8, but --max-iters" in message


@pytest.mark.parametrize(
    "line",
    [
        "model = dict(data_preprocessor=dict(size=(96, 96)))",
        "data_preprocessor = dict(size=(96, 96))",
    ],
)
def test_crop_and_test_window_are_derived_from_the_preprocessor_size(line):
    cfg = resolve_config(write_child(SEG, line), CLASS_OPTIONS)
    pipeline = cfg.train_dataloader.dataset.pipeline
    (crop,) = (transform for transform in pipeline if "crop_size" in transform)
    assert crop.crop_size == (96, 96)
    assert cfg.model.data_preprocessor.size == (96, 96)
    assert cfg.model.test_cfg.crop_size == (96, 96)


def test_preprocessor_size_is_derived_from_the_crop_and_must_contain_it():
    key = "train_dataloader.dataset.pipeline.0.crop_size"
    options = dict(CLASS_OPTIONS, band_stats=BAND_STATS)
    cfg = resolve_config(RASTER, {**options, key: 96})
    assert cfg.train_dataloader.dataset.pipeline[0].crop_size == 96
    assert cfg.model.data_preprocessor.size == cfg.model.scenes.native.window == (96, 96)
    with pytest.raises(OptionError, match=rf"{key} is 256.*model\.data_preprocessor\.size"):
        resolve_config(RASTER, {**options, **SIZE_OPTIONS, key: 256})


def test_top_level_reduce_zero_label_reaches_every_split():
    cfg = resolve_config(write_child(SEG, "reduce_zero_label = True"), CLASS_OPTIONS)
    for split in SPLITS:
        assert cfg[f"{split}_dataloader"].dataset.reduce_zero_label is True


def test_stock_types_in_a_child_config_are_replaced():
    child = write_child(
        SEG,
        "model = dict(type='EncoderDecoder')",
        "pipeline = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]",
        "train_dataloader = dict(dataset=dict(pipeline=pipeline))",
        "train_cfg = dict(type='IterBasedTrainLoop')",
        "val_cfg = dict(type='ValLoop')",
        "val_evaluator = dict(type='IoUMetric')",
        "default_hooks = dict(checkpoint=dict(type='CheckpointHook'))",
    )
    cfg = resolve_config(child, CLASS_OPTIONS)
    assert list_loader_types(cfg.train_dataloader.dataset.pipeline) == ["LoadPhoto", "LoadMask"]
    expected = resolve_config(SEG, CLASS_OPTIONS)
    for key in ("model", "train_cfg", "val_cfg", "val_evaluator", "default_hooks"):
        assert cfg[key] == expected[key]


def test_stock_dataset_in_a_child_config_gets_the_stock_mask_loader():
    child = write_child(SEG, "test_dataloader = dict(dataset=dict(type='BaseSegDataset'))")
    cfg = resolve_config(child, CLASS_OPTIONS)
    assert list_loader_types(cfg.val_dataloader.dataset.pipeline) == ["LoadPhoto", "LoadMask"]
    for pipeline in (cfg.test_dataloader.dataset.pipeline, cfg.tta_pipeline):
        assert list_loader_types(pipeline) == ["LoadPhoto", "LoadAnnotations"]


@pytest.mark.parametrize(
    ("color_type", "expected"),
    [
        ("color", dict(type="LoadPhoto")),
        ("unchanged", dict(type="LoadImageFromFile", color_type="unchanged")),
    ],
)
def test_inherited_loader_accepts_an_option_of_the_stock_loader(color_type, expected):
    options = {**CLASS_OPTIONS, "train_dataloader.dataset.pipeline.0.color_type": color_type}
    assert resolve_config(SEG, options).train_dataloader.dataset.pipeline[0] == expected


def test_child_config_can_select_the_loop_with_by_epoch():
    child = write_child(CLS, "train_cfg = dict(by_epoch=True, max_epochs=40)")
    cfg = resolve_config(child, CLASS_OPTIONS)
    assert cfg.train_cfg == dict(type="ResumableEpochLoop", max_epochs=40, val_interval=1)


def test_unused_variable_gets_a_warning():
    child = write_child(
        SEG,
        "class_name = ['a']",
        "class_names = ['a', 'b']",
        "base_lr = 1e-3",
        "optim_wrapper = dict(optimizer=dict(lr=base_lr))",
    )
    _, stdout, stderr = call_cli("train", child, "--print-config")
    assert "sets class_name, which has no effect" in stderr
    assert "sets base_lr" not in stderr
    assert Config.fromstring(stdout, ".py").optim_wrapper.optimizer.lr == 1e-3


def test_byte_order_mark_is_accepted_and_other_encodings_are_rejected():
    line = "class_names = ['forêt', 'café']"
    child = write_child(SEG, line, encoding="utf-8-sig")
    Path("grandchild.py").write_text(f"_base_ = {child!r}", "utf-8-sig")
    assert mmveca.load_config("grandchild.py").class_names == ["forêt", "café"]
    for encoding in ("utf-16", "cp1252"):
        write_child(SEG, line, encoding=encoding)
        assert "child.py is not UTF-8 text" in run_failing_command("train", "grandchild.py")


@pytest.mark.parametrize("family", ["seg", "det", "cls"])
def test_printed_config_equals_the_dumped_config(trained, family):
    config, checkpoint, _ = trained(family)
    printed_text = run_command("train", config, "--max-iters", 4, "--print-config")
    assert printed_text == checkpoint.with_name("config.py").read_text()
    for type_name in ("LoadPhoto", "SafeCheckpointHook", "Resumable", "VECAValLoop", "Summary"):
        assert f"type='{type_name}" in printed_text
    test_command = ["test", config, checkpoint, "--work-dir", "run", "--device", "cpu"]
    printed_text = run_command(*test_command, "--print-config")
    assert not Path("run").exists()
    run_command(*test_command)
    assert printed_text == Path("run/config.py").read_text()


def test_resolve_does_not_modify_its_argument():
    cfg = read_config(read_shipped_config(DET), dict(class_names=OBJECT_CLASSES))
    original_content = copy.deepcopy(cfg.to_dict())
    mmveca.resolve(cfg, Flags(max_iters=5))
    assert cfg.to_dict() == original_content


@pytest.mark.parametrize(
    ("options", "expected_lr"),
    [
        ({}, 1.8e-5),  # 1e-5 in the first of two layers, with a layer decay of 0.75
        ({"optim_wrapper.paramwise_cfg.backbone_lr": 3e-4}, 3e-4),
        ({"optim_wrapper.paramwise_cfg.backbone_lr": None}, 1e-3),
        ({"optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult": 0.5}, 5e-4),
    ],
)
def test_converted_backbone_gets_a_low_learning_rate_unless_one_is_set(options, expected_lr):
    network = build_perturbed_network(patch_size=16)
    metadata = dict(backbone=network.get_options(), teacher=dict(name="a ViT", steps=1))
    torch.save(dict(state_dict=network.state_dict(), meta=dict(mmveca=metadata)), "converted.pth")
    options = {**CLASS_OPTIONS, "optim_wrapper.optimizer.lr": 1e-3, **options}
    cfg = resolve_config(CLS, options, pretrained="converted.pth")
    model = build_model(cfg)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    lr_by_id = {id(parameter): group["lr"] for group in groups for parameter in group["params"]}
    assert lr_by_id[id(model.backbone.final_norm.weight)] == pytest.approx(expected_lr)
    assert lr_by_id[id(next(model.head.parameters()))] == 1e-3


def test_value_copied_from_a_benchmark_config_is_replaced_with_a_warning():
    lines = "class_names = ['a', 'b']", "model = dict(decode_head=dict(num_classes=150))"
    _, stdout, stderr = call_cli("train", write_child(SEG, *lines), "--print-config")
    assert "num_classes is set to 150, but class_names would make it 2" in stderr
    assert Config.fromstring(stdout, ".py").model.decode_head.num_classes == 2
