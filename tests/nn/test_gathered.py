"""Gathered core tokens, compared with a naive implementation of the same equations."""

import math

import pytest
import torch
from support import (
    GATHERED_OPTIONS,
    MICRO_ARCH,
    REPOSITORY_ROOT,
    build_perturbed_network,
    require_torch,
    run_python,
)
from torch.testing import assert_close

import mmveca
from mmveca.errors import OptionError
from mmveca.nn import VECANetwork, gathered
from mmveca.nn.patches import Grid, get_windows


def compute_naive_attention(q, k, v, previous_clusters, rows, columns, core_count, window):
    """Compute one head, patch by patch. The last `rows * columns` tokens are the patches."""
    global_count = len(q) - rows * columns
    scale = q.shape[1] ** -0.5
    patch_q = q[global_count:]
    patch_k = k[global_count:]
    patch_v = v[global_count:]
    centered_keys = patch_k - patch_k.mean(dim=0)
    centroids = []
    for cluster in range(core_count):
        is_member = previous_clusters == cluster
        centroids.append(centered_keys[is_member].sum(0) / is_member.sum().clamp(min=1))
    clusters = torch.cdist(centered_keys, torch.stack(centroids)).argmin(dim=1)
    weights = torch.zeros_like(centered_keys[:, 0])
    for cluster in clusters.unique():
        is_member = clusters == cluster
        scores = centered_keys[is_member] @ (0.8 * patch_q[is_member].mean(dim=0)) * scale
        weights[is_member] = (scores - scores.mean()).clamp(-3, 3).exp()

    y, x = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T
    outputs = list((q[:global_count] @ k.T * scale).softmax(dim=1) @ v)
    for index, query in enumerate(patch_q):
        is_in_window = torch.zeros_like(y, dtype=torch.bool)
        if window:
            top = y[index] // window * window
            left = x[index] // window * window
            is_in_rows = (y >= top - 1) & (y <= top + window)
            is_in_window = is_in_rows & (x >= left - 1) & (x <= left + window)
        is_direct_key = torch.cat((torch.ones(global_count, dtype=torch.bool), is_in_window))
        logits = list(k[is_direct_key] @ query * scale)
        values = list(v[is_direct_key])
        for cluster in clusters[~is_in_window].unique():
            member_weights = weights * (clusters == cluster) * ~is_in_window
            member_weights = member_weights / member_weights.sum()
            entropy = torch.special.entr(member_weights).sum()
            logits.append(member_weights @ patch_k @ query * scale + entropy)
            values.append(member_weights @ patch_v)
        outputs.append(torch.stack(logits).softmax(dim=0) @ torch.stack(values))
    return torch.stack(outputs), clusters


@pytest.mark.parametrize("mode", ["training", "chunked inference", "matmul sums"])
@pytest.mark.parametrize(
    ("rows", "columns", "core_count", "window", "global_count"),
    [(7, 10, 5, 3, 2), (6, 5, 9, 0, 1), (2, 9, 1, 4, 0), (1, 1, 3, 8, 1)],
)
def test_attention_equals_the_naive_implementation(
    monkeypatch, mode, rows, columns, core_count, window, global_count
):
    monkeypatch.setattr(gathered, "CPU_QUERIES_PER_CHUNK", 20)
    if mode == "matmul sums":  # as on a GPU, and in a traced graph
        monkeypatch.setattr(gathered, "is_eager_cpu", lambda _: False)
    attn = build_perturbed_network(**GATHERED_OPTIONS).blocks[0].attn.double()
    tokens = 2 * torch.randn(2, global_count + rows * columns, 32).double()
    previous_clusters = torch.randint(core_count, (2, 2, rows * columns))
    windows = get_windows(rows, columns, window, tokens) if window else None
    grid = Grid(rows, columns, None, core_count, windows)
    with torch.set_grad_enabled(mode == "training"):
        actual, clusters = attn(tokens, previous_clusters, grid)

    inputs = (*attn.project_qkv(tokens, None), previous_clusters)
    for image in range(2):
        head_outputs = []
        for head in range(2):
            head_inputs = [tensor[image, head] for tensor in inputs]
            output, expected_clusters = compute_naive_attention(
                *head_inputs, rows, columns, core_count, window
            )
            assert_close(clusters[image, head], expected_clusters)
            head_outputs.append(output)
        assert_close(actual[image], attn.out_proj(torch.cat(head_outputs, dim=1)))


@require_torch("2.9")
def test_gpu_kernels_match_torch_in_the_triton_interpreter():
    pytest.importorskip("triton")
    run_python(REPOSITORY_ROOT / "tests" / "attention_kernels.py", env={"TRITON_INTERPRET": "1"})


@pytest.mark.parametrize("size", [(1, 1), (9, 14), (45, 70)])
@pytest.mark.parametrize("core_count", [0, 1, 7, 256])
@torch.no_grad()
def test_output_is_independent_of_seed_batch_and_fast_forms(size, core_count):
    network = build_perturbed_network(**GATHERED_OPTIONS, max_cores=256, active_cores=core_count)
    network.double()
    images = torch.randn(3, 3, *size).double()
    (batch_output,) = network(images)
    assert batch_output.shape == (3, 32, math.ceil(size[0] / 4), math.ceil(size[1] / 4))
    torch.manual_seed(1)
    assert_close(network(images[1:2])[0], batch_output[1:2])
    network.fast_forms = False
    assert_close(network(images)[0], batch_output)


def test_patches_attend_to_patches_only_through_a_window():
    """Without a window, patches with equal queries get equal outputs at every position."""
    attn = build_perturbed_network(**GATHERED_OPTIONS).blocks[0].attn
    torch.nn.init.zeros_(attn.q_proj.weight)
    tokens = torch.randn(1, 36, 32)
    clusters = torch.zeros(1, 2, 36, dtype=torch.long)
    assert attn(tokens, clusters, Grid(6, 6, None, 1))[0].std(dim=1).max() < 1e-6
    windows = get_windows(6, 6, 2, tokens)
    assert attn(tokens, clusters, Grid(6, 6, None, 1, windows))[0].std(dim=1).max() > 1e-3


def test_gradient_matches_finite_differences():
    network = build_perturbed_network(**GATHERED_OPTIONS, active_cores=3).double()
    images = torch.randn(1, 3, 20, 24).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda inputs: network(inputs)[0], images, fast_mode=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(window=0),
        dict(out_type="cls_token"),
        dict(out_type="cls_token", global_tokens=0),
        dict(frozen_stages=1, with_cp=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("amp", [False, True])
def test_every_trainable_parameter_gets_a_gradient_at_sampled_core_counts(options, amp):
    options = {**GATHERED_OPTIONS, **options}
    network = build_perturbed_network(max_cores=256, train_cores=None, **options).train()
    core_counts = set()
    for _ in range(8):
        network.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=amp):
            (output,) = network(torch.randn(2, 3, 24, 40))
        (output * torch.randn_like(output)).sum().backward()
        core_counts.add(network.budget.last_drawn)
        for name, parameter in network.named_parameters():
            assert (parameter.grad is not None) == parameter.requires_grad, name
            assert not parameter.requires_grad or parameter.grad.isfinite().all(), name
    assert len(core_counts) > 2
    assert network.active_cores == 64


def test_windows_are_cached_by_shape_and_usable_in_training():
    network = build_perturbed_network(**GATHERED_OPTIONS)
    images = torch.randn(1, 3, 36, 52)
    with torch.inference_mode():
        network(images)
    assert get_windows(9, 13, 3, images) is get_windows(9, 13, 3, images)
    assert get_windows(9, 13, 3, images.to("meta")).key_indices.is_meta
    # Autograd would reject a cached tensor that was created in inference mode.
    network.train()(images)[0].sin().sum().backward()
    assert network.patch_embed.pos_embed.grad.abs().sum() > 0


def test_trace_contains_the_clusters_and_centroids_of_one_head():
    network = build_perturbed_network(**GATHERED_OPTIONS)
    layer_outputs = []
    network.blocks[1].register_forward_hook(lambda _, __, outputs: layer_outputs.append(outputs))
    trace = mmveca.trace_cores(network, torch.randn(1, 3, 24, 32), cores=5, head=1)
    ((_, clusters),) = layer_outputs
    assert_close(trace.assignments[1].flatten(1), clusters[:, 1])
    mean_row, mean_column = (trace.assignments[1, 0] == 2).nonzero().float().mean(dim=0)
    expected_position = torch.stack(((2 * mean_column + 1) / 8, (2 * mean_row + 1) / 6)) - 1
    assert_close(trace.positions[1, 0, 2], expected_position)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(gathered_cores=True, active_cores=257), "from 0 to 256"),
        (dict(gathered_cores=True, active_cores=0, window=0), "from 1 to 256"),
        (dict(gathered_cores=True, local_kernel=5), "local_kernel=5 cannot be combined"),
        (dict(window=4), "require gathered_cores=True"),
    ],
    ids=str,
)
def test_invalid_option_raises_a_descriptive_error(options, message):
    with pytest.raises(OptionError, match=message):
        VECANetwork(MICRO_ARCH, **options)
