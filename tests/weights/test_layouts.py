"""Loading of a backbone from each checkpoint layout."""

import logging

import pytest
import torch
from safetensors.torch import save_file
from support import (
    MICRO_ARCH,
    REFERENCE_CHECKPOINT,
    STORED_FILES,
    build_perturbed_network,
    run_command,
)
from torch.testing import assert_close

import mmveca
from mmveca.checkpoints.reading import compute_sha256, read_checkpoint
from mmveca.errors import OptionError, WeightsError

REFERENCE_ARCH = dict(embed_dims=64, num_layers=3, num_heads=2)


@pytest.fixture
def authors_checkpoint():
    return torch.load(REFERENCE_CHECKPOINT)


def initialize_backbone(path, arch=REFERENCE_ARCH, **options):
    options = {"max_cores": 16, "patch_size": 8, **options}
    network = mmveca.VECA(arch, init_cfg=dict(type="Pretrained", checkpoint=path), **options)
    network.init_weights()
    return network


@pytest.mark.parametrize("prefix", ["", "module.", "student.", "module.student."])
@pytest.mark.parametrize("write", [torch.save, save_file])
def test_authors_state_dict_loads_under_any_prefix(authors_checkpoint, prefix, write):
    write({prefix + key: value for key, value in authors_checkpoint["student"].items()}, "bare")
    expected = mmveca.load_backbone(REFERENCE_CHECKPOINT).state_dict()
    assert_close(mmveca.load_backbone("bare", num_heads=2).state_dict(), expected)
    with pytest.raises(WeightsError, match="num_heads"):
        mmveca.load_backbone("bare")


def test_published_architecture_needs_no_head_count():
    state = mmveca.VECA("small").state_dict()
    del state["head_layout"]
    torch.save(state, "small.pt")
    assert mmveca.load_backbone("small.pt").arch.num_heads == 6


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_state_dict_alone_determines_the_network_options(write):
    network = build_perturbed_network(
        dict(MICRO_ARCH, num_heads=1), still_periods=(2, 0), patch_norm=True
    )
    write(network.state_dict(), "state.safetensors")
    images = torch.randn(1, 3, 12, 20)
    assert_close(mmveca.load_backbone("state.safetensors")(images), network(images))


def test_authors_config_sets_the_network_options(authors_checkpoint):
    authors_checkpoint["config"].update(
        rope_zero_freqs_from="high", rope_p_zero_freqs=0.25, rope_shift_coords=None
    )
    torch.save(authors_checkpoint, "high.pt")
    network = mmveca.load_backbone("high.pt")
    assert (network.rope.still_periods, network.coord_shift) == ((2, 0), 0)
    assert network.budget.budgets == [8, 16]
    assert not network.training
    with pytest.raises(WeightsError, match=r"still_periods=\[2, 0\]"):
        initialize_backbone("high.pt")
    with pytest.raises(OptionError, match="has 2 heads"):
        mmveca.load_backbone("high.pt", num_heads=4)


def test_init_cfg_loads_the_weights_and_logs_their_count(caplog):
    from mmveca.console import get_logger

    get_logger().addHandler(caplog.handler)
    get_logger().setLevel(logging.INFO)
    network = initialize_backbone(REFERENCE_CHECKPOINT)
    assert f"Loaded 60 backbone tensors from {REFERENCE_CHECKPOINT}" in caplog.text
    images = torch.randn(1, 3, 16, 24)
    assert network.output_proj is None
    assert_close(network.eval()(images), mmveca.load_backbone(REFERENCE_CHECKPOINT)(images))


@pytest.mark.parametrize("load", [mmveca.load_backbone, initialize_backbone])
def test_error_names_each_missing_or_wrongly_shaped_tensor(authors_checkpoint, load):
    for key, tensor in authors_checkpoint["student"].items():
        if key.startswith(("blocks.1", "output_proj")):
            continue
        incomplete_state = dict(authors_checkpoint["student"])
        del incomplete_state[key]
        for state in (incomplete_state, {**incomplete_state, key: tensor[..., :1]}):
            torch.save({**authors_checkpoint, "student": state}, "broken.pt")
            with pytest.raises(WeightsError) as raised:
                load("broken.pt")
            assert key in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(arch="tiny"), r"another architecture, custom \(width 64.*the model is tiny"),
        (dict(arch=dict(REFERENCE_ARCH, num_heads=4)), "2 heads.*4 heads"),
        (dict(max_cores=256), "16 core tokens.*veca_b_c256_in1k.py"),
        (dict(patch_size=16), "patch_size=8"),
    ],
)
def test_init_cfg_checks_the_file_against_the_config(options, message):
    with pytest.raises(WeightsError, match=message):
        initialize_backbone(REFERENCE_CHECKPOINT, **options)


def test_checkpoint_without_a_veca_backbone_is_rejected():
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other.pt")
    with pytest.raises(WeightsError, match="no VECA backbone"):
        mmveca.load_backbone("other.pt")


@pytest.mark.parametrize("family", ["seg", "det", "cls", "distill"])
def test_backbone_loads_from_any_task_before_and_after_publishing(trained, family):
    source = trained(family).checkpoint
    stored = torch.load(source, weights_only=True)  # It has only built-in types and tensors.
    assert ("ema_state_dict" in stored) == (family == "cls")
    published = run_command("publish", source, "model").strip()
    assert published == f"model-{compute_sha256(published)[:8]}.pth"
    content = read_checkpoint(published)
    assert set(content) == {"meta", "state_dict"}
    assert content["meta"]["mmveca"]["format_version"] == 1
    for path in (source, published):
        for key, tensor in mmveca.load_backbone(path).state_dict().items():
            assert torch.equal(tensor, stored["state_dict"][f"backbone.{key}"])


def test_published_checkpoint_rebuilds_its_model(trained):
    from mmseg.registry import MODELS

    content = read_checkpoint(run_command("publish", trained("seg").checkpoint, ".").strip())
    metadata = content["meta"]["mmveca"]
    model = MODELS.build({**metadata["model"], "_scope_": metadata["scope"]})
    assert not any(model.load_state_dict(content["state_dict"]))
    assert len(content["meta"]["dataset_meta"]["classes"]) == 150


def test_run_of_release_0_1_loads_and_resumes(small_config):
    """The files are never regenerated: a change that breaks this test needs a migration."""
    directory = STORED_FILES / "v0.1"
    expected = torch.load(directory / "expected.pt")
    for path in (directory / "iter_2.pth", *directory.glob("published-*.pth")):
        assert_close(mmveca.load_backbone(path)(expected["images"])[0], expected["features"])
    flags = ["--data-root", small_config.data["mmseg"], "--work-dir", "run"]
    log = run_command(
        "train", directory / "config.py", *flags, "--resume", directory / "iter_2.pth"
    )
    assert "at step 2 of 4" in log
    assert "schedule differs" not in log
