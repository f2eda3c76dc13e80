"""The export of whole models to ONNX."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from convergence import MINIMAL_TRANSFORMS, SEGMENTOR_OPTIONS, train_and_score
from inference_support import RGB_IMAGE
from support import (
    REPOSITORY_ROOT,
    call_cli,
    one_stack,
    read_json,
    require_packages,
    require_torch,
    run_command,
    write_segmentation_dataset,
)

import mmveca
from mmveca.data.sets.synthetic import CLASS_COLORS
from mmveca.predict import export

pytestmark = [one_stack, require_packages("onnxruntime", "onnxscript"), require_torch("2.9")]


def train_two_level_upernet(directory):
    """Train a UperNet head on two levels with one pooling branch. Tracing each takes seconds."""
    data_root = write_segmentation_dataset(directory / "data", ("train", "val"), (16, 4))
    options = {
        **SEGMENTOR_OPTIONS,
        "model.decode_head.in_channels": [32, 32],
        "model.decode_head.in_index": [0, 3],
        "model.decode_head.pool_scales": (3,),
        "class_names": list(CLASS_COLORS),
        "train_dataloader.dataset.pipeline": [dict(type=name) for name in MINIMAL_TRANSFORMS],
        "train_dataloader.dataset.reduce_zero_label": True,
        "test_dataloader.dataset.reduce_zero_label": True,
    }
    return train_and_score("upernet_veca_b_custom", directory, data_root, 30, [], options)


def test_exported_upernet_accepts_any_size_and_matches_infer_and_test(tmp_path, monkeypatch):
    config, checkpoint, scores = train_two_level_upernet(tmp_path)
    assert scores["mIoU"] > 20  # predicting one class everywhere scores under 10
    monkeypatch.setattr(export, "MAX_EMBEDDED_WEIGHT_BYTES", 1000)  # force external weights
    run_command("export", checkpoint, "--whole-model", "--size", 64, 160, "--out", "out/model.onnx")
    assert sorted(os.listdir("out")) == ["model.onnx", "model.onnx.data"]

    predictor = mmveca.Predictor(checkpoint)
    example = runpy.run_path(str(REPOSITORY_ROOT / "docs" / "examples" / "segment_onnx.py"))
    for image in (RGB_IMAGE, RGB_IMAGE[:40, :100]):
        labels = example["segment"]("out/model.onnx", image)
        assert np.mean(labels == predictor(image.copy(), native=True).segmentation) > 0.9995

    run_graph = export.load_onnx_model("out/model.onnx")
    for shape in ((1, 3, 64, 160), (3, 3, 32, 32), (1, 3, 288, 96)):
        images = torch.randn(shape)
        expected = predictor.model.encode_decode(images, [dict(img_shape=shape[2:])])
        tolerance = 1e-4 * float(expected.abs().max())
        torch.testing.assert_close(run_graph(images)[0], expected, atol=tolerance, rtol=0)
    assert run_graph(torch.randn(1, 3, 45, 77))[0].shape == (1, 6, 45, 77)

    flags = ["--onnx", "out/model.onnx", "--work-dir", "test", "--out", "scores.json"]
    run_command("test", config, checkpoint, *flags)
    assert read_json("scores.json") == pytest.approx(scores, abs=0.05)


def test_unreadable_int8_image_fails_before_the_export(trained, monkeypatch):
    monkeypatch.setattr(export, "export_and_verify", lambda *_: pytest.fail("the export ran"))
    Path("bad.png").write_text("no image")
    flags = ["--whole-model", "--int8", "--images", "bad.png"]
    status, _, stderr = call_cli("export", trained("seg").checkpoint, *flags)
    assert status == 1
    assert "bad.png" in stderr
