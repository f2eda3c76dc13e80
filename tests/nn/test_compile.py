"""The network under `torch.compile`: its results, and the number of graphs."""

import shutil

import pytest
import torch
from support import (
    GATHERED_OPTIONS,
    LOCAL_KERNEL_OPTIONS,
    MICRO_ARCH,
    build_perturbed_network,
    require_torch,
)
from torch.testing import assert_close

import mmveca
from mmveca.nn import fused

pytestmark = require_torch("2.9")
requires_cpp_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
ONE_LAYER_ARCH = dict(MICRO_ARCH, num_layers=1)
WITHOUT_JITTER = dict(coord_shift=0, coord_rescale=1)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def create_graph_counter():
    from torch._dynamo.testing import CompileCounterWithBackend

    return CompileCounterWithBackend("aot_eager")


def compute_output_and_gradients(model, images, parameters):
    (output,) = model(images)
    return output, torch.autograd.grad(output.sin().mean(), parameters)


# With learned core tokens, the first layer has no `CoreMover` and so needs its own graph.
@pytest.mark.parametrize(("is_gathered", "expected_graph_count"), [(False, 2), (True, 1)])
def test_compiled_layers_share_their_graphs_across_depths_and_core_counts(
    monkeypatch, is_gathered, expected_graph_count
):
    # The custom op is traced, but launches no kernel.
    monkeypatch.setattr(fused, "can_use_kernels", lambda *_: True)
    monkeypatch.setattr(fused._Launcher, "launch", lambda *_: None)
    arch = dict(embed_dims=64, num_layers=3, num_heads=1)
    network = mmveca.VECA(arch, gathered_cores=is_gathered, drop_path_rate=0.2)
    graph_counter = create_graph_counter()
    for block in network.blocks:
        block.compile(backend=graph_counter, fullgraph=True)
    core_counts = set()
    for _ in range(20):
        network(torch.randn(2, 3, 64, 48))[0].sum().backward()
        core_counts.add(network.budget.last_drawn)
    assert len(core_counts) >= 5
    assert graph_counter.frame_count == expected_graph_count


@pytest.mark.parametrize("options", [{}, GATHERED_OPTIONS], ids=["learned", "gathered"])
def test_compiled_network_samples_a_core_count_at_each_step(options):
    network = build_perturbed_network(
        ONE_LAYER_ARCH, train_cores=(2, 4, 9), **WITHOUT_JITTER, **options
    )
    network.double().train()
    compiled = torch.compile(network, backend="aot_eager")
    weight = network.blocks[0].attn.k_proj.weight
    core_counts = set()
    for step, size in enumerate([(30, 44), (50, 41), (29, 61), (64, 64)]):
        images = torch.randn(2, 3, *size).double()
        network.budget.step = step
        actual = compute_output_and_gradients(compiled, images, weight)
        core_counts.add(network.budget.last_drawn)
        network.budget.step = step
        assert_close(actual, compute_output_and_gradients(network, images, weight))
    assert len(core_counts) > 1


@torch.no_grad()
def test_few_full_graphs_serve_every_core_count_and_size_in_evaluation():
    network = mmveca.VECA(dict(MICRO_ARCH, num_heads=1), out_indices=(0, 1), patch_size=4).eval()
    graph_counter = create_graph_counter()
    compiled = torch.compile(network, fullgraph=True, backend=graph_counter)
    for core_count in range(64, 0, -8):
        network.active_cores = core_count
        for size in [(16, 16), (24, 40), (33, 18), (50, 50)]:
            images = torch.randn(1, 3, *size)
            assert_close(compiled(images), network(images), atol=1e-4, rtol=0)
    # These are the first static shape, and then dynamic shapes with and without folding.
    assert graph_counter.frame_count <= 4


@requires_cpp_compiler
def test_inductor_trains_gathered_core_tokens():
    # The image size is fixed, because symbolic sizes make Inductor several times slower to compile.
    network = build_perturbed_network(ONE_LAYER_ARCH, active_cores=5, **GATHERED_OPTIONS)
    compiled = torch.compile(network, fullgraph=True)
    images = torch.randn(2, 3, 26, 40)
    parameters = list(network.parameters())
    actual = compute_output_and_gradients(compiled, images, parameters)
    expected = compute_output_and_gradients(network, images, parameters)
    assert_close(actual, expected, atol=1e-4, rtol=0)


@requires_cpp_compiler
def test_inductor_trains_the_patch_embedding_on_any_image_size_with_one_graph():
    """Inductor would guard on a convolution's strides, which the other backends do not reveal."""
    patch_embed = build_perturbed_network().patch_embed
    compiled = torch.compile(patch_embed, fullgraph=True)
    weight = patch_embed.proj.weight
    for step, size in enumerate([(20, 24), (50, 41), (12, 18), (64, 64)]):
        images = torch.randn(2, 3, *size)
        torch._dynamo.maybe_mark_dynamic(images, [2, 3])
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = compiled(images)
        expected = patch_embed(images)
        assert_close(actual, expected, atol=1e-4, rtol=0)
        expected_gradient = torch.autograd.grad(expected.sin().mean(), weight)
        assert_close(torch.autograd.grad(actual.sin().mean(), weight), expected_gradient)


@torch.no_grad()
def test_local_kernel_network_compiles_for_inference():
    network = build_perturbed_network(ONE_LAYER_ARCH, active_cores=2, **LOCAL_KERNEL_OPTIONS)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager", dynamic=True)
    for size in [(24, 40), (33, 18)]:
        images = torch.randn(2, 3, *size)
        assert_close(compiled(images), network(images), atol=1e-4, rtol=0)


def test_compiled_graph_calls_a_replaced_patch_projection():
    class DoubledConv(torch.nn.Conv2d):
        def forward(self, images):
            return 2 * super().forward(images)

    patch_embed = mmveca.VECA(MICRO_ARCH, patch_size=4).patch_embed
    patch_embed.proj = DoubledConv(3, 32, 4, stride=4)
    compiled = torch.compile(patch_embed, fullgraph=True, backend="eager")
    images = torch.randn(1, 3, 8, 8)
    assert_close(compiled(images), patch_embed(images))
