"""The default learning rates of a converted backbone, and the log line that reports them."""

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from support import GATHERED_OPTIONS, MICRO_ARCH, build_perturbed_network

import mmveca
from mmveca.config.flags import Flags
from mmveca.engine import optim
from mmveca.predict.model_builder import build_model


@pytest.fixture
def converted_path():
    network = build_perturbed_network(
        dict(MICRO_ARCH, num_layers=12), **GATHERED_OPTIONS, patch_size=16, max_cores=64
    )
    metadata = dict(backbone=network.get_options(), teacher=dict(name="a ViT", steps=0))
    torch.save(dict(state_dict=network.state_dict(), meta=dict(mmveca=metadata)), "converted.pth")
    return "converted.pth"


def resolve_config(name, pretrained, options=None):
    cfg = mmveca.load_config(name, options, pretrained=pretrained)
    return mmveca.resolve(cfg, Flags(has_data=False))


def describe_learning_rates(model, optim_wrapper_cfg):
    groups = build_optim_wrapper(model, optim_wrapper_cfg).optimizer.param_groups
    return optim._describe_learning_rates(groups, model.backbone)


@pytest.mark.parametrize(
    ("name", "layer_decay_rate", "expected"),
    [
        ("upernet_veca_b_ade20k", None, "head 6e-05, last block 5.1e-05, first block 8.53e-06."),
        ("mask_rcnn_veca_b_coco", None, "head 0.0001, last block 7e-05, first block 1.38e-06."),
        ("mask_rcnn_veca_b_coco", 1.0, "head 0.0001, last block 1e-05, first block 1e-05."),
        ("mask_rcnn_veca_b_coco", 0.9, "head 0.0001, last block 3.15e-05, first block 9.89e-06."),
    ],
)
def test_the_first_block_trains_at_1e_5_or_less(converted_path, name, layer_decay_rate, expected):
    options = {}
    if layer_decay_rate:
        options["optim_wrapper.paramwise_cfg.layer_decay_rate"] = layer_decay_rate
    cfg = resolve_config(name, converted_path, options)
    model = build_model(cfg)
    assert describe_learning_rates(model, cfg.optim_wrapper) == f"Learning rates: {expected}"

    # A toolbox's own runner builds the optimizer from a config that was never resolved.
    del cfg.optim_wrapper.paramwise_cfg.backbone_lr
    model.backbone = mmveca.VECA(init_cfg=dict(type="Pretrained", checkpoint=converted_path))
    assert describe_learning_rates(model, cfg.optim_wrapper) == f"Learning rates: {expected}"


@pytest.mark.parametrize("form", [{}, GATHERED_OPTIONS], ids=["learned", "gathered"])
def test_save_pretrained_keeps_the_default_learning_rate(form):
    network = build_perturbed_network(
        dict(MICRO_ARCH, num_layers=12), **form, patch_size=16, max_cores=64
    )
    metadata = dict(backbone=network.get_options(), teacher=dict(name="a ViT", steps=9))
    torch.save(dict(state_dict=network.state_dict(), meta=dict(mmveca=metadata)), "converted.pth")
    mmveca.load_backbone("converted.pth").save_pretrained("saved")
    for source in ("converted.pth", "saved"):
        cfg = resolve_config("upernet_veca_b_ade20k", source)
        assert cfg.optim_wrapper.paramwise_cfg.backbone_lr == 6e-5


def test_a_dumped_config_keeps_its_learning_rate(converted_path):
    cfg = resolve_config("mask_rcnn_veca_b_coco", converted_path)
    cfg.optim_wrapper.paramwise_cfg.backbone_lr = 1e-5  # as release 0.4 wrote it
    cfg.dump("dump.py")
    assert resolve_config("dump.py", None).optim_wrapper.paramwise_cfg.backbone_lr == 1e-5


def test_the_log_names_frozen_blocks(trained):
    assert "Learning rates: head 6e-05, last block 5.1e-05, first block 4.3" in trained("seg").log
    cfg = mmveca.load_config(trained("seg").config, {"model.backbone.frozen_stages": 1})
    description = describe_learning_rates(build_model(cfg), cfg.optim_wrapper)
    assert description.endswith("last block 5.1e-05, first block frozen.")
