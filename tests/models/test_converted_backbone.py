"""A pretrained ViT, by name or as a converted file, as the backbone of a run."""

import shutil
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.runner import Runner
from support import (
    OBJECT_CLASSES,
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    write_segmentation_dataset,
    write_tiff,
)
from torch.testing import assert_close
from vits import write_family_vit

import mmveca
from mmveca.config.flags import Flags
from mmveca.distill import conversion
from mmveca.engine.jobs import build_runner
from mmveca.errors import OptionError
from mmveca.nn import Arch
from mmveca.paths import list_shipped_configs
from mmveca.predict.model_builder import build_model

pytestmark = require_packages("transformers")


@pytest.fixture
def converted_networks(monkeypatch):
    """A list that gets a weak reference to the network of each conversion."""
    references = []
    build_network = conversion.build_gathered_network

    def record_network(vit):
        network = build_network(vit)
        references.append(weakref.ref(network))
        return network

    monkeypatch.setattr(conversion, "build_gathered_network", record_network)
    return references


def write_raster_dataset(root):
    pytest.importorskip("rasterio")
    for split in ("train", "val"):
        write_tiff(root / f"images/{split}/a.tif", torch.randint(255, (3, 32, 32)).byte().numpy())
        write_tiff(root / f"annotations/{split}/a.tif", torch.eye(32).byte().numpy())
    return root


@pytest.mark.parametrize(
    ("config", "family"),
    [
        ("upernet_veca_b_custom.py", "dinov2"),
        ("upernet_veca_b_raster.py", "dinov2 swiglu"),
        ("mask_rcnn_veca_b_custom.py", "dinov3"),
        ("faster_rcnn_veca_b_custom.py", "dinov2"),
        ("veca_b_custom.py", "timm clip"),
    ],
)
def test_converted_file_fits_each_custom_config_without_overrides(small_config, config, family):
    run_command("convert", write_family_vit(family), "--out", "veca.pth")
    options = {}
    if "upernet" in config:
        options["class_names"] = ["a", "b", *OBJECT_CLASSES, "c"]
    if "raster" in config:
        data_root = write_raster_dataset(Path("data"))
    elif "upernet" in config:
        data_root = write_segmentation_dataset(Path("data"), ("train", "val"))
    else:
        data_root = small_config.data[mmveca.load_config(config).default_scope]
    cfg = mmveca.load_config(config, options, data_root=data_root, pretrained="veca.pth")
    runner = build_runner(cfg)
    runner.model.init_weights()

    assert runner.backbone.gathered_cores
    expected = mmveca.load_backbone("veca.pth").state_dict()
    assert_close(dict(runner.backbone.state_dict()), dict(expected))
    assert runner.model.eval().extract_feat(torch.zeros(1, 3, 64, 64))[0].isfinite().all()
    assert "vit, whose licen" in Path(runner.logger.log_file).read_text()


@one_stack
def test_every_shipped_config_adapts_to_a_vits_architecture():
    vit_path = write_family_vit("dinov2 registers")
    for path in list_shipped_configs():
        if path.name.startswith("distill"):
            continue
        cfg = mmveca.load_config(path, pretrained=vit_path)
        if cfg.model.backbone.type != "VECA":
            continue
        cfg = mmveca.resolve(cfg, Flags(has_data=False))
        paramwise_cfg = cfg.optim_wrapper.paramwise_cfg
        depth = Arch.parse(cfg.model.backbone.arch).num_layers
        first_block_factor = paramwise_cfg.get("layer_decay_rate", 1) ** depth
        first_block_lr = paramwise_cfg.backbone_lr * first_block_factor
        assert first_block_lr == pytest.approx(1e-5, rel=0.05), path.name
        with torch.device("meta"):
            model = build_model(cfg)
            features = model.extract_feat(torch.empty(2, 3, 64, 64))
            if "mask2former" not in path.name:  # Its head reads values, which meta tensors lack.
                head_names = ("decode_head", "rpn_head", "head")
                head = next(getattr(model, name) for name in head_names if hasattr(model, name))
                head(features)
        assert model.backbone.gathered_cores, path.name
        assert max(model.backbone.out_indices) == 1, path.name
        is_frozen = not any(parameter.requires_grad for parameter in model.backbone.parameters())
        assert is_frozen == path.name.startswith("linear"), path.name


@pytest.mark.parametrize("family", ["seg", "det", "cls"])
def test_run_converts_its_vit_once_and_then_needs_only_its_checkpoint(
    small_config, tmp_path, converted_networks, family
):
    config = small_config(family, tmp_path)
    vit_path = write_family_vit("dinov2 registers")
    log = run_command("train", config, "--pretrained", vit_path, "--max-iters", 2, "--amp")
    assert "gathered core tokens and a window" in log
    assert [reference() for reference in converted_networks] == [None]  # converted once, and freed
    initial_state = mmveca.load_backbone(vit_path).state_dict()
    shutil.rmtree(vit_path)
    checkpoint = "run/iter_2.pth"
    if family != "cls":  # The classifier's checkpoint holds a moving average.
        trained_state = mmveca.load_backbone(checkpoint).state_dict()
        assert_close(trained_state, initial_state, atol=1e-4, rtol=0)

    log = run_command("test", config, checkpoint, "--cfg-options", "model.backbone.active_cores=8")
    assert "active_cores=8 of 256" in log
    image_path = small_config.data["mmseg"] / "images" / "validation" / "0.jpg"
    run_command("infer", checkpoint, image_path, "--cores", 256, "--out-dir", "out")
    assert "gathered core tokens" in read_json("out/results.json")["network"]
    assert "Resumed from" in run_command("train", config, "--max-iters", 3, "--resume")
    if family == "seg":
        run_command("sweep", config, checkpoint, "--cores", 1, 256)
        assert "gathered core tokens" in Path("run/sweep.md").read_text()
        message = run_failing_command("infer", checkpoint, image_path, "--context", "whole")
        assert "gathered_cores=True" in message


def test_vit_name_works_as_init_cfg_under_the_stock_runner(small_config, tmp_path):
    cfg = Config.fromfile(small_config("seg", tmp_path))
    vit_path = write_family_vit("dinov2")
    cfg.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=vit_path)
    cfg.merge_from_dict({"work_dir": "stock", "train_cfg.max_iters": 2, "param_scheduler": None})
    cfg.default_hooks.pop("curves")
    runner = Runner.from_cfg(cfg)
    backbone = runner.train().backbone

    expected = mmveca.load_backbone(vit_path).state_dict()
    assert_close(backbone.state_dict(), expected, atol=1e-4, rtol=0)
    learning_rates = {}
    for group in runner.optim_wrapper.optimizer.param_groups:
        learning_rates.update(dict.fromkeys(group["params"], group["lr"]))
    assert learning_rates[backbone.final_norm.weight] == pytest.approx(1e-5 / 0.85**2, 0.02)
    with pytest.raises(OptionError, match="a width of 32"):
        mmveca.VECA("base", init_cfg=cfg.model.backbone.init_cfg)


def test_converted_backbone_supports_lora_and_extra_bands():
    from mmpretrain.models import LoRAModel

    vit_path = write_family_vit("dinov2")
    backbone = dict(
        type="VECA",
        init_cfg=dict(type="Pretrained", checkpoint=vit_path),
        in_channels=5,
        rgb_channels=[3, 2, 1],
    )
    lora = LoRAModel(backbone, rank=2, targets=[dict(type="k_proj"), dict(type="fc1")]).eval()
    images = torch.randn(1, 5, 160, 160)
    with torch.no_grad():
        expected = mmveca.load_backbone(vit_path)(images[:, [3, 2, 1]])[0]
        assert F.cosine_similarity(lora(images)[0], expected).mean() > 0.9999

    lora(images)[0].sin().sum().backward()
    gradients = [tensor.grad for name, tensor in lora.named_parameters() if "lora_up" in name]
    assert len(gradients) == 4
    assert all(gradient.any() for gradient in gradients)


def test_missing_weights_error_suggests_download_and_convert(small_config):
    data_root = small_config.data["mmseg"]
    message = run_failing_command("train", "upernet_veca_s_ade20k.py", "--data-root", data_root)
    assert "`mmveca download small`" in message
    assert "`mmveca convert facebook/dinov2-base --out FILE`" in message
