"""`mmveca export` for backbones and classifiers. Tracing is slow, so each test traces once."""

import json
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from support import (
    GATHERED_OPTIONS,
    REFERENCE_CHECKPOINT,
    REPOSITORY_ROOT,
    STORED_FILES,
    build_perturbed_network,
    draw_sample,
    read_json,
    record_calls,
    require_packages,
    require_torch,
    run_command,
    run_failing_command,
)
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import mmveca
from mmveca.predict import export


def require_onnx(test):
    return require_packages("onnx", "onnxscript", "onnxruntime")(require_torch("2.9")(test))


def list_operator_types(path):
    import onnx

    return {node.op_type for node in onnx.load(path).graph.node}


@require_onnx
def test_learned_cores_export_for_any_size_and_only_if_the_outputs_match(monkeypatch):
    programs = []
    record_calls(monkeypatch, "torch.onnx.export", programs)
    command = ["export", REFERENCE_CHECKPOINT, "--cores", 8]
    run_command(*command, "--out", "a.onnx")
    network = mmveca.load_backbone(REFERENCE_CHECKPOINT, active_cores=8)
    run_graph = export.load_onnx_model("a.onnx")
    for shape in ((1, 3, 5, 8), (3, 3, 64, 64), (1, 3, 45, 130)):
        images = torch.randn(shape)
        assert_close(run_graph(images)[0], network(images)[0], atol=1e-4, rtol=0)

    # This graph has 8 core tokens, so it is wrong for a network with 16.
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: programs[0])
    message = run_failing_command(*command[:2], "--cores", 16, "--out", "b.onnx")
    assert "was not written" in message
    assert not Path("b.onnx").exists()


@require_onnx
def test_gathered_cores_export_for_any_size_with_five_bands_and_in_int8():
    dinov2_options = dict(feedforward="gelu", norm_eps=1e-6, still_periods=(0, 4))
    network = build_perturbed_network(**GATHERED_OPTIONS, **dinov2_options, in_channels=5)
    checkpoint_meta = dict(format_version=1, backbone=network.get_options())
    torch.save(dict(state_dict=network.state_dict(), meta=dict(mmveca=checkpoint_meta)), "a.pth")
    run_command("export", "a.pth", "--cores", 6, "--size", 40, "--out", "float.onnx")
    export.quantize_to_int8("float.onnx", "int8.onnx", [torch.randn(1, 5, 40, 40)])
    assert "MatMulInteger" in list_operator_types("int8.onnx")

    network.active_cores = 6
    run_float_graph = export.load_onnx_model("float.onnx")
    run_int8_graph = export.load_onnx_model("int8.onnx")
    for shape in ((1, 5, 4, 4), (1, 5, 5, 8), (2, 5, 45, 130)):
        images = torch.randn(shape)
        expected = network(images)[0]
        assert cosine_similarity(run_float_graph(images)[0], expected).mean() > 0.9999
        assert (run_int8_graph(images)[0] - expected).norm() < 0.1 * expected.norm()


@require_onnx
def test_classifier_exports_from_its_checkpoint_and_keeps_its_scores_in_int8(
    converged_run, monkeypatch
):
    import onnx

    run = converged_run("classification")
    programs = []
    record_calls(monkeypatch, "torch.onnx.export", programs)
    run_command("export", run.checkpoint, "--whole-model", "--out", "model.onnx")
    predictor = mmveca.Predictor(run.checkpoint)
    inputs = predictor.preprocess_image(draw_sample(1)[0])
    (logits,) = export.load_onnx_model("model.onnx")(inputs)
    assert_close(logits, predictor.model(inputs), atol=1e-4, rtol=0)

    # The command still verifies this graph against the model that it builds from the config.
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: programs[0])
    model_files = [run.config, run.checkpoint]
    image_directory = run.config.parent / "data" / "val"
    flags = ["--int8", "--images", image_directory, "--out", "a.onnx"]
    output = run_command("export", *model_files, *flags)
    match = re.search(r"on 15 image\(s\), the outputs moved by ([\d.]+)%, and 100.00%", output)
    assert 0 < float(match[1]) < 10
    assert "MatMulInteger" in list_operator_types("a.onnx")
    run_command("test", *model_files, "--onnx", "a.onnx", "--work-dir", "run", "--out", "int8.json")
    assert read_json("int8.json") == run.scores

    # As in docs/examples/segment_onnx.py, every key without a dot must hold JSON.
    entries = [entry for entry in onnx.load("a.onnx").metadata_props if "." not in entry.key]
    metadata = {entry.key: json.loads(entry.value) for entry in entries}
    assert metadata["bands"] == [1, 2, 3]
    assert bytes(REPOSITORY_ROOT) not in Path("a.onnx").read_bytes()


def test_detector_is_rejected_with_a_flag_that_works(monkeypatch):
    monkeypatch.setattr(export, "export_and_verify", lambda *_: 0.0)
    config = STORED_FILES / "v0.4/detector/config.py"
    checkpoint = STORED_FILES / "v0.4/detector/iter_200.pth"
    assert "--backbone-only" in run_failing_command("export", config, checkpoint)

    command = ["export", checkpoint, "--out", "veca.onnx"]
    message = run_failing_command(*command, "--whole-model")
    advised_flag = re.search(r"(\S+) without --whole-model", message)[1]
    assert "backbone alone" in run_command(*command, advised_flag)


def test_classifier_metadata_describes_its_preprocessing(trained):
    predictor = mmveca.Predictor(trained("cls").checkpoint)
    metadata = json.loads(json.dumps(export.describe_outputs(predictor)))
    assert metadata["resize"] == dict(
        scale=48, edge="short", interpolation="bicubic", backend="pillow"
    )
    rgb = np.random.default_rng(0).integers(0, 256, (96, 192, 3), np.uint8)
    resized = np.asarray(Image.fromarray(rgb).resize((96, 48), Image.Resampling.BICUBIC))
    height, width = metadata["crop"]
    cropped = resized[(48 - height) // 2 :, (96 - width) // 2 :][:height, :width]
    preprocessor = predictor.model.data_preprocessor
    expected = (torch.tensor(cropped).permute(2, 0, 1) - preprocessor.mean) / preprocessor.std
    assert_close(predictor.preprocess_image(rgb)[0], expected)
