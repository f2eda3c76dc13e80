"""Mask2Former and mmseg's other stock heads, in every prediction mode."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    GATHERED_OPTIONS,
    MICRO_ARCH,
    REPOSITORY_ROOT,
    draw_sample,
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    save_image,
    write_small_config,
)

import mmveca
from mmveca.compat import for_mmcv
from mmveca.config.flags import Flags
from mmveca.engine import jobs
from mmveca.errors import OptionError
from mmveca.predict.model_builder import build_model

HEAD_OPTIONS = {
    "SegformerHead": dict(in_channels=[32] * 4, in_index=[0, 1, 2, 3]),
    "SETRUPHead": dict(in_channels=32, in_index=3, num_convs=1, up_scale=2),
    "DAHead": dict(in_channels=32, in_index=3, pam_channels=4),  # Its forward returns three logits.
}
IMAGE = np.hstack([draw_sample(seed, 64)[0] for seed in range(2)])


def predict_with_mmseg(predictor, image):
    """Return the labels of the model's own `predict` mode."""
    from mmengine.dataset import pseudo_collate

    model = predictor.model
    with torch.no_grad(), predictor._enter_scope():
        batch = model.data_preprocessor(pseudo_collate([predictor._run_pipeline(image)]), False)
        return model(**batch, mode="predict")[0].pred_sem_seg.data[0].numpy()


@one_stack
def test_mask2former_converges_and_predicts_in_every_mode(converged_run):
    run = converged_run("queries")
    run.assert_converged()
    arguments = [run.checkpoint, "--data-root", run.config.parent / "data", "--work-dir", "run"]
    min_miou = run.min_scores["mIoU"] - 5
    for flags in (["--native"], ["--amp"], ["--native", "--tta", "--overlap", 0]):
        run_command("test", *arguments, "--out", "scores.json", *flags)
        assert read_json("scores.json")["mIoU"] > min_miou, flags
    run_command("test", run.config, *arguments, "--tta", "--out", "scores.json")
    assert read_json("scores.json")["mIoU"] > min_miou
    run_command("sweep", *arguments, "--cores", 2, 8)
    assert read_json("run/sweep.json")["points"][1]["score"] == run.scores["mIoU"]

    slide_cfg = dict(mode="slide", crop_size=(32, 32), stride=(24, 24))
    predictor = mmveca.Predictor(run.checkpoint, options={"model.test_cfg": slide_cfg})
    prediction = predictor(IMAGE, probabilities=True)
    assert np.mean(prediction.segmentation == predict_with_mmseg(predictor, IMAGE)) > 0.999
    assert np.allclose(prediction.probabilities.sum(0), 1, atol=1e-5)
    # A softmax of the summed mask probabilities would be nearly uniform.
    assert prediction.probabilities.max() > 0.9

    image_path = save_image(IMAGE, Path("image.png"))
    message = run_failing_command("infer", run.checkpoint, image_path, "--context", "whole")
    assert "--context whole needs" in message
    assert "--backbone-only" in run_failing_command("export", run.checkpoint, "--whole-model")


def load_config_with_head(head_type, directory):
    head = dict(_delete_=True, type=head_type, channels=8, num_classes=2)
    head.update(HEAD_OPTIONS.get(head_type, {}))
    options = {"model.decode_head": head, "model.auxiliary_head": None}
    if head_type == "cascade":
        options.update({"model.type": "CascadeEncoderDecoder", "model.num_stages": 2})
    cfg = mmveca.load_config(write_small_config("upernet_veca_b_ade20k", directory, **options))
    if head_type == "cascade":
        stage_options = dict(in_channels=32, in_index=0, channels=8, num_classes=2)
        cfg.model.decode_head = [
            dict(type="FCNHead", **stage_options),
            dict(type="OCRHead", ocr_channels=4, **stage_options),
        ]
    return cfg


@pytest.mark.parametrize("head_type", [*HEAD_OPTIONS, "cascade"])
def test_stock_head_matches_mmseg_with_resizing_and_with_sliding_windows(tmp_path, head_type):
    cfg = load_config_with_head(head_type, tmp_path)
    torch.save(build_model(cfg).state_dict(), "model.pth")
    predictor = mmveca.Predictor(cfg, "model.pth")
    image = IMAGE[:, :64].copy()
    resized = predictor(image, native=False, probabilities=True)
    windowed = predictor(image, native=True, probabilities=True)
    assert np.array_equal(resized.segmentation, predict_with_mmseg(predictor, image))
    assert np.allclose(resized.probabilities, windowed.probabilities, atol=1e-6)
    threshold = float(np.median(resized.probabilities[1]))
    for native in (False, True):
        assert 0.3 < predictor(image, native=native, threshold=threshold).segmentation.mean() < 0.7


@pytest.mark.skipif(not for_mmcv.uses_fallback_ops(), reason="mmcv is compiled")
def test_deformable_attention_falls_back_to_torch_on_a_gpu(monkeypatch):
    from mmcv.ops import multi_scale_deform_attn as module

    class FakeCudaTensor(torch.Tensor):
        is_cuda = True

    attention = module.MultiScaleDeformableAttention(8, 2, 1).eval()
    queries = torch.randn(4, 1, 8)
    cuda_queries = queries.as_subclass(FakeCudaTensor)
    geometry = dict(reference_points=torch.rand(1, 4, 1, 2), spatial_shapes=torch.tensor([[2, 2]]))
    monkeypatch.setattr(module, "IS_CUDA_AVAILABLE", True)
    with pytest.raises(NotImplementedError, match="compiled mmcv"):
        attention(cuda_queries, **geometry)
    for_mmcv.patch_deformable_attention(module)
    assert torch.equal(attention(cuda_queries, **geometry), attention(queries, **geometry))


def load_small_dpt_config(small_config, directory):
    """Return the documented DPT example, with the data of a small config and a narrow head."""
    example = mmveca.load_config(REPOSITORY_ROOT / "docs/examples/dpt.py")
    cfg = mmveca.load_config(small_config("seg", directory))
    cfg.model = example.model
    cfg.optim_wrapper = example.optim_wrapper
    cfg.model.data_preprocessor.size = (64, 64)
    cfg.model.decode_head.update(channels=8, post_process_channels=[8] * 4)
    return cfg


def test_documented_dpt_takes_the_width_of_its_weights_and_trains(small_config, tmp_path):
    cfg = load_small_dpt_config(small_config, tmp_path)
    mmveca.VECA(MICRO_ARCH, **GATHERED_OPTIONS).save_pretrained("backbone")
    assert cfg.model.backbone.pop("output_cls_token") is True  # The resolver must restore it.
    runner = jobs.train(cfg, Flags(pretrained="backbone", max_iters=1))
    readout = runner.model.decode_head.reassemble_blocks.readout_projects[0][0]
    assert readout.in_features == 2 * MICRO_ARCH["embed_dims"]

    predictor = mmveca.Predictor("run")
    image = IMAGE[:, :64].copy()
    expected = predict_with_mmseg(predictor, image)
    assert np.array_equal(predictor(image).segmentation, expected)
    assert np.array_equal(predictor(image, native=True).segmentation, expected)


def test_dpt_without_class_tokens_names_the_option(mmseg_scope):
    from mmseg.registry import MODELS

    head = dict(type="DPTHead", in_channels=[32] * 4, embed_dims=32, channels=8, num_classes=2)
    head.update(in_index=[0, 1, 2, 3], input_transform="multiple_select", readout_type="project")
    backbone = dict(type="VECA", arch=MICRO_ARCH, out_indices=(0, 0, 1, 1))
    model = MODELS.build(dict(type="EncoderDecoder", backbone=backbone, decode_head=head))
    with pytest.raises(OptionError, match="output_cls_token=True"):
        model(torch.zeros(2, 3, 32, 32), mode="tensor")


def test_class_tokens_are_rejected_before_a_neck(small_config, tmp_path):
    config = small_config("seg", tmp_path, **{"model.backbone.output_cls_token": True})
    assert "model.neck is a Feature2Pyramid" in run_failing_command("train", config)
