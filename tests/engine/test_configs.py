"""The shipped configs, and the errors for invalid config names and options."""

import re
from pathlib import Path

import pytest
import yaml
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from support import (
    REPOSITORY_ROOT,
    one_stack,
    require_packages,
    run_command,
    run_failing_command,
    write_random_vit,
)

import mmveca
from mmveca.config.replacement import EXTRA_HOOK_TYPES
from mmveca.config.unread_keys import RUNTIME_KEYS
from mmveca.config_tree import SPLITS, flatten_config, list_datasets
from mmveca.paths import list_shipped_configs
from mmveca.predict.model_builder import build_model
from update_model_index import describe_config

METAFILE = yaml.safe_load((REPOSITORY_ROOT / "configs" / "metafile.yml").read_text())
BAND_STATS = dict(bands=[1, 2], count=2, dtype="uint16", mean=[5.0, 6.0], std=[1.0, 2.0], rgb=[])
MAX_CONFIG_LINES = 60
MAX_DESCRIPTION_LENGTH = 75


def make_config_parameter(path):
    marks = []
    if "dinov3" in path.stem:
        marks.append(require_packages("timm"))
    if re.search("_[sl]_", path.stem):  # On the classic stack, Base covers Small and Large.
        marks.append(one_stack)
    return pytest.param(path, id=path.stem, marks=marks)


def flatten_with_dotted_keys(cfg):
    return {".".join(key_path): value for key_path, value in flatten_config(cfg.to_dict()).items()}


def list_runtime_types(cfg):
    """Return each `type` that a run reads, by its dotted key."""
    return {
        key: value
        for key, value in flatten_with_dotted_keys(cfg).items()
        if key.endswith((".type", "runner_type")) and key.partition(".")[0] in RUNTIME_KEYS
    }


@pytest.mark.parametrize("path", [make_config_parameter(path) for path in list_shipped_configs()])
def test_shipped_config_builds_with_the_cost_in_the_metafile(path):
    (entry,) = (model for model in METAFILE["Models"] if model["Name"] == path.stem)
    assert describe_config(path) == entry, "Run: python tools/update_model_index.py"


def test_metafile_lists_exactly_the_shipped_configs():
    names = [model["Name"] for model in METAFILE["Models"]]
    assert names == [path.stem for path in list_shipped_configs()]


def test_shipped_configs_are_short_and_start_with_a_unique_description():
    descriptions = set()
    for path in list_shipped_configs():
        lines = path.read_text().splitlines()
        assert len(lines) <= MAX_CONFIG_LINES, path.name
        assert re.fullmatch(rf"# .{{10,{MAX_DESCRIPTION_LENGTH}}}\.", lines[0]), path.name
        assert lines[0] not in descriptions, path.name
        descriptions.add(lines[0])


@one_stack
@pytest.mark.parametrize("path", list_shipped_configs(), ids=lambda path: path.stem)
def test_shipped_config_states_the_types_and_values_that_run(path):
    cfg = Config.fromfile(path)  # as the toolboxes' `init_model` reads it
    if cfg.get("class_names"):
        assert cfg.model.decode_head.num_classes == len(cfg.class_names)
    if "recipe" in cfg and cfg.get("auto_scale_lr"):
        assert cfg.auto_scale_lr.base_batch_size == cfg.recipe.batch_size

    # These values would otherwise be read from a dataset or a download.
    if cfg.get("class_names", []) is None and not cfg.get("class_colors"):
        cfg.class_names = ["a", "b"]
    if "band_stats" in cfg:
        cfg.band_stats = BAND_STATS
    if "teacher" in cfg.model:
        pytest.importorskip("transformers")
        cfg.model.teacher = str(write_random_vit(Path("teacher")))
    cfg.model.backbone.init_cfg = None

    expected = list_runtime_types(cfg)
    expected |= {f"default_hooks.{key}.type": name for key, name in EXTRA_HOOK_TYPES.items()}
    assert list_runtime_types(mmveca.resolve(cfg)) == expected


# Each dict maps the prefix of a key that differs from the toolbox's config to the reason.
COMMON_DIFFERENCES = {
    "optim_wrapper.constructor": "layer-wise learning rate decay",
    "optim_wrapper.paramwise_cfg": "layer-wise learning rate decay",
    **{
        f"{split}_dataloader.dataset.{key}": "reads more file formats, and checks the files"
        for split in SPLITS
        for key in ("type", "pipeline.0.type")
    },
}
SEGMENTATION_DIFFERENCES = {
    **COMMON_DIFFERENCES,
    **{
        f"{split}_dataloader.dataset.pipeline.{index}.type": "reads more mask formats"
        for split, index in (("train", 1), ("val", 2), ("test", 2))
    },
    "model.test_cfg": "a sliding window, as in mmseg's MAE config",
    "tta_pipeline": "the published protocol scales the test size, not the original image",
}
DIFFERENCES_BY_CONFIG_PAIR = {
    (
        "mask2former_veca_b_ade20k",
        "mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py",
    ): SEGMENTATION_DIFFERENCES,
    ("upernet_veca_b_ade20k", "mmseg::vit/vit_deit-b16_upernet_8xb2-160k_ade20k-512x512.py"): {
        **SEGMENTATION_DIFFERENCES,
        "optim_wrapper.optimizer.weight_decay": "EVA-02-B's value",
        "optim_wrapper.optimizer.betas": "left at AdamW's default, which is the same",
        "model.data_preprocessor.test_cfg": "pads to a multiple of 32, and crops the logits",
    },
    ("mask_rcnn_veca_b_coco", "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"): {
        **COMMON_DIFFERENCES,
        **{
            f"{split}_dataloader.dataset.pipeline.{index}.type": "the same samples, faster"
            for split, index in (("train", 1), ("train", 4), ("val", 2), ("test", 2))
        },
        "optim_wrapper.optimizer": "AdamW, as for every transformer",
        "val_evaluator.type": "matches categories by name",
        "test_evaluator.type": "matches categories by name",
    },
    ("veca_b_in1k", "mmpretrain::deit/deit-base_16xb64_in1k.py"): {
        **COMMON_DIFFERENCES,
        "train_dataloader.batch_size": "8 x 128 instead of 16 x 64",
        **{
            f"{split}_dataloader.{key}": "as mmpretrain's train.py sets it"
            for split in SPLITS
            for key in ("pin_memory", "persistent_workers", "collate_fn")
        },
    },
}
RECIPE_KEY_PREFIXES = (
    *(f"{split}_{suffix}" for split in SPLITS for suffix in ("dataloader", "evaluator", "cfg")),
    "tta_",
    "optim_wrapper",
    "param_scheduler",
    "custom_hooks",
    "model.data_preprocessor",
    "model.train_cfg",
    "model.test_cfg",
)


def resolve_recipe(cfg):
    """Return the values of the resolved `cfg` that define its training and test protocol."""
    cfg = mmveca.resolve(cfg)
    cfg.model.setdefault("data_preprocessor", cfg.get("data_preprocessor"))  # as mmengine does
    values = flatten_with_dotted_keys(cfg)
    return {key: value for key, value in values.items() if key.startswith(RECIPE_KEY_PREFIXES)}


@pytest.mark.parametrize(("name", "stock_name"), DIFFERENCES_BY_CONFIG_PAIR)
def test_benchmark_config_differs_from_the_stock_config_only_as_listed(name, stock_name):
    Path("stock.py").write_text(f"_base_ = {stock_name!r}")
    recipe = resolve_recipe(mmveca.load_config(name))
    stock_recipe = resolve_recipe(Config.fromfile("stock.py"))
    all_keys = recipe.keys() | stock_recipe.keys()
    differing_keys = {key for key in all_keys if recipe.get(key) != stock_recipe.get(key)}
    listed_prefixes = tuple(DIFFERENCES_BY_CONFIG_PAIR[name, stock_name])
    assert {key for key in differing_keys if not key.startswith(listed_prefixes)} == set()
    for prefix in listed_prefixes:
        assert any(key.startswith(prefix) for key in differing_keys), prefix


def test_tta_scales_the_test_size():
    resizes, flips, *_ = mmveca.load_config("upernet_veca_b_ade20k").tta_pipeline[1].transforms
    short_sides = (256, 384, 512, 640, 768, 896)
    assert [resize.scale for resize in resizes] == [(4 * side, side) for side in short_sides]
    assert [flip.prob for flip in flips] == [0, 1]


def test_data_root_moves_every_loader_and_evaluator():
    mmveca.resolve(mmveca.load_config("mask_rcnn_veca_b_coco", data_root="first")).dump("dump.py")
    cfg = mmveca.load_config("dump.py", data_root="my data")
    for split in SPLITS:
        assert [dataset.data_root for dataset in list_datasets(cfg, split)] == ["my data"]
    for evaluator in (cfg.val_evaluator, cfg.test_evaluator):
        assert evaluator.ann_file == "my data/annotations/instances_val2017.json"


def test_missing_data_and_weights_are_reported_together():
    message = run_failing_command("train", "upernet_veca_b_ade20k.py")
    for phrase in ("data/ade/ADEChallengeData2016", "ADEChallengeData2016.zip", "--data-root"):
        assert phrase in message
    for phrase in ("pretrain/veca_b.pt", "drive.google.com", "--pretrained none"):
        assert phrase in message


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("active_cores=16", "Write model.backbone.active_cores=16"),
        ("model.active_cores=16", "Write model.backbone.active_cores=16"),
        ("batch_size=4", "train_dataloader.batch_size"),
        ("num_classes=4", "class_names"),
        ("data_preprocessor.size=8", "write model.data_preprocessor.size=8"),
        ("modle=None", "Did you mean 'model'"),
        ("width=64", "It is a variable"),
        ("16", "KEY=VALUE"),
        ("model.backbone.active_core=16", "Did you mean 'active_cores'"),
        ("model.backbone.active_cores=65", "from 1 to 64"),
        ("model.backbone.arch=small", "384 wide, but model.neck.embed_dim is 32"),
        ("train_dataloader.batchsize=4", "unexpected keyword argument 'batchsize'"),
        ("model.neck.type=Pyramid", "Pyramid is not in the"),
        ("train_dataloader.batch_size=1", "BatchNorm cannot train with a batch size of 1"),
        ("model.decode_head.num_classes=2", "the dataset has 150 classes"),
        ("val_dataloader.dataset.reduce_zero_label=False", "reduce_zero_label"),
    ],
)
def test_invalid_option_is_rejected_with_a_message(trained, option, message):
    arguments = ["--work-dir", "run", "--cfg-options", option]
    assert message in run_failing_command("train", trained("seg").config, *arguments)


def test_reducing_only_max_epochs_suggests_max_iters(trained):
    arguments = ["--work-dir", "run", "--cfg-options", "train_cfg.max_epochs=2"]
    assert "--max-iters" in run_failing_command("train", trained("cls").config, *arguments)


def test_misspelled_config_name_gets_a_suggestion():
    assert "'upernet_veca_b_ade20k.py'" in run_failing_command("train", "upernet_veca_b_ade20.py")
    assert "veca_b_in1k.py" in run_command("configs")


@pytest.mark.parametrize("family", ["seg", "det", "cls"])
def test_optimizer_applies_layer_decay_and_weight_decay_exemptions(trained, family):
    cfg = mmveca.load_config(trained(family).config)
    cfg.optim_wrapper.paramwise_cfg.layer_decay_rate = 0.5
    model = build_model(cfg)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    groups_by_id = {id(parameter): group for group in groups for parameter in group["params"]}
    lr_scales = {"patch_embed": 1 / 8, "cores": 1 / 8, "blocks.0": 1 / 4, "blocks.1": 1 / 2}
    for name, parameter in model.named_parameters():
        group = groups_by_id[id(parameter)]
        expected_lr = cfg.optim_wrapper.optimizer.lr
        for module_name, lr_scale in lr_scales.items():
            if name.startswith(f"backbone.{module_name}"):
                expected_lr *= lr_scale
        assert group["lr"] == pytest.approx(expected_lr), name
        is_exempt = name.endswith(("bias", "step", "tokens", "coords")) or parameter.ndim == 1
        assert (group["weight_decay"] == 0) == is_exempt, name


def test_mmpretrain_layer_decay_constructor_supports_the_backbone(trained):
    from mmpretrain.engine import LearningRateDecayOptimWrapperConstructor

    model = build_model(mmveca.load_config(trained("cls").config))
    constructor = LearningRateDecayOptimWrapperConstructor(
        dict(optimizer=dict(type="SGD", lr=1, weight_decay=0.1)), dict(layer_decay_rate=0.5)
    )
    groups = constructor(model).optimizer.param_groups
    assert {group["lr"] for group in groups} == {1 / 8, 1 / 4, 1 / 2, 1}
