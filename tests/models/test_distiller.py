"""`VECADistiller`, and the shipped distillation configs."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import recorder  # noqa: F401  (registers the hook)
import torch
from mmengine.registry import MODELS
from safetensors.torch import load_file, save_file
from support import (
    MICRO_ARCH,
    REPOSITORY_ROOT,
    STORED_FILES,
    call_cli,
    find_free_port,
    one_stack,
    read_json,
    record_calls,
    require_packages,
    require_torch,
    run_command,
    run_failing_command,
    spawn_process,
    wait_for_process,
    write_random_vit,
    write_tiff,
)
from torch.testing import assert_close
from torchvision.utils import make_grid
from vits import write_family_vit

import mmveca
from mmveca.distill.distiller import VECADistiller, compute_distillation_losses
from mmveca.distill.pretrained_vit import open_pretrained_vit
from mmveca.engine.termination import Terminated
from mmveca.errors import OptionError
from mmveca.nn import VECANetwork

require_transformers = require_packages("transformers")
CONVERT_CONFIG = "distill_veca_s_convert.py"
SMALL_CROP_OPTIONS = [
    "train_dataloader.dataset.pipeline.1.scale=32",
    "val_dataloader.dataset.pipeline.1.scale=32",
    "val_dataloader.dataset.pipeline.2.crop_size=32",
    "test_dataloader.dataset.pipeline.1.scale=32",
    "test_dataloader.dataset.pipeline.2.crop_size=32",
]


def build_distiller(teacher, teacher_dims):
    model = VECADistiller(dict(type="VECA", arch=MICRO_ARCH), teacher, teacher_dims)
    model.init_weights()
    return model


def write_attention_sensitive_vit(family):
    """Write a ViT whose patch embedding is too small to dominate its features."""
    vit_path = write_family_vit(family)
    weights_path = Path(vit_path, "model.safetensors")
    weights = load_file(weights_path)
    weights["embeddings.patch_embeddings.projection.weight"] *= 0.01
    save_file(weights, weights_path, dict(format="pt"))
    return vit_path


def build_flags(teacher, data_root, *options):
    """Return the flags that run `CONVERT_CONFIG` with small batches and no worker processes."""
    options = [f"model.teacher={teacher}", "default_hooks.curves=None", *options]
    for split in ("train", "val", "test"):
        for option in ("batch_size=2", "num_workers=0", "persistent_workers=False"):
            options.append(f"{split}_dataloader.{option}")
    return ["--data-root", data_root, "--work-dir", "run", "--cfg-options", *options]


def measure_patch_cosines(checkpoint, flags):
    """Return a checkpoint's patch cosine to the teacher at each trained core count."""
    run_command("test", CONVERT_CONFIG, checkpoint, "--out", "scores.json", *flags)
    scores = read_json("scores.json")
    return np.array([scores[f"distill/patch_cosine_c{count}"] for count in (1, 8, 16, 32, 64)])


@pytest.fixture
def image_root(small_config):
    return small_config.data["mmpretrain"]


def test_losses_match_the_reference_implementation():
    arrays = np.load(STORED_FILES / "tiny_outputs.npz")
    reference = {key: torch.from_numpy(array) for key, array in arrays.items()}
    losses = compute_distillation_losses(
        (reference["square.c16.global"], reference["square.c16.patches"]),
        (reference["loss.teacher_global"], reference["loss.teacher_patches"]),
    )
    for name in ("global_cosine", "patch_cosine", "patch_mse"):
        assert_close(losses[f"loss_{name}"].mean(), reference[f"loss.{name}"])


@require_transformers
@require_torch("2.2")
def test_dinov3_teacher_is_frozen_drops_its_registers_and_initializes_the_patch_embedding():
    model = build_distiller(write_random_vit("teacher", "DINOv3ViT", width=32, patch=16), 32)
    teacher_module = model.teacher.model
    assert model.backbone.output_proj is None
    expected_state = teacher_module.embeddings.patch_embeddings.state_dict()
    assert_close(model.backbone.patch_embed.proj.state_dict(), expected_state)
    images = torch.randn(2, 3, 32, 48)
    tokens = teacher_module(images).last_hidden_state
    assert_close(model.teacher(images, 2, 3), (tokens[:, 0], tokens[:, 1 + 4 :]))

    sum(model.train()(images, mode="loss").values()).backward()
    assert not teacher_module.training
    assert all(parameter.grad is None for parameter in teacher_module.parameters())
    assert all(key.startswith("backbone.") for key in model.state_dict())


@require_transformers
def test_real_dinov2_gives_targets_on_the_students_grid_and_the_loss_falls():
    model = build_distiller("facebook/dinov2-small", 384)
    images = torch.zeros(1, 3, 64, 96)
    images[..., 48:] = torch.randn(1, 3, 64, 48)  # constant on the left, and noise on the right
    patches = model.teacher(images, 4, 6)[1]
    assert patches.shape == (1, 24, 384)
    left = patches.view(4, 6, -1)[:, :3].flatten(0, 1)
    right = patches.view(4, 6, -1)[:, 3:].flatten(0, 1)
    assert torch.cdist(left, left).mean() < torch.cdist(left, right).mean()

    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    losses = []
    for _ in range(15):
        losses.append(sum(model(images, mode="loss").values()))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


@require_transformers
def test_unloadable_or_mismatched_teacher_error_names_the_fix(tmp_path):
    with pytest.raises(OptionError, match=r"model\.teacher=facebook/dinov2-small"):
        open_pretrained_vit(tmp_path)
    with pytest.raises(OptionError, match="teacher_dims=24"):
        build_distiller(write_random_vit("teacher"), 768)


@require_transformers
def test_teacher_backbone_of_stored_configs_returns_the_global_feature():
    teacher = write_family_vit("dinov2")
    backbone = MODELS.build(dict(type="TeacherBackbone", name=teacher, stride=16))
    images = torch.randn(2, 3, 32, 40)
    assert_close(backbone(images), (open_pretrained_vit(teacher)(images, 2, 3)[0],))
    assert not backbone.state_dict()


def test_mosaics_start_at_their_step_and_contain_every_crop():
    mosaics = dict(after=1, sides=[3], weights=[1])
    model = VECADistiller(dict(type="VECA", arch=MICRO_ARCH), "teacher", 32, mosaics=mosaics)
    crops = torch.randn(8, 3, 16, 16)
    assert model._build_mosaics(crops) is crops
    model.backbone.budget.step = 1
    expected = make_grid([*crops, crops[0]], nrow=3, padding=0)
    assert_close(model._build_mosaics(crops), expected[None])


def test_validation_uses_two_core_counts_and_testing_uses_all_or_the_active_one(trained):
    config, checkpoint, log = trained("distill")
    assert set(re.findall(r"distill/loss_c(\d+):", log)) == {"8", "64"}
    command = ["test", config, checkpoint, "--work-dir", "run"]
    log = run_command(*command)
    assert all(f"distill/loss_c{count}:" in log for count in range(8, 65, 8))
    log = run_command(*command, "--cfg-options", "model.backbone.active_cores=16")
    assert "distill/loss_c16:" in log
    assert "loss_c64" not in log


def test_stage_two_starts_from_stage_one_and_samples_sizes_by_phase(
    trained, small_config, tmp_path
):
    config = small_config("distill_veca_b_multires_in1k", tmp_path)
    best_checkpoint = next(trained("distill").checkpoint.parent.glob("best_*.pth"))
    log = run_command("train", config, "--max-iters", 30, "--pretrained", best_checkpoint)
    sizes = [int(size) for size in re.findall(r"\(train\).* size: (\d+)", log)]
    assert set(sizes) == {16, 24, 32, 48}
    assert 48 not in sizes[:5]
    assert "output_proj" not in log


def test_missing_muon_error_names_an_override_that_works(small_config, tmp_path, monkeypatch):
    config = small_config("distill", tmp_path, **{"optim_wrapper.optimizer.type": "MuonAdamW"})
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    command = ["train", config, "--max-iters", 2]
    override = "optim_wrapper.optimizer.type=AdamW"
    assert override in run_failing_command(*command)
    assert "(train) [2/2]" in run_command(*command, "--cfg-options", override)


@require_transformers
def test_convert_config_starts_from_the_conversion_and_gives_a_pretrained_backbone(
    small_config, image_root, tmp_path
):
    teacher = write_attention_sensitive_vit("dinov2 swiglu")
    flags = build_flags(teacher, image_root, *SMALL_CROP_OPTIONS, "model.backbone.window=0")
    run_command("convert", teacher, "--out", "veca.pth")
    cosines = measure_patch_cosines("veca.pth", flags)
    assert cosines[-1] > 0.999  # 64 core tokens are enough for 4 patches.
    assert 1 - cosines[0] > 2 * (1 - cosines[-1])

    run_command("train", CONVERT_CONFIG, "--max-iters", 2, *flags)
    assert_close(measure_patch_cosines("run/iter_2.pth", flags), cosines, atol=0.01, rtol=0)
    config = small_config("seg", tmp_path / "seg")
    cfg = mmveca.resolve(mmveca.load_config(config, pretrained="run/iter_2.pth"))
    assert cfg.model.backbone.gathered_cores
    assert cfg.optim_wrapper.paramwise_cfg.backbone_lr == 1.4e-5  # 1e-5 in the first of 2 layers


@require_transformers
def test_distilling_the_paper_network_halves_the_error_at_every_core_count(image_root):
    teacher = write_attention_sensitive_vit("dinov2")
    flags = build_flags(teacher, image_root, *SMALL_CROP_OPTIONS, "model.paper_network=True")

    command = ["train", CONVERT_CONFIG, "--max-iters"]
    run_command(*command, 1, *flags, "optim_wrapper.optimizer.lr=0")
    initial_errors = 1 - measure_patch_cosines("run/iter_1.pth", flags)
    run_command(*command, 120, *flags, "optim_wrapper.optimizer.lr=0.02")
    final_errors = 1 - measure_patch_cosines("run/iter_120.pth", flags)
    assert (final_errors / initial_errors).max() < 0.5

    backbone = mmveca.load_backbone("run/iter_120.pth")
    VECANetwork(backbone.arch).load_state_dict(backbone.state_dict())  # It has no extension.


@require_transformers
@require_packages("rasterio")
def test_documented_window_config_crops_a_large_raster_without_resizing(monkeypatch):
    manual = (REPOSITORY_ROOT / "docs" / "convert.md").read_text()
    config_text = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    Path("windows.py").write_text(config_text.replace("224", "32"))
    pixels = torch.randint(1, 255, (3, 200, 300)).byte().numpy()
    write_tiff("rasters/a.tif", pixels)
    monkeypatch.setenv("MMVECA_MAX_PIXELS", str(100 * 100))
    flags = ["--max-iters", 1, *build_flags(write_family_vit("dinov2"), "rasters")]
    assert "MMVECA_MAX_PIXELS" in run_failing_command("train", CONVERT_CONFIG, *flags)

    samples = []
    record_calls(monkeypatch, "mmveca.data.sets.transforms.LoadWindow.__call__", samples)
    assert "none is held out" in run_command("train", "windows.py", *flags)
    windows = np.lib.stride_tricks.sliding_window_view(pixels[0], (32, 32))
    red_crops = [sample["img"][..., 2] for sample in samples]
    assert all((windows == crop).all(axis=(2, 3)).any() for crop in red_crops)
    assert len({crop.tobytes() for crop in red_crops}) > 2


@require_transformers
def test_interrupted_distillation_resumes_to_the_same_weights(image_root):
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackInputs")]
    options = [
        f"train_dataloader.dataset.pipeline={pipeline}",
        "model.backbone.coord_shift=0",
        "model.backbone.coord_rescale=1",
        "model.mosaics.after=1",
        "val_cfg=None",
        "val_dataloader=None",
        "val_evaluator=None",
    ]
    flags = build_flags(write_family_vit("dinov2"), image_root)
    command = ["train", CONVERT_CONFIG, "--max-iters", 4, "--amp", *flags, *options]
    run_command(*command, "--work-dir", "uninterrupted")
    with pytest.raises(Terminated):
        call_cli(*command, "custom_hooks=[{'type':'Recorder','terminate_at':2}]")
    assert "Resumed from" in run_command(*command, "--resume")
    expected = torch.load("uninterrupted/iter_4.pth")["state_dict"]
    assert_close(torch.load("run/iter_4.pth")["state_dict"], expected, atol=0, rtol=0)


@one_stack
@require_transformers
def test_distillation_runs_on_two_ranks(image_root):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command = [REPOSITORY_ROOT / "tools" / "train.py", CONVERT_CONFIG, "--launcher", "pytorch"]
    flags = build_flags(write_family_vit("dinov2"), image_root, *SMALL_CROP_OPTIONS)
    log = wait_for_process(spawn_process(*launcher, *command, "--max-iters", 2, *flags))
    assert "Effective batch 4" in log
    assert mmveca.load_backbone("run/iter_2.pth").arch.embed_dims == 32
