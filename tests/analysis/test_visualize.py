"""`trace_cores` and `tools/visualize.py`."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from support import (
    GATHERED_OPTIONS,
    MICRO_ARCH,
    REFERENCE_CHECKPOINT,
    build_perturbed_network,
    draw_sample,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_tiff,
)
from torch.testing import assert_close

import mmveca
from visualization import figures

FIGURE_NAMES = ("assignments", "positions", "attention", "features")


def test_trace_matches_the_attention_that_the_network_applies():
    network = build_perturbed_network(dict(embed_dims=32, num_layers=2, num_heads=1))
    images = torch.randn(2, 3, 12, 20)
    trace = mmveca.trace_cores(network, images, cores=5)
    assert trace.assignments.shape == (2, 2, 3, 5)
    assert_close(trace.positions[0, 0], network.cores.coords[:5].tanh())
    assert not torch.allclose(trace.positions[1, 0], trace.positions[1, 1])
    assert network.active_cores == 16
    assert not any(block._forward_hooks for block in network.blocks)

    attention = network.blocks[1].attn
    recorded = {}
    attention.v_proj.register_forward_hook(lambda _, __, output: recorded.update(values=output))
    attention.out_proj.register_forward_pre_hook(lambda _, args: recorded.update(outputs=args[0]))
    with network.override_active_cores(5):
        network.forward_tokens(images)
    patch_outputs = trace.patches_read[1].flatten(2).mT @ recorded["values"][:, :5]
    assert_close(patch_outputs, recorded["outputs"][:, 5:])
    assert (trace.cores_read.sum(dim=(-1, -2)) < 1).all()


def test_visualize_draws_four_figures_from_the_authors_checkpoint():
    image_path = save_image(draw_sample(0)[0], Path("image.jpg"))
    command = ["visualize", REFERENCE_CHECKPOINT, image_path]
    run_command(*command, "--size", 64, "--out-dir", "out")
    for name in FIGURE_NAMES:
        pixels = np.asarray(Image.open(f"out/{name}.png").convert("RGB"))
        non_white_fraction = (pixels.min(axis=2) < 240).mean()
        assert non_white_fraction > 0.15, name
    assert "from 0 to 15" in run_failing_command(*command, "--core", 16)


@require_packages("rasterio")
def test_visualize_normalizes_the_training_bands_for_gathered_cores(monkeypatch):
    network = mmveca.VECA(MICRO_ARCH, in_channels=5, **GATHERED_OPTIONS)
    mean = [1000.0, 2000.0, 3000.0, 4000.0, 5000.0]
    stats = dict(bands=[1, 2, 3, 4, 5], count=5, dtype="uint16", mean=mean, std=[50.0] * 5, rgb=[])
    meta = dict(dataset_meta=dict(reading=dict(band_stats=stats)))
    torch.save(dict(state_dict=network.state_dict(), meta=meta), "model.pth")
    z_scores = np.random.default_rng(0).integers(-2, 3, (5, 32, 32))
    write_tiff("image.tif", (np.reshape(mean, (5, 1, 1)) + 50 * z_scores).astype(np.uint16))
    inputs = []

    def record_input(network, images, core_count):
        inputs.append(images)
        return mmveca.trace_cores(network, images, core_count)

    monkeypatch.setattr(figures, "trace_cores", record_input)
    flags = ["--size", 32, "--cores", 4, "--layers", 0, "--feature-sizes", 32]
    run_command("visualize", "model.pth", "image.tif", "--out-dir", "out", *flags)
    assert_close(inputs[0][0], torch.tensor(z_scores).float(), atol=1e-4, rtol=0)
    assert {path.stem for path in Path("out").glob("*.png")} == set(FIGURE_NAMES)
