"""The kernels of gathered attention, compared with torch's operations in fp64.

As a program, it checks them on the CPU, where TRITON_INTERPRET must be set.
"""

import torch

from mmveca.nn import fused, gathered
from mmveca.nn.patches import Grid, get_windows
from mmveca.nn.stable import fused as stable_fused

# Rows, columns, cores, window and global tokens
SHAPES = [(1, 1, 3, 8, 1), (7, 10, 5, 3, 0), (9, 10, 70, 9, 28), (17, 9, 6, 8, 5)]
ERRORS = {torch.float32: 4e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def build_clustered_inputs(rows, columns, core_count, global_count):
    """Build clusters that rounding cannot change. Some are empty, and some lie in one window."""
    patch_count = rows * columns
    cluster_count = min(max(core_count - 2, 1), patch_count // 2 + 1)
    clusters = (torch.arange(patch_count) * cluster_count // patch_count).repeat(2, 2, 1)
    clusters[0] = clusters[0, :, torch.randperm(patch_count)]
    q, k, v = torch.randn(3, 2, 2, global_count + patch_count, fused.HEAD_DIMS)
    k[:, :, global_count:] += 2 * torch.randn(core_count, fused.HEAD_DIMS)[clusters] + 1
    q[1] += 2 * torch.randn(fused.HEAD_DIMS)  # so that some weights reach their bounds
    if patch_count > 20 * core_count:
        clusters[..., ::7] = clusters[..., ::7].flip(2)  # Lloyd's step must put these back
    return (q / 1.5, k, v), core_count - 1 - clusters


def run_experimental_kernels(grid, q, k, v, clusters):
    return fused.compute_attention(grid, torch.stack((q, k, v)).permute(1, 3, 0, 2, 4), clusters)


def run_stable_kernels(grid, q, k, v, clusters):
    return gathered.compute_attention(grid, q, k, v, clusters, stable_fused.compute_attention)


KERNELS = (run_experimental_kernels, run_stable_kernels)


def check_kernels(rows, columns, core_count, window, global_count, dtype, device, run_kernels):
    parts, initial_clusters = build_clustered_inputs(rows, columns, core_count, global_count)
    output_gradient = torch.randn(2, global_count + rows * columns, 2, fused.HEAD_DIMS)
    results = []
    runs = (run_kernels, (device, dtype)), (gathered.compute_attention, ("cpu", torch.float64))
    for run, target in runs:
        q, k, v = (part.to(dtype).to(*target, copy=True).requires_grad_() for part in parts)
        windows = get_windows(rows, columns, window, q)
        grid = Grid(rows, columns, None, core_count, windows, fused.create_core_mask(core_count, q))
        output, clusters = run(grid, q, k, v, initial_clusters.to(q.device))
        gradients = torch.autograd.grad(output, (q, k, v), output_gradient.to(output))
        results.append([tensor.cpu().double() for tensor in (clusters, output, *gradients)])
    assert torch.equal(results[0][0], results[1][0])
    for name, actual, expected in zip(("clusters", "read", *"qkv"), *results, strict=True):
        error = (actual - expected).norm() / expected.norm().clamp(min=1e-3)
        assert error < ERRORS[dtype], (name, float(error), rows, columns, dtype)


if __name__ == "__main__":
    torch.manual_seed(0)
    fused.TARGET_PROGRAM_COUNT = 8  # two chunks, one of them with two tiles
    stable_fused.CHUNK_SIZE = 128
    for run_kernels in KERNELS:
        for shape in SHAPES:
            check_kernels(*shape, torch.float32, "cpu", run_kernels)
        check_kernels(*SHAPES[1], torch.float16, "cpu", run_kernels)
