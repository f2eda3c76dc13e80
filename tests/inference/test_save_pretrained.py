"""`save_pretrained`, and directories and Hub names wherever a checkpoint is accepted."""

import json
import math
import os
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch
from fit_support import run_fit, small_fit  # noqa: F401
from support import (
    GATHERED_OPTIONS,
    MICRO_ARCH,
    STORED_FILES,
    draw_sample,
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_tiff,
)
from torch.testing import assert_close

import mmveca
from mmveca.checkpoints.reading import list_resume_candidates, read_checkpoint, read_first_resumable
from mmveca.checkpoints.saved_config import build_saved_config, parse_saved_config
from mmveca.checkpoints.sources import locate_checkpoint, resolve_directory
from mmveca.config.stored import build_stored_config
from mmveca.errors import OptionError, WeightsError, WriteError

SAVED_NAMES = ["README.md", "config.json", "model.safetensors"]
SEGMENTOR = STORED_FILES / "v0.4/run/iter_40.pth"
IMAGE = np.asarray(draw_sample(7)[0])


@pytest.fixture(scope="module")
def saved_segmentor(tmp_path_factory):
    return mmveca.Predictor(SEGMENTOR).save_pretrained(tmp_path_factory.mktemp("saved") / "sky")


@pytest.fixture
def add_to_hub(monkeypatch):
    """A function that puts a directory into an empty Hub cache, which is then the only source."""
    cache = Path("hub_cache").absolute()
    download = partial(huggingface_hub.hf_hub_download, cache_dir=cache, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    def add_revision(directory, name, revision, commit):
        repository = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(directory, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)

    return add_revision


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def assert_same_prediction(actual, expected):
    assert actual.to_dict() == expected.to_dict()
    assert np.array_equal(actual.probabilities, expected.probabilities)
    assert np.array_equal(actual.overlay(), expected.overlay())


@pytest.mark.parametrize(
    ("family", "metric", "pipeline_tag"),
    [
        ("seg", "mIoU", "image-segmentation"),
        ("det", "coco/bbox_mAP", "object-detection"),
        ("cls", "accuracy/top1", "image-classification"),
    ],
)
def test_round_trip_keeps_predictions_settings_and_scores(trained, family, metric, pipeline_tag):
    run = trained(family)
    predictor = mmveca.Predictor(run.config, run.checkpoint, min_score=0)
    directory = predictor.save_pretrained("saved")
    assert sorted(os.listdir(directory)) == SAVED_NAMES

    restored = mmveca.Predictor("saved")
    prediction = restored(IMAGE, probabilities=family == "seg")
    assert_same_prediction(prediction, predictor(IMAGE, probabilities=family == "seg"))
    assert family != "det" or len(prediction.boxes) > 0
    assert f"{metric}: {restored.scores[metric]:.4f}" in run.log

    card = huggingface_hub.ModelCard.load(directory / "README.md")
    assert card.data.pipeline_tag == pipeline_tag
    assert metric in card.text
    assert all(name.strip() in card.text for name in predictor.classes)
    for content in read_files(directory).values():
        assert os.fsencode(run.config.parents[1]) not in content


@pytest.mark.parametrize("change", ["option", "attribute", "weights"])
def test_changed_model_is_saved_without_the_checkpoint_scores(trained, change):
    options = {"model.backbone.active_cores": 24 if change == "option" else 64}
    predictor = mmveca.Predictor(trained("cls").checkpoint, options=options)
    assert change == "option" or "accuracy/top1" in predictor.scores
    if change == "attribute":
        predictor.model.backbone.active_cores = 24
    if change == "weights":
        predictor.model.backbone.final_norm.bias.data[0] += 1
    predictor.save_pretrained("saved")
    restored = mmveca.Predictor("saved")
    assert restored(IMAGE).to_dict() == predictor(IMAGE).to_dict()
    assert restored.model.backbone.active_cores == (64 if change == "weights" else 24)
    assert restored.scores == {}
    assert "accuracy" not in Path("saved/README.md").read_text()

    predictor.scores = dict(accuracy=12.5)
    predictor.save_pretrained("scored")
    assert mmveca.Predictor("scored").scores == dict(accuracy=12.5)


@pytest.mark.parametrize("wrapper", ["lora", "compile"])
def test_model_with_wrapped_layers_is_rejected_before_writing(saved_segmentor, wrapper):
    predictor = mmveca.Predictor(saved_segmentor)
    backbone = predictor.model.backbone
    if wrapper == "lora":
        lora = pytest.importorskip("mmpretrain.models.peft.lora")
        backbone.blocks[0].fc1 = lora.LoRALinear(backbone.blocks[0].fc1, rank=2)
    else:
        backbone.blocks[0] = torch.nn.ModuleDict(dict(_orig_mod=backbone.blocks[0]))
    for model in (backbone, predictor):
        with pytest.raises(OptionError, match=r"blocks\.0\..*Merge"):
            model.save_pretrained("saved")
    assert not Path("saved").exists()


@one_stack
@require_packages("rasterio")
def test_fitted_raster_model_keeps_its_bands_and_is_a_source_of_fit():
    rng = np.random.default_rng(0)
    for split, index in (("d", 0), ("d", 1), ("outside", 2)):
        bands = rng.integers(0, 4000, (5, 64, 64), np.uint16)
        write_tiff(f"{split}/images/{index}.tif", bands)
        write_tiff(f"{split}/masks/{index}.tif", (bands[3] > 2000).astype(np.uint8))
    validation = ["--val-images", Path("outside/images").absolute()]
    validation += ["--val-labels", Path("outside/masks").absolute()]
    flags = ["--max-iters", 2, *validation, "--cfg-options", "image_bands=[4,2,1,5]"]
    run_fit(*flags)
    predictor = mmveca.Predictor("w")
    predictor.save_pretrained("saved")
    restored = mmveca.Predictor("saved")
    assert_same_prediction(
        restored("d/images/0.tif", probabilities=True),
        predictor("d/images/0.tif", probabilities=True),
    )
    assert "mIoU" in restored.scores
    assert "outside" not in Path("saved/config.json").read_text()
    mmveca.load_backbone("saved").save_pretrained("backbone")
    reading = read_json("backbone/config.json")["dataset_meta"]["reading"]
    assert reading["band_stats"]["bands"] == [4, 2, 1, 5]

    # The earlier fit moves aside, and the new plan must follow its model.
    run_fit(*flags, "--plan-only", "--pretrained", "w")
    (archived_model,) = Path("w").absolute().glob("earlier_*/model.pth")
    assert mmveca.load_config("w/plan.py").load_from == str(archived_model)


@pytest.mark.parametrize("options", [{}, GATHERED_OPTIONS], ids=["learned", "gathered"])
def test_backbone_round_trip_keeps_its_options(options):
    backbone = mmveca.VECA(MICRO_ARCH, out_indices=(1, 0), output_cls_token=True, **options).eval()
    backbone.active_cores = 9
    backbone.save_pretrained("saved")
    images = torch.randn(1, 3, 80, 70)
    assert_close(mmveca.load_backbone("saved")(images), backbone(images), atol=0, rtol=0)
    assert mmveca.load_backbone("saved", active_cores=12).active_cores == 12
    with pytest.raises(WeightsError, match="--pretrained"):
        mmveca.Predictor("saved")


@pytest.mark.parametrize(
    ("license_name", "expected"),
    [("apache-2.0", ("apache-2.0", None)), ("dinov3-license", ("other", "dinov3-license"))],
)
def test_card_has_the_licence_of_the_source_model(license_name, expected):
    checkpoint = read_checkpoint(STORED_FILES / "v0.4/converted.pth")
    checkpoint["meta"]["mmveca"]["teacher"].update(name="owner/vit@v1", license=license_name)
    torch.save(checkpoint, "converted.pth")
    mmveca.load_backbone("converted.pth").save_pretrained("saved")
    card = huggingface_hub.ModelCard.load("saved/README.md")
    assert (card.data.license, card.data.license_name) == expected
    assert card.data.base_model == "owner/vit"
    assert license_name in card.text


def test_saved_backbone_trains_a_model_that_keeps_its_source(small_config, tmp_path):
    backbone = mmveca.VECA(MICRO_ARCH, **GATHERED_OPTIONS)
    backbone.source_model = dict(name="owner/vit", license="mit")
    backbone.save_pretrained("saved")
    config = small_config("cls", tmp_path, **{"model.backbone.frozen_stages": "all"})
    run_command("train", config, "--pretrained", "saved", "--max-iters", 1)
    assert_close(mmveca.load_backbone("run").state_dict(), backbone.state_dict())
    predictor = mmveca.Predictor("run")
    predictor.model.backbone.window = 2
    predictor.save_pretrained("classifier")
    assert huggingface_hub.ModelCard.load("classifier/README.md").data.license == "mit"
    restored = mmveca.Predictor("classifier")
    assert restored.model.backbone.window == 2
    assert restored.scores == {}
    assert mmveca.Predictor("run", options={"model.backbone.window": 2}).scores == {}


def test_backbone_whose_source_model_has_no_name_is_saved(saved_segmentor):
    checkpoint = read_checkpoint(saved_segmentor)
    checkpoint["meta"]["mmveca"]["teacher"] = dict(steps=9)
    torch.save(checkpoint, "model.pth")
    directory = mmveca.load_backbone("model.pth").save_pretrained("saved")
    assert "names no source model" in (directory / "README.md").read_text()


def test_names_of_excluded_files_are_not_saved(saved_segmentor):
    checkpoint = read_checkpoint(saved_segmentor)
    patterns = dict(exclude_files=["patient_17.png", "/home/user/patient_18.png"])
    validation = dict(data_prefix=dict(img_path="images"), **patterns)
    checkpoint["meta"]["dataset_meta"].update(reading=patterns, validation=validation)
    torch.save(checkpoint, "model.pth")
    for model in (mmveca.Predictor("model.pth"), mmveca.load_backbone("model.pth")):
        config_path = model.save_pretrained(type(model).__name__) / "config.json"
        assert "patient" not in config_path.read_text()
    assert "validation" in read_json("Predictor/config.json")["dataset_meta"]


def test_class_names_stay_text(saved_segmentor):
    predictor = mmveca.Predictor(saved_segmentor)
    names = ["a\n---\nlicense: mit\n---\n# b", "<img src=x> | [c](d)", "```", "007", "/道路/é"]
    predictor.classes[: len(names)] = names
    predictor.save_pretrained("saved")
    assert mmveca.Predictor("saved").classes == predictor.classes
    card = huggingface_hub.ModelCard.load("saved/README.md")
    assert card.data.license is None
    rows = card.text.partition("## Classes\n\n")[2].partition("\n\n")[0].split("\n")
    expected_names = [repr(names[0]), *predictor.classes[1:]]
    assert rows == [f"    {index}  {name}" for index, name in enumerate(expected_names)]


def test_config_is_strict_json_and_keeps_python_types():
    values = dict(scale=(1, (2, 3)), colors={(0, 1, 2): "a", 7: "b"}, limit=-math.inf)
    meta = dict(mmveca=dict(model=values), dataset_meta={"__tuple__": [1]})
    text = json.dumps(build_saved_config(meta), allow_nan=False)
    restored = parse_saved_config(json.loads(text), "saved")
    assert restored["mmveca"]["model"] == values
    assert restored["dataset_meta"] == meta["dataset_meta"]


def test_saving_again_keeps_an_edited_card_and_another_model():
    backbone = mmveca.VECA(MICRO_ARCH)
    backbone.save_pretrained("saved")
    backbone.save_pretrained("saved")
    assert sorted(os.listdir("saved")) == SAVED_NAMES

    Path("saved/README.md").write_text("My notes")
    backbone.save_pretrained("saved")
    (archived_card,) = Path("saved").glob("earlier_*/README.md")
    assert archived_card.read_text() == "My notes"

    earlier_files = read_files("saved")
    mmveca.VECA(MICRO_ARCH).save_pretrained("saved")
    (archived_weights,) = Path("saved").glob("earlier_*/model.safetensors")
    assert read_files(archived_weights.parent) == earlier_files
    assert read_files("saved") != earlier_files


def test_full_disk_leaves_the_earlier_model_in_place(monkeypatch):
    def raise_disk_full(*_arguments):
        raise OSError(28, "No space left on device")

    mmveca.VECA(MICRO_ARCH).save_pretrained("saved")
    earlier_files = read_files("saved")
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(WriteError, match="Free some disk space"):
        mmveca.VECA(MICRO_ARCH).save_pretrained("saved")
    assert read_files("saved") == earlier_files


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "model.pth", "iter_3.pth"])
def test_directory_of_another_library_or_of_a_run_is_rejected(name):
    Path("other").mkdir()
    Path("other", name).write_text('{"model_type": "vit"}')
    with pytest.raises(OptionError, match=f"holds {name}"):
        mmveca.VECA(MICRO_ARCH).save_pretrained("other")
    assert os.listdir("other") == [name]


def test_hub_name_and_revision_select_the_model(saved_segmentor, add_to_hub):
    backbone = mmveca.VECA(MICRO_ARCH)
    add_to_hub(saved_segmentor, "owner/sky", "main", "a" * 40)
    add_to_hub(backbone.save_pretrained("backbone"), "owner/sky", "v1", "b" * 40)
    assert_same_prediction(mmveca.Predictor("owner/sky")(IMAGE), mmveca.Predictor(SEGMENTOR)(IMAGE))
    for name in ("owner/sky@v1", f"hf-hub:owner/sky@{'b' * 40}"):
        assert_close(mmveca.load_backbone(name).state_dict(), backbone.state_dict())
    initialized = mmveca.VECA(MICRO_ARCH, pretrained="owner/sky@v1")
    initialized.init_weights()
    assert_close(initialized.state_dict(), backbone.state_dict())

    image_path = save_image(IMAGE, Path("a.png"))
    run_command("infer", "owner/sky", image_path)
    assert Path("work_dirs/sky/predictions/masks/a.png.png").is_file()
    for name in ("owner/typo", "owner/sky@v2"):
        assert "could not be fetched" in run_failing_command("infer", name, image_path)
    Path("backbone/config.json").write_text('{"model_type": "vit"}')
    add_to_hub("backbone", "owner/plain-vit", "main", "c" * 40)
    assert "--pretrained" in run_failing_command("infer", "owner/plain-vit", image_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(scope="other_package"), "not on the list of types that are safe"),
        (dict(inference=dict(pipeline=[dict(type="Lambda")])), "not on the list of types"),
        (dict(format_version=2), "Upgrade mmveca"),
        (dict(format_version=None), "not an integer"),
        (dict(model=[1]), "model is not an object"),
        (dict(backbone={"__tuple__": 1}), "is malformed"),
        (dict(inference=dict(native=None)), "how its images are prepared"),
    ],
    ids=str,
)
def test_invalid_config_from_the_hub_is_rejected(saved_segmentor, add_to_hub, changes, message):
    path = shutil.copytree(saved_segmentor, Path("edited")) / "config.json"
    path.write_text(json.dumps(read_json(path) | changes))
    add_to_hub("edited", "owner/edited", "main", "a" * 40)
    with pytest.raises(WeightsError, match=message):
        mmveca.Predictor("owner/edited")


def test_edited_or_incomplete_directory_loads_or_names_the_cause(saved_segmentor):
    path = shutil.copytree(saved_segmentor, Path("copy")) / "config.json"
    text = path.read_text("utf-8")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert read_checkpoint("copy")["meta"] == read_checkpoint(saved_segmentor)["meta"]
    Path("copy/model.safetensors").unlink()
    with pytest.raises(WeightsError, match=r"but no model\.safetensors"):
        mmveca.load_backbone("copy")
    path.write_text(text[:100])
    with pytest.raises(WeightsError, match="not valid JSON"):
        mmveca.load_backbone("copy")


def test_work_directory_prefers_the_fitted_model_then_the_best_then_the_latest():
    work_dir = Path("w")
    work_dir.mkdir()
    (work_dir / "best_mIoU_iter_8-0123abcd.pth").touch()
    with pytest.raises(WeightsError, match=r"is a directory with no model\.pth"):
        locate_checkpoint(work_dir)
    for name in ("iter_9.pth", "iter_10.pth", "best_mIoU_iter_9.pth", "model.pth"):
        (work_dir / name).touch()
        assert locate_checkpoint(work_dir).path == work_dir / name
    assert list_resume_candidates(dict(resume="w")) == ["w/iter_10.pth", "w/iter_9.pth"]


def test_vit_directory_that_holds_a_checkpoint_is_no_work_directory():
    Path("vit").mkdir()
    Path("vit/config.json").write_text('{"model_type": "dinov2"}')
    Path("vit/best_model.pth").touch()
    assert resolve_directory("vit") == "vit"
    with pytest.raises(WeightsError, match="another library"):
        locate_checkpoint("vit")


def test_missing_work_directory_is_not_requested_from_the_hub(monkeypatch):
    download = Mock(side_effect=OSError("offline"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(WeightsError, match=r"work_dirs/typo does not exist\."):
        mmveca.Predictor("work_dirs/typo")
    with pytest.raises(WeightsError, match=r"work_dirs/typo does not exist\."):
        mmveca.load_backbone("work_dirs/typo")
    with pytest.raises(WeightsError, match=r"runs/typo does not exist\."):
        read_first_resumable(["runs/typo"])
    download.assert_not_called()


@pytest.mark.parametrize("source", ["sky-v1.5/model.safetensors", "owner/sky-v1.5", "sky-v1.5.pth"])
def test_default_work_directory_keeps_the_dots_of_a_name(saved_segmentor, source):
    cfg = build_stored_config(read_checkpoint(saved_segmentor), source)
    assert Path(cfg.work_dir) == Path("work_dirs/sky-v1.5")


def test_commands_take_a_directory_and_log_the_chosen_file(trained, saved_segmentor, monkeypatch):
    config, checkpoint, _ = trained("seg")
    logger = Mock()
    monkeypatch.setattr("mmveca.checkpoints.sources.get_logger", lambda: logger)
    image_path = save_image(IMAGE, Path("a.png"))
    run_command("infer", checkpoint.parent, image_path)
    logger.info.assert_called_once()
    assert f"Using {checkpoint} from the work directory" in logger.info.call_args.args[0]
    assert "mIoU" in run_command("test", config, checkpoint.parent, "--work-dir", "test")
    cfg = mmveca.load_config(config, pretrained=checkpoint.parent)
    assert cfg.model.backbone.init_cfg.checkpoint == str(checkpoint)

    run_command("infer", saved_segmentor, image_path)
    assert Path("work_dirs/sky/predictions/results.json").is_file()
    published_path = run_command("publish", saved_segmentor, "published").strip()
    assert mmveca.Predictor(published_path).classes == mmveca.Predictor(SEGMENTOR).classes
