"""The backbone in mmseg, mmdet and mmpretrain."""

import importlib
import re

import pytest
import torch
from mmengine.registry import DefaultScope
from support import (
    MICRO_ARCH,
    REPOSITORY_ROOT,
    hide_packages_except,
    read_json,
    run_command,
    run_python,
)
from torch.testing import assert_close

import mmveca
from mmveca.config.replacement import STOCK_LOADER_TYPES
from mmveca.engine.runner import VECARunner
from mmveca.errors import OptionError
from mmveca.predict.model_builder import build_model
from mmveca.tasks.detection import Detection


@pytest.mark.parametrize("toolbox", ["mmseg", "mmdet", "mmpretrain"])
def test_each_toolbox_registry_builds_the_backbone(toolbox):
    registry = importlib.import_module(f"{toolbox}.registry").MODELS
    assert isinstance(registry.build(dict(type="VECA", arch=MICRO_ARCH)), mmveca.VECA)


def test_invalid_backbone_options_are_rejected_with_a_fix():
    with pytest.raises(OptionError, match="Did you mean 'drop_path_rate'"):
        mmveca.VECA(MICRO_ARCH, drop_path=0.1)
    with pytest.raises(OptionError, match="pretrained=None"):
        mmveca.VECA(MICRO_ARCH, pretrained="open-mmlab://resnet50_v1c")
    with pytest.raises(OptionError, match="init_cfg must be"):
        mmveca.VECA(MICRO_ARCH, init_cfg=dict(type="Pretrained", checkpont="a.pt"))


@pytest.mark.parametrize("family", ["cls", "seg", "det"])
def test_runner_initialization_keeps_the_distilled_weights(trained, family):
    source = trained("distill").checkpoint
    cfg = mmveca.load_config(trained(family).config, {"work_dir": "run"}, pretrained=source)
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=0)
    cfg.param_scheduler = None
    model = VECARunner.from_cfg(cfg).train()
    stored = torch.load(source)["state_dict"]
    for key, tensor in model.backbone.state_dict().items():
        assert torch.equal(tensor, stored[f"backbone.{key}"]), key


def test_toolbox_inference_apis_run_an_unresolved_config(trained, small_config):
    from mmdet.apis import inference_detector, init_detector
    from mmpretrain.apis import ImageClassificationInferencer
    from mmpretrain.apis import init_model as init_classifier
    from mmseg.apis import inference_model, init_model

    image_path = str(small_config.data["mmseg"] / "images" / "validation" / "0.jpg")

    def get_files(family):
        return str(trained(family).config), str(trained(family).checkpoint)

    def predict_with_mmveca(family):
        return mmveca.Predictor(*get_files(family), device="cpu", min_score=0)(image_path)

    result = inference_model(init_model(*get_files("seg"), device="cpu"), image_path)
    assert_close(result.pred_sem_seg.data[0].numpy(), predict_with_mmveca("seg").segmentation)

    config, checkpoint = get_files("det")
    # The own-data config leaves the neck's width to the resolver.
    cfg = mmveca.load_config(config, {"model.neck.in_channels": MICRO_ARCH["embed_dims"]})
    result = inference_detector(init_detector(cfg, checkpoint, device="cpu"), image_path)
    assert len(result.pred_instances) > 0
    assert_close(result.pred_instances.scores.numpy(), predict_with_mmveca("det").scores)

    with DefaultScope.overwrite_default_scope("mmpretrain"):
        classifier = init_classifier(*get_files("cls"), device="cpu")
        (result,) = ImageClassificationInferencer(classifier)(image_path)
    assert result["pred_score"] == pytest.approx(predict_with_mmveca("cls").scores[0])


@pytest.mark.parametrize("detector", ["Float32BoxMaskRCNN", "MaskRCNN"])
def test_boxes_keep_fp32_precision_under_bf16(trained, detector):
    model = build_model(mmveca.load_config(trained("det").config, {"model.type": detector}))
    images = torch.randn(1, 3, 64, 1200)
    rois = []
    for extractor in (model.roi_head.bbox_roi_extractor, model.roi_head.mask_roi_extractor):
        for layer in extractor.roi_layers:
            layer.register_forward_pre_hook(lambda _layer, inputs: rois.append(inputs[1]))
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            (result,) = model(images, [Detection().make_dummy_sample(images)], mode="predict")
        losses = model.train()(images, [Detection().make_dummy_sample(images)], mode="loss")
    model.parse_losses(losses)[0].backward()
    for boxes in (torch.cat(rois), result.pred_instances.bboxes):
        assert boxes.dtype == torch.float32
        assert (boxes != boxes.bfloat16()).any()
    assert model.backbone.cores.tokens.grad.isfinite().all()


def test_detections_do_not_depend_on_the_other_images(trained):
    config, checkpoint, _ = trained("det")

    def detect_in_image_1(name, *options):
        options = [f"test_evaluator.outfile_prefix={name}", *options]
        run_command("test", config, checkpoint, "--work-dir", "run", "--cfg-options", *options)
        return [result for result in read_json(f"{name}.segm.json") if result["image_id"] == 1]

    expected = detect_in_image_1("single", "test_dataloader.dataset.indices=[1]")
    assert expected
    assert detect_in_image_1("all") == expected
    batched = detect_in_image_1("batched", "test_dataloader.batch_size=3")
    expected_scores = [result["score"] for result in expected]
    assert [result["score"] for result in batched] == pytest.approx(expected_scores, abs=1e-5)


STOCK_RUNNER_SCRIPT = """
import sys, torch
from mmengine import Config
from mmengine.runner import Runner

def build_runner(**options):
    cfg = Config.fromfile("stock.py", format_python_code=False)  # yapf is slow.
    cfg.merge_from_dict(options)
    return Runner.from_cfg(cfg)

model = build_runner().train().eval()
features = model.extract_feat(torch.zeros(1, 3, 128, 128))
print("actual", [128 // feature.shape[-1] for feature in features])
if hasattr(model, "rpn_head"):
    print("declared", [stride for stride, _ in model.rpn_head.prior_generator.strides])
build_runner(load_from="run/iter_2.pth", resume=True).train()
build_runner(load_from="run/iter_3.pth").test()
"""
SMALL_RUN_OVERRIDES = """
work_dir = "run"
model["backbone"].update(arch={arch}, init_cfg=None)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=3, val_interval=9)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=2), logger=dict(interval=1))
log_processor = dict(by_epoch=False)
"""


@pytest.mark.parametrize(
    ("family", "example"),
    [pytest.param("seg", "upernet", marks=pytest.mark.one_stack), ("det", "mask_rcnn")],
)
def test_documented_example_trains_with_the_stock_runner(small_config, tmp_path, family, example):
    snippet = (REPOSITORY_ROOT / "docs" / "examples" / f"{example}.py").read_text()
    for original, reduced in (("768", "32"), ("(3, 5, 7, 11)", "(0, 0, 1, 1)")):
        snippet = snippet.replace(original, reduced)
    small_cfg = mmveca.load_config(small_config(family, tmp_path)).to_dict()
    text = snippet + SMALL_RUN_OVERRIDES.format(arch=MICRO_ARCH)
    for key in ("train_dataloader", "val_dataloader", "test_dataloader"):
        text += f"{key} = {small_cfg[key]!r}\n".replace("Checked", "")
    for loader_type, stock_type in STOCK_LOADER_TYPES.items():
        text = text.replace(loader_type, stock_type)
    if family == "seg":
        text += "model['decode_head']['channels'] = 8\n"
        text += "model['data_preprocessor'] = dict(size=(64, 64))\n"
    else:
        path = str(small_config.data["mmdet"] / "annotations" / "instances_val2017.json")
        text += f"val_evaluator = test_evaluator = dict(ann_file={path!r})\n"
        for key in ("roi_head", "rpn_head", "train_cfg", "test_cfg"):
            text += f"model[{key!r}] = {small_cfg['model'][key]!r}\n"
        text += "model['neck']['out_channels'] = 8\n"
    (tmp_path / "stock.py").write_text(text)

    log = run_python("-c", STOCK_RUNNER_SCRIPT, env=hide_packages_except(f"mm{family}"))
    if family == "seg":
        assert "actual [4, 8, 16, 32]" in log
    else:
        assert "actual [4, 8, 16, 32, 64]" in log
        assert "declared [4, 8, 16, 32, 64]" in log
    core_counts = re.findall(r"\(train\) \[(\d)/3\].* cores: (\d+)", log)
    assert [step for step, _ in core_counts] == ["1", "2", "3", "3"]
    assert core_counts[2] == core_counts[3]
    assert "(test) [3/3]" in log
    assert mmveca.load_backbone("run/iter_3.pth").arch.num_heads == 2
