"""The counts of parameters and multiply-adds."""

import pytest
import torch
from support import GATHERED_OPTIONS, MICRO_ARCH, one_stack, run_command

import mmveca
from mmveca.analysis.cost import count_cost, count_multiply_adds
from mmveca.nn import VECANetwork
from mmveca.nn.patches import Grid


def count_micro_backbone(size, options):
    cfg = mmveca.load_config(
        "upernet_veca_b_raster", {"model.backbone.arch": MICRO_ARCH, **options}
    )
    return count_cost(cfg, (size, size)).backbone_reference


@one_stack
@pytest.mark.parametrize(
    ("size", "attention_gflops", "backbone_gmacs"),
    [(256, 1.623, 28.0), (512, 5.549, 95.5), (1024, 21.253, 365.5)],
)
def test_count_matches_the_authors_figures(size, attention_gflops, backbone_gmacs):
    cost = count_cost(mmveca.load_config("upernet_veca_b_ade20k"), (size, size))
    assert round(cost.backbone_reference / 1e9, 1) == backbone_gmacs

    side = size // 16
    with torch.device("meta"):
        attention = VECANetwork("base").blocks[0].attn.requires_grad_(False)
        tokens = torch.empty(1, 64 + side**2, 768)
        core_rotations = torch.empty(1, 64, 32, 2)
        grid = Grid(side, side, torch.empty(1, side**2, 32, 2))
    multiply_adds = count_multiply_adds(lambda: attention(tokens, core_rotations, grid))
    assert round(2 * multiply_adds / 1e9, 3) == attention_gflops


@one_stack
def test_smaller_core_count_lowers_only_the_cost_as_run():
    def get_backbone_gmacs(core_count):
        table = run_command(
            "get_flops", "linear_veca_b_ade20k", "--size", 768, "--cores", core_count
        )
        return [float(row.split("|")[3]) for row in table.splitlines() if "backbone," in row]

    reference_at_64, as_run_at_64 = get_backbone_gmacs(64)
    reference_at_8, as_run_at_8 = get_backbone_gmacs(8)
    assert reference_at_8 > 0.95 * reference_at_64
    assert as_run_at_8 < 0.8 * as_run_at_64


def test_cost_of_gathered_cores_is_linear_in_pixels_and_grows_with_core_count():
    def count_gathered(size, core_count):
        options = dict(GATHERED_OPTIONS, active_cores=core_count)
        return count_micro_backbone(size, {f"model.backbone.{k}": v for k, v in options.items()})

    baseline = count_gathered(768, 8)
    assert count_gathered(1536, 8) / baseline == pytest.approx(4, rel=0.01)
    # Each patch needs at least a logit and a weighted value for each further core token.
    min_increase = (768 // 16) ** 2 * (64 - 8) * 2 * MICRO_ARCH["embed_dims"]
    assert count_gathered(768, 64) - baseline >= MICRO_ARCH["num_layers"] * min_increase


def test_count_includes_every_input_band():
    bands = [1, 2, 3, 4, 5]
    band_stats = dict(bands=bands, count=5, dtype="uint16", mean=[0.0] * 5, std=[1.0] * 5, rgb=[])
    expected = count_micro_backbone(64, {}) + 2 * 64 * 64 * MICRO_ARCH["embed_dims"]
    assert count_micro_backbone(64, dict(band_stats=band_stats)) == expected
    assert count_micro_backbone(64, dict(image_bands=bands)) == expected
