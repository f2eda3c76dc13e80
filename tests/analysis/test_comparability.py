"""When `reproduce` reports a run as comparable. The official image counts are mocked."""

from pathlib import Path

import pytest
import torch
from support import REFERENCE_CHECKPOINT, require_packages, run_command, write_random_vit

import mmveca
from mmveca.research.leaderboards import LEADERBOARDS, PROBES
from mmveca.research.probes import ProbeRun
from mmveca.research.reproduce import Reproduction


@pytest.fixture(autouse=True)
def image_counts(monkeypatch):
    leaderboards = {**PROBES, **LEADERBOARDS}
    counts = {name: leaderboard.image_counts for name, leaderboard in leaderboards.items()}
    monkeypatch.setattr(Reproduction, "image_counts", property(lambda run: counts[run.name]))
    return counts


def list_probe_caveats(name, weights=str(REFERENCE_CHECKPOINT)):
    config = PROBES[name].config
    cfg = mmveca.load_config(config, pretrained=weights)
    return ProbeRun(name, config, cfg, devices=8, pretrained=weights).list_caveats()


def list_caveats(name, options=(), **fields):
    config = LEADERBOARDS[name].config
    cfg = mmveca.load_config(config, dict(options))
    return Reproduction(name, config, cfg, **fields).list_caveats()


@require_packages("transformers")
@pytest.mark.parametrize(
    ("weights", "dense_weights"),
    [
        ("./vit", "./vit"),
        ("converted.pth", "converted.pth"),
        ("distilled.pth", "./vit"),
        ("fine_tuned.pth", "fine_tuned.pth"),
    ],
)
def test_converted_backbone_is_not_comparable_and_has_its_vit_as_control(weights, dense_weights):
    run_command("convert", write_random_vit(Path("vit")), "--out", "converted.pth")
    checkpoint = torch.load("converted.pth")
    checkpoint["meta"]["mmveca"]["teacher"] = dict(name="./vit")  # as a training run records it
    torch.save(checkpoint, "fine_tuned.pth")
    checkpoint["meta"]["mmveca"]["model"] = dict(type="VECADistiller", teacher="./vit")
    torch.save(checkpoint, "distilled.pth")
    Path("data", PROBES["voc"].data_directory).mkdir(parents=True)

    flags = ["--sets", "voc", "--devices", 8, "--pretrained", weights, "--dry-run"]
    plan = run_command("reproduce", "probes", *flags)
    assert "Not comparable" in plan
    assert "the backbone is a converted ViT" in plan
    assert f"--pretrained {dense_weights} --work-dir work_dirs/reproduce/probes/voc_dense" in plan


def test_only_the_authors_weights_under_the_papers_protocol_are_comparable(image_counts):
    assert list_probe_caveats("voc") == []
    assert list_probe_caveats("context") == []
    image_counts["context"] = (4_996, 5_104)
    assert list_probe_caveats("context") == []
    (caveat,) = list_probe_caveats("imagenet")
    assert "protocol is mmveca's own" in caveat
    (caveat,) = list_probe_caveats("nyu")
    assert "rotates" in caveat

    torch.save(mmveca.load_backbone(REFERENCE_CHECKPOINT).state_dict(), "distilled.pth")
    (caveat,) = list_probe_caveats("voc", "distilled.pth")
    assert "not the authors' file" in caveat


def test_batch_norm_must_see_the_recipes_batch_size():
    assert list_caveats("ade20k", devices=8) == []
    for fields in (dict(devices=1), dict(devices=8, device="cpu")):
        (caveat,) = list_caveats("ade20k", **fields)
        assert "BatchNorm sees 2 images at a time, not the recipe's 16" in caveat
    assert list_caveats("ade20k", {"train_dataloader.batch_size": 16}, devices=1) == []
    assert list_caveats("coco", devices=1) == []  # Mask R-CNN has no BatchNorm.
