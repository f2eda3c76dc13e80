"""The linear probes for segmentation and depth, and the table of `reproduce probes`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from convergence import write_depth_dataset
from PIL import Image
from support import (
    MICRO_ARCH,
    REPOSITORY_ROOT,
    build_perturbed_network,
    draw_sample,
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_random_vit,
    write_segmentation_dataset,
    write_small_config,
)
from torch.testing import assert_close

import mmveca
from mmveca.research import probes


def test_depth_probe_converges_and_writes_depths_in_meters(converged_run):
    run = converged_run("depth")
    run.assert_converged()
    data_root = run.config.parent / "data"
    run_command("infer", run.checkpoint, data_root / "images/test", "--out-dir", "out")
    actual = np.asarray(Image.open(next(Path("out/depths").glob("study_0*.tif"))))
    expected = np.asarray(Image.open(data_root / "annotations/test/study_0.png")) / 1000
    assert actual.dtype == np.float32
    assert np.median(np.abs(actual / expected.clip(1) - 1)) < 0.2
    assert len(list(Path("out/overlays").iterdir())) == 6


def test_sweep_recommends_the_core_count_with_the_lowest_depth_error(converged_run):
    run = converged_run("depth")
    flags = ["--work-dir", "run", "--cores", 1, 8, "--max-drop", 0]
    log = run_command("sweep", run.config, run.checkpoint, *flags)
    errors = {point["cores"]: point["score"] for point in read_json("run/sweep.json")["points"]}
    assert errors[8] == pytest.approx(run.scores["rmse"])
    assert f"active_cores={min(errors, key=errors.get)}" in log


@require_packages("onnxscript")
def test_exported_depth_model_has_the_same_score(converged_run):
    run = converged_run("depth")
    run_command("export", run.checkpoint, "--whole-model", "--out", "depth.onnx")
    assert bytes(REPOSITORY_ROOT) not in Path("depth.onnx").read_bytes()
    run_command("test", run.config, run.checkpoint, "--onnx", "depth.onnx", "--out", "scores.json")
    assert read_json("scores.json")["rmse"] == pytest.approx(run.scores["rmse"], abs=1e-3)


@pytest.mark.parametrize("size", ["s", "b", "l"])
def test_probe_config_freezes_every_layer(size):
    backbone = mmveca.load_config(f"linear_veca_{size}_ade20k").model.backbone
    with torch.device("meta"):
        network = mmveca.VECA(backbone["arch"], frozen_stages=backbone["frozen_stages"])
    assert not any(parameter.requires_grad for parameter in network.parameters())


def load_state_dict(path):
    return torch.load(path)["state_dict"]


def test_jointly_trained_probe_equals_a_separate_run_and_keeps_its_core_count(tmp_path):
    network = build_perturbed_network(MICRO_ARCH, max_cores=64, patch_size=16)
    torch.save(network.state_dict(), "backbone.pth")
    data_root = write_segmentation_dataset(Path("data"), ("training", "validation"), (4, 2))
    zero_init = dict(type="Constant", val=0, override=dict(name="conv_seg"))
    options = {
        "model.decode_head.dropout_ratio": 0,
        "model.decode_head.init_cfg": zero_init,
        "param_scheduler": [],
    }
    config = write_small_config("linear_veca_b_ade20k", tmp_path, data_root, **options)
    command = ["train", config, "--pretrained", "backbone.pth", "--max-iters", 3, "--work-dir"]
    run_command(*command, "joint", "--cfg-options", "probe_cores=8,64")
    run_command(*command, "single", "--cfg-options", "model.backbone.active_cores=8")
    probe_8 = load_state_dict("joint/probe_8.pth")
    probe_64 = load_state_dict("joint/probe_64.pth")
    assert_close(probe_8, load_state_dict("single/iter_3.pth"))
    classifier_key = "decode_head.conv_seg.weight"
    assert not torch.equal(probe_8[classifier_key], probe_64[classifier_key])

    dumped_config = Path("joint", Path(config).name)
    override = ["--cfg-options", "model.backbone.active_cores=16"]
    for arguments, expected_core_count in (
        ([config, "joint/probe_8.pth"], 8),
        ([config, "single/iter_3.pth"], 8),
        ([dumped_config, "joint/probe_8.pth"], 8),
        ([config, "joint/probe_8.pth", "--cfg-options", "probe_cores=8,64"], 8),
        ([dumped_config, "joint/probe_8.pth", *override], 16),
        ([dumped_config, "joint/iter_3.pth"], 64),
    ):
        assert f"active_cores={expected_core_count} of 64" in run_command("test", *arguments)
    assert mmveca.Predictor(dumped_config, "joint/probe_8.pth").model.backbone.active_cores == 8


def write_pascal_datasets(root):
    """Write Pascal VOC and Pascal Context. Each split lists one image twice."""
    for year, list_directory, mask_directories in (
        ("2012", "Segmentation", ("SegmentationClass", "SegmentationClassAug")),
        ("2010", "SegmentationContext", ("SegmentationClassContext",)),
    ):
        directory = Path(root, "VOCdevkit", f"VOC{year}")
        (directory / "ImageSets" / list_directory).mkdir(parents=True)
        for name in ("train", "aug", "val"):
            image, mask = draw_sample(name)
            save_image(image, directory / "JPEGImages" / f"{name}.jpg")
            list_path = directory / "ImageSets" / list_directory / f"{name}.txt"
            list_path.write_text(f"{name}\n{name}\n")
            for mask_directory in mask_directories:
                save_image(mask, directory / mask_directory / f"{name}.png")


@one_stack
def test_reproduce_probes_reports_each_available_dataset_with_its_caveats(monkeypatch):
    write_pascal_datasets("data")
    write_depth_dataset(Path("data/nyu"))
    executed_commands = []

    def run_in_process(command):
        """Skip the cost of starting an interpreter for each command."""
        executed_commands.append(command)
        run_command(*command[3:])

    monkeypatch.setattr(probes, "run_subprocess", run_in_process)
    command = ["reproduce", "probes", "--pretrained", write_random_vit(Path("vit"))]
    command += ["--cores", 1, 8, "--max-iters", 1, "--work-dir", "run", "--cfg-options"]
    for split in ("train", "val", "test"):
        command.append(f"{split}_dataloader.num_workers=0")
        command.append(f"{split}_dataloader.persistent_workers=False")
    assert "linear_veca_b_context.py" in run_command(*command, "--dry-run")
    assert not Path("run").exists()
    # Each dataset takes one training and two tests for VECA, and one of each for the dense ViT.
    # The second call must repeat none of them.
    for _ in range(2):
        report = run_command(*command)
        assert len(executed_commands) == 3 * (3 + 2)
    assert re.search(r"No data was found for imagenet \(data/imagenet\), ade20k", report)
    assert re.search(r"context, mIoU +\| the paper's, quoted \| +\| 53.30 +\| 57.74", report)

    results = read_json("run/probes.json")["results"]
    assert f"{results['voc']['scores']['8']:.2f}" in report
    assert results["voc"]["dense"] == read_json("run/voc_dense/tests/0.json")["mIoU"]
    # Any tiny dataset is "Not comparable", so check the reasons, and that none is spurious.
    for name, image_counts in (
        ("voc", "4 / 2 images, not the official 10,582 / 1,449"),
        ("context", "2 / 2 images, not the official 4,998 / 5,105"),
    ):
        caveats = results[name]["caveats"]
        phrases = [image_counts, "schedule", "effective batch is 2", "BatchNorm", "converted ViT"]
        assert len(caveats) == len(phrases), caveats
        for caveat, phrase in zip(caveats, phrases, strict=True):
            assert phrase in caveat
        heading = f"{name}: **Not comparable** with the published scores:"
        assert f"{heading}\n\n- the data has {image_counts}" in report
    assert "other weights, cores or options" in run_failing_command(*command, "--cores", 4)
