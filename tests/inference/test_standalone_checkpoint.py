"""Prediction from a checkpoint alone, with the config that it stores."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    STORED_FILES,
    draw_sample,
    one_stack,
    read_json,
    record_calls,
    run_command,
    run_failing_command,
    save_image,
)

import mmveca
from mmveca.checkpoints.writing import convert_to_builtin_types
from mmveca.config import stored
from mmveca.config.sizes import fill_sizes
from mmveca.config_tree import get_type_name
from mmveca.paths import list_shipped_configs
from mmveca.predict.model_builder import build_model


@pytest.fixture
def image_path():
    return save_image(draw_sample(7)[0], Path("images/a.png"))


def run_infer(*model_files, out_dir):
    """Predict `images`, and return the entries of results.json and the bytes of each PNG."""
    run_command("infer", *model_files, "--min-score", 0, "--out-dir", out_dir, "images")
    pngs = [path.read_bytes() for path in sorted(Path(out_dir).rglob("*.png"))]
    return read_json(f"{out_dir}/results.json")["results"], pngs


@pytest.mark.parametrize("family", ["seg", "det", "cls"])
def test_checkpoint_alone_predicts_as_it_does_with_its_config(trained, image_path, family):
    config, checkpoint, _ = trained(family)
    published = run_command("publish", checkpoint, "published").strip()
    entries, pngs = run_infer(config, checkpoint, out_dir="with_config")
    assert entries
    assert pngs
    for path in (checkpoint, published):
        assert run_infer(path, out_dir="standalone") == (entries, pngs)
    assert mmveca.Predictor(published)(image_path).overlay().size == (64, 48)


@pytest.mark.parametrize("has_config", [False, True])
def test_infer_and_predictor_read_the_checkpoint_once(trained, image_path, monkeypatch, has_config):
    config, checkpoint, _ = trained("seg")
    model_files = [config, checkpoint] if has_config else [checkpoint]
    loaded_checkpoints = []
    record_calls(monkeypatch, "torch.load", loaded_checkpoints)
    run_command("infer", *model_files, image_path, "--out-dir", "out")
    assert len(loaded_checkpoints) == 1
    mmveca.Predictor(*model_files)
    assert len(loaded_checkpoints) == 2


@pytest.mark.parametrize("flags", [[], ["--whole-model"]])
def test_export_reads_the_checkpoint_once(trained, monkeypatch, flags):
    checkpoint = trained("seg").checkpoint
    monkeypatch.setattr("mmveca.predict.export.export_and_verify", lambda *_: 0.0)
    loaded_checkpoints = []
    record_calls(monkeypatch, "torch.load", loaded_checkpoints)
    run_command("export", checkpoint, *flags)
    assert len(loaded_checkpoints) == 1


@pytest.mark.parametrize("neck_type", ["mmdet.FPN", "mmdet.models.necks.fpn.FPN"])
def test_stored_type_keeps_its_toolbox_scope(small_config, tmp_path, image_path, neck_type):
    neck = dict(_delete_=True, type=neck_type, in_channels=[32] * 4, out_channels=32, num_outs=4)
    config = small_config("seg", tmp_path, **{"model.neck": neck})
    run_command("train", config, "--max-iters", 1)
    predictor = mmveca.Predictor("run/iter_1.pth")
    assert type(predictor.model.neck).__module__ == "mmdet.models.necks.fpn"  # mmseg has an FPN too
    expected = mmveca.Predictor(config, "run/iter_1.pth")(image_path)
    assert np.array_equal(predictor(image_path).segmentation, expected.segmentation)


def test_overlay_uses_the_stored_palette(trained):
    checkpoint = trained("seg").checkpoint
    prediction = mmveca.Predictor(checkpoint)(np.zeros((48, 64, 3), np.uint8))
    palette = torch.load(checkpoint)["meta"]["dataset_meta"]["palette"]
    color = np.array(palette[prediction.segmentation[-1, -1]])
    assert np.asarray(prediction.overlay())[-1, -1] == pytest.approx(0.55 * color, abs=1)


@one_stack
@pytest.mark.parametrize("path", list_shipped_configs(), ids=lambda path: path.stem)
def test_every_shipped_veca_model_builds_from_allowed_types(path):
    cfg = mmveca.load_config(path, pretrained="none")
    fill_sizes(cfg)
    description = convert_to_builtin_types([cfg.model, stored.describe_inference(cfg)])
    if get_type_name(cfg.model) == "VECADistiller" or cfg.model.backbone.type != "VECA":
        disallowed_type = cfg.model.type if "teacher" in cfg.model else cfg.model.backbone.type
        with pytest.raises(stored.DisallowedNameError, match=f"^{disallowed_type!r}$"):
            stored.sanitize_config(description)
    else:
        cfg.model = stored.sanitize_config(description)[0]
        with torch.device("meta"):
            assert isinstance(build_model(cfg).backbone, mmveca.VECA)


@pytest.mark.parametrize(
    "modify_metadata",
    [
        lambda metadata: metadata["model"]["neck"].update(type="untrusted.Neck"),
        lambda metadata: metadata["model"]["neck"].update(type="untrusted.FPN"),
        lambda metadata: metadata["model"]["decode_head"].update(_scope_="untrusted"),
        lambda metadata: metadata.update(scope="untrusted"),
        lambda metadata: metadata["inference"]["pipeline"].insert(0, dict(type="untrusted.step")),
        lambda metadata: metadata["inference"]["pipeline"].insert(0, dict(type="Lambda")),
    ],
)
def test_module_named_by_a_checkpoint_is_not_imported(
    trained, image_path, monkeypatch, tmp_path, modify_metadata
):
    Path("untrusted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = torch.load(trained("seg").checkpoint)
    modify_metadata(checkpoint["meta"]["mmveca"])
    torch.save(checkpoint, "modified.pth")
    message = run_failing_command("infer", "modified.pth", image_path)
    assert "not on the list of types that are safe" in message
    assert "untrusted" not in sys.modules


@pytest.mark.parametrize("name", ["iter_2.pth", "published-7458135a.pth"])
def test_checkpoint_of_release_0_1_asks_for_a_config_and_opens_with_it(image_path, name):
    directory = shutil.copytree(STORED_FILES / "v0.1", Path("v0.1"))
    assert "upernet_veca_b_custom.py" in run_failing_command("infer", directory / name, image_path)
    run_command("infer", directory / "config.py", directory / name, image_path, "--out-dir", "out")
    assert {Image.open(path).size for path in Path("out").rglob("*.png")} == {(64, 48)}


def test_backbone_file_or_config_is_rejected_as_a_model(trained, image_path):
    backbone_file = STORED_FILES / "tiny_checkpoint.pt"
    assert "--pretrained" in run_failing_command("infer", backbone_file, image_path)
    assert "is a config" in run_failing_command("infer", trained("seg").config, image_path)
    with pytest.raises(ValueError, match="is a config"):
        mmveca.Predictor(trained("seg").config)


def test_class_weight_path_is_dropped_from_a_stored_config():
    loss = dict(type="CrossEntropyLoss", class_weight="weights.pkl")
    assert stored.sanitize_config(loss)["class_weight"] is None
