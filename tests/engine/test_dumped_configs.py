"""Dumped configs under the toolboxes' own APIs, and combinations of the evaluation options."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from convergence import MINIMAL_TRANSFORMS, SEGMENTOR_OPTIONS, train_and_score
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner
from mmseg.models import EncoderDecoder
from PIL import Image
from support import (
    STORED_FILES,
    draw_sample,
    one_stack,
    read_json,
    require_torch,
    run_command,
    run_failing_command,
    save_image,
    write_segmentation_dataset,
)

import mmveca
from mmveca.data.pixels.rgb import read_rgb_array
from mmveca.engine import jobs

V02 = STORED_FILES / "v0.2"
BINARY_CLASS_OPTIONS = dict(class_names=["rest", "sky"])
IMAGE_PATH = "data/images/val/0.jpg"


@pytest.fixture
def data_root():
    """Write the dataset on which the runs in `V02` were trained, at their relative path."""
    return write_segmentation_dataset(Path("data"), ("train", "val"))


def write_binary_dataset(foreground_value=1):
    root = write_segmentation_dataset(Path("data").absolute(), ("train", "val"), (16, 4))
    for path in root.glob("annotations/*/*.png"):
        is_foreground = np.asarray(Image.open(path)) == 1
        save_image(is_foreground.astype(np.uint8) * foreground_value, path)
    return root


def get_stored_run(run_name):
    return V02 / run_name / "config.py", V02 / run_name / "iter_30.pth"


def get_dump_and_checkpoint(run):
    return str(run.checkpoint.with_name("config.py")), str(run.checkpoint)


def count_differences(data_sample, expected_labels):
    return (data_sample.pred_sem_seg.data[0].numpy() != expected_labels).sum()


@pytest.mark.parametrize("run_name", [pytest.param("run", marks=one_stack), "raster_run"])
def test_run_of_release_0_2_predicts_scores_and_resumes(data_root, run_name):
    """The files are never regenerated: a change that breaks this test needs a migration."""
    config, checkpoint = get_stored_run(run_name)
    expected = np.load(V02 / "expected.npz")
    file_lists = [[config, checkpoint], [checkpoint]]
    if run_name == "run":
        file_lists += [[path] for path in V02.glob("published-*.pth")]
    for files in file_lists:
        labels = mmveca.Predictor(*files)(IMAGE_PATH).segmentation
        assert (labels == expected[run_name]).mean() > 0.995
        arguments = ["--data-root", data_root, "--work-dir", "test", "--out", "scores.json"]
        run_command("test", *files, *arguments)
        expected_miou = expected[f"{run_name}_miou"]
        assert read_json("scores.json")["mIoU"] == pytest.approx(expected_miou, abs=0.2)
    arguments = ["--work-dir", "run", "--resume", checkpoint, "--max-iters", 31]
    assert "at step 30 of 31" in run_command("train", config, *arguments)


@pytest.mark.parametrize("run_name", ["run", "raster_run"])
def test_mmseg_apis_reproduce_the_results_from_a_dump(data_root, run_name):
    from mmseg.apis import MMSegInferencer, inference_model, init_model

    config, checkpoint = map(str, get_stored_run(run_name))
    run_command("test", config, checkpoint, "--work-dir", "run", "--out", "scores.json")
    expected = mmveca.Predictor(checkpoint)(IMAGE_PATH).segmentation
    assert len(np.unique(expected)) > 1

    model = init_model("run/config.py", checkpoint, device="cpu")
    bgr_array = read_rgb_array(IMAGE_PATH)[..., ::-1].copy()
    for image in (IMAGE_PATH, bgr_array):
        assert count_differences(inference_model(model, image), expected) <= 1
    inferencer = MMSegInferencer("run/config.py", checkpoint, device="cpu")
    assert (inferencer(IMAGE_PATH)["predictions"] != expected).sum() <= 1
    scores = Runner.from_cfg(Config.fromfile("run/config.py")).test()
    assert scores["mIoU"] == read_json("scores.json")["mIoU"]


def test_mmdet_apis_reproduce_the_results_from_a_dump(trained):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    image_path = str(save_image(draw_sample(1)[0], Path("image.png")))
    config, checkpoint = get_dump_and_checkpoint(trained("det"))
    expected = mmveca.Predictor(checkpoint, min_score=0)(image_path).scores
    assert len(expected) > 0
    result = inference_detector(init_detector(config, checkpoint, device="cpu"), image_path)
    assert result.pred_instances.scores.numpy() == pytest.approx(expected)
    inferencer = DetInferencer(config, checkpoint, device="cpu", show_progress=False)
    (prediction,) = inferencer(image_path)["predictions"]
    assert prediction["scores"] == pytest.approx(expected)


def test_mmpretrain_api_reproduces_the_results_from_a_dump(trained):
    from mmpretrain.apis import ImageClassificationInferencer

    image_path = str(save_image(draw_sample(1)[0], Path("image.png")))
    config, checkpoint = get_dump_and_checkpoint(trained("cls"))
    with DefaultScope.overwrite_default_scope("mmpretrain"):  # mmdet's APIs leave their scope set.
        (prediction,) = ImageClassificationInferencer(config, checkpoint, device="cpu")(image_path)
    expected_score = mmveca.Predictor(checkpoint)(image_path).scores[0]
    assert prediction["pred_score"] == pytest.approx(expected_score)


def test_mmengine_runner_trains_from_a_dump(trained, monkeypatch):
    cfg = Config.fromfile(trained("cls").checkpoint.with_name("config.py"))
    monkeypatch.setattr("time.strftime", lambda *_: "20200101_000000")
    cfg.work_dir = "stock_run"
    Runner.from_cfg(cfg).train()
    assert Path("stock_run/iter_4.pth").exists()
    # A second runner with the same timestamp must still write its own log file.
    assert "Data: " in run_command("train", cfg.filename, "--work-dir", "run", "--max-iters", 1)
    assert "Data: " in next(Path("run").glob("*/*.log")).read_text()


def test_shipped_loops_and_hook_train_under_the_stock_runner(trained):
    options = {"runner_type": "Runner", "train_cfg.max_iters": 2, "work_dir": "run"}
    cfg = mmveca.load_config(trained("seg").config, options)
    del cfg.default_hooks["curves"]  # The small config disables this hook, which mmengine lacks.
    runner = Runner.from_cfg(Config(cfg.to_dict(), format_python_code=False))
    runner.train()
    assert isinstance(runner.train_loop, mmveca.ResumableIterLoop)
    assert torch.load("run/iter_2.pth", weights_only=False)["meta"]["iter"] == 2


@require_torch("2.2")
@pytest.mark.parametrize("amp_flags", [[], ["--amp"]], ids=["fp32", "amp"])
@pytest.mark.parametrize(
    ("run_name", "modes"),
    [
        ("run", [[], ["--tta"], ["--native"]]),
        ("raster_run", [["--context", "windows"], ["--context", "whole"]]),
    ],
)
def test_segmentor_evaluates_in_every_mode_and_precision(data_root, run_name, modes, amp_flags):
    expected = np.load(V02 / "expected.npz")
    expected_miou = expected[f"{run_name}_miou"]
    config, checkpoint = get_stored_run(run_name)
    resume_flags = ["--work-dir", "run", "--resume", checkpoint, "--max-iters", 31]
    log = run_command("train", config, *resume_flags, *amp_flags)
    assert float(log.partition(" mIoU: ")[2].split()[0]) > 0.7 * expected_miou
    test_command = ["test", config, checkpoint, "--work-dir", "test", "--out", "scores.json"]
    for mode_flags in modes:
        run_command(*test_command, *mode_flags, *amp_flags, "--show-dir", "overlays")
        assert read_json("scores.json")["mIoU"] > 0.7 * expected_miou, mode_flags
    with torch.autocast("cpu", torch.bfloat16, enabled=bool(amp_flags)):
        labels = mmveca.Predictor(checkpoint)(IMAGE_PATH).segmentation
    assert (labels == expected[run_name]).mean() > 0.95


@require_torch("2.2")
@pytest.mark.parametrize("amp_flags", [[], ["--amp"]], ids=["fp32", "amp"])
@pytest.mark.parametrize(
    ("family", "mode_flags"), [("det", []), ("det", ["--window", 32]), ("cls", [])]
)
def test_other_tasks_write_overlays_in_every_precision(trained, family, mode_flags, amp_flags):
    config, checkpoint, _ = trained(family)
    arguments = ["--work-dir", "test", "--show-dir", "overlays", *mode_flags, *amp_flags]
    run_command("test", config, checkpoint, *arguments)
    assert len(list(Path("overlays").rglob("*.png"))) == 3


@pytest.mark.parametrize("family", ["seg", "det", "cls"])
def test_checkpoint_is_scored_on_any_split_with_or_without_its_config(
    trained, small_config, family
):
    config, checkpoint, _ = trained(family)
    scope = mmveca.load_config(config).default_scope
    root = shutil.copytree(small_config.data[scope], Path("data"))
    options = ["test_dataloader.num_workers=0", "test_dataloader.persistent_workers=False"]
    flags = ["--work-dir", "run", "--data-root", root, "--out", "scores.json"]
    flags += ["--cfg-options", *options]
    run_command("test", config, checkpoint, *flags)
    expected = read_json("scores.json")
    assert all(math.isfinite(score) for score in expected.values()), expected

    for path in sorted(root.rglob("*val*"), reverse=True):
        path.rename(path.with_name(path.name.replace("validation", "val").replace("val", "test")))
    assert "val" in run_failing_command("test", checkpoint, *flags)
    for files in ([config, checkpoint], [checkpoint]):
        run_command("test", *files, "--split", "test", *flags)
        actual = read_json("scores.json")
        if files == [checkpoint]:  # Top-5 accuracy is omitted for a dataset of three classes.
            expected.pop("accuracy/top5", None)
        assert actual == pytest.approx(expected)


def test_sweep_accepts_a_checkpoint_without_its_config(data_root):
    _, checkpoint = get_stored_run("raster_run")
    run_command("sweep", checkpoint, "--data-root", data_root, "--cores", 8, "--work-dir", "run")
    expected = np.load(V02 / "expected.npz")["raster_run_miou"]
    assert read_json("run/sweep.json")["points"][0]["score"] == pytest.approx(expected, abs=0.2)


def test_reading_options_are_applied_through_stock_loaders_or_rejected(small_config, tmp_path):
    options = dict(BINARY_CLASS_OPTIONS, class_colors={0: "rest", 255: "sky"}, image_bands=[1])
    options["train_dataloader.dataset.pipeline"] = [
        dict(type="LoadImageFromFile", imdecode_backend="cv2"),
        dict(type="LoadAnnotations", imdecode_backend="cv2"),
        dict(type="PackSegInputs"),
    ]
    config = small_config("upernet_veca_b_custom", tmp_path, **options)
    cfg = mmveca.load_config(config, data_root=write_binary_dataset(255))
    sample = jobs.build_runner(cfg).train_dataloader.dataset[0]
    assert sample["data_samples"].gt_sem_seg.data.unique().tolist() == [0, 1]
    assert (sample["inputs"][0] == sample["inputs"][2]).all()
    for option, key in (
        ("0.color_type=unchanged", "image_bands"),
        ("1.type=MyLoadAnnotations", "class_colors"),
    ):
        flags = ["--print-config", "--cfg-options", f"train_dataloader.dataset.pipeline.{option}"]
        assert f"{key} is set, but the pipeline" in run_failing_command("train", config, *flags)


@one_stack
@pytest.mark.parametrize("out_channels", [1, 2])
def test_binary_segmentor_converges_and_applies_its_threshold(tmp_path, out_channels):
    from mmseg.apis import inference_model, init_model

    root = write_binary_dataset()
    options = {**SEGMENTOR_OPTIONS, **BINARY_CLASS_OPTIONS}
    options["train_dataloader.dataset.pipeline"] = [dict(type=name) for name in MINIMAL_TRANSFORMS]
    if out_channels == 1:
        options["model.decode_head.out_channels"] = 1
        options["model.decode_head.loss_decode"] = dict(
            _delete_=True, type="DiceLoss", use_sigmoid=True
        )
    config, checkpoint, scores = train_and_score(
        "upernet_veca_b_custom", tmp_path / "job", root, 40, (), options
    )
    assert scores["mIoU"] > 70

    areas = []
    for threshold in (0.1, 0.5, 0.7):
        flags = ["--print-config", "--cfg-options", f"model.decode_head.threshold={threshold}"]
        Path("dump.py").write_text(run_command("test", config, checkpoint, *flags))
        labels = mmveca.Predictor("dump.py", checkpoint)(IMAGE_PATH).segmentation
        mmseg_result = inference_model(init_model("dump.py", str(checkpoint), "cpu"), IMAGE_PATH)
        assert count_differences(mmseg_result, labels) <= 1
        areas.append(labels.sum())
    assert areas[0] > areas[1] > areas[2]
    assert mmveca.Predictor(checkpoint)(IMAGE_PATH).segmentation.sum() == areas[1]


def test_threshold_is_rejected_for_more_than_two_classes():
    flags = ["--print-config", "--cfg-options", "model.decode_head.threshold=0.7"]
    assert "num_classes is 150" in run_failing_command("train", "upernet_veca_b_ade20k.py", *flags)


def test_tversky_loss_is_rejected_for_one_output_channel(small_config, tmp_path):
    options = {
        **BINARY_CLASS_OPTIONS,
        "model.decode_head.out_channels": 1,
        "model.decode_head.loss_decode": dict(_delete_=True, type="TverskyLoss"),
    }
    config = small_config("upernet_veca_b_custom", tmp_path, **options)
    message = run_failing_command("train", config, "--data-root", write_binary_dataset())
    assert "TverskyLoss does not learn the foreground" in message


@MODELS.register_module()
class CustomStepSegmentor(EncoderDecoder):
    def val_step(self, data):
        print("custom val_step")
        return super().val_step(data)

    def test_step(self, data):
        print("custom test_step")
        return super().test_step(data)


@MODELS.register_module()
class SubclassedSegmentor(EncoderDecoder):
    pass


@one_stack
def test_custom_val_step_and_test_step_are_called(data_root, capsys):
    config, checkpoint = get_stored_run("run")
    flags = ["--work-dir", "run", "--cfg-options", "model.type=CustomStepSegmentor"]
    assert "custom val_step" in run_command("train", config, "--max-iters", 1, *flags)
    assert "custom test_step" in run_command("test", config, checkpoint, *flags)
    message = run_failing_command("test", config, checkpoint, "--native", *flags)
    assert "has its own test_step" in message
    predictor = mmveca.Predictor(config, checkpoint, options={"model.type": "CustomStepSegmentor"})
    predictor(IMAGE_PATH)
    assert "custom test_step" in capsys.readouterr().out


@one_stack
def test_segmentor_subclass_scores_equally_at_native_resolution_without_patches(data_root):
    config, checkpoint = get_stored_run("raster_run")
    scores = []
    for model_type in ("EncoderDecoder", "SubclassedSegmentor"):
        cfg = mmveca.load_config(config, {"model.type": model_type, "work_dir": "run"})
        runner = jobs.prepare_test(cfg, checkpoint)
        scores.append(runner.test()["mIoU"])
        for instance in (runner.model, runner.test_loop):
            assert not {"val_step", "test_step", "run_iter"} & set(vars(instance))
    assert scores[0] == scores[1]
