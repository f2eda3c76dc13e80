"""A 3 x 3 convolution with a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3).

Each 6 x 6 input tile and each kernel is transformed to a basis in which the convolution is one
matmul for each of 36 points (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").
torch has no such kernel for CPUs. On a GPU, cuDNN selects its own algorithm.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mmveca.nn.fast import ScratchBuffer
from mmveca.nn.fast.linear import apply_linear, should_use_onednn
from mmveca.nn.runtime import is_eager_cpu

INTERPOLATION_POINTS = (0, 1, -1, 2, -2)  # The sixth point is infinity.
INPUT_TILE = 6
OUTPUT_TILE = 4
POINT_COUNT = INPUT_TILE**2
# Smaller chunks are limited by reading the kernels, and larger ones do not fit in the cache.
TILES_PER_CHUNK = 256
# Below either limit, the transforms cost more than they save.
MIN_TILES = 64
MIN_CHANNELS = 128


def _build_vandermonde_matrix(coefficient_count: int) -> Tensor:
    """Build the `[6, coefficient_count]` matrix that evaluates a polynomial at the points."""
    rows = []
    for point in INTERPOLATION_POINTS:
        rows.append([point**power for power in range(coefficient_count)])
    rows.append([0] * (coefficient_count - 1) + [1])
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def _extend_to_2d(matrix: Tensor) -> Tensor:
    """Return the Kronecker square, which applies `matrix` along both axes of a flattened tile."""
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


# Along one axis, these are the paper's B^T, G and A^T.
INPUT_TRANSFORM = _extend_to_2d(_build_vandermonde_matrix(INPUT_TILE).inverse().T)
KERNEL_TRANSFORM = _extend_to_2d(_build_vandermonde_matrix(3))
OUTPUT_TRANSFORM = _extend_to_2d(_build_vandermonde_matrix(OUTPUT_TILE).T)


def convolve_3x3(
    features: Tensor, weight: Tensor, bias: Tensor | None, scratch: ScratchBuffer
) -> Tensor:
    """Compute `F.conv2d(features, weight, bias, padding=1)`, by Winograd where that is faster."""
    batch_size, _, height, width = features.shape
    if (
        not is_eager_cpu(features)
        or features.dtype != torch.float32
        or (torch.is_grad_enabled() and (features.requires_grad or weight.requires_grad))
        or min(weight.shape[:2]) < MIN_CHANNELS
        or batch_size * height * width < MIN_TILES * OUTPUT_TILE**2
    ):
        return F.conv2d(features, weight, bias, padding=1)
    return convolve_winograd(features, weight, bias, scratch)


def convolve_winograd(
    features: Tensor, weight: Tensor, bias: Tensor | None, scratch: ScratchBuffer
) -> Tensor:
    """Convolve `[B, C, H, W]` features with a 3 x 3 kernel. The result is channels-last."""
    batch_size, in_channels, height, width = features.shape
    out_channels = len(weight)
    # `rows`, `columns` and `rows_per_chunk` count tiles.
    rows = math.ceil(height / OUTPUT_TILE)
    columns = math.ceil(width / OUTPUT_TILE)
    rows_per_chunk = min(max(TILES_PER_CHUNK // columns, 1), rows)

    kernel_numel = POINT_COUNT * out_channels * in_channels
    chunk_numel = POINT_COUNT * rows_per_chunk * columns * max(in_channels, out_channels)
    memory = scratch.get_matrix(1, kernel_numel + 2 * chunk_numel, like=features)[0]
    kernel_buffer, buffer_a, buffer_b = memory.split([kernel_numel, chunk_numel, chunk_numel])
    kernels = kernel_buffer.view(POINT_COUNT, out_channels, in_channels)
    torch.mm(KERNEL_TRANSFORM, weight.reshape(-1, 9).T, out=kernels.view(POINT_COUNT, -1))

    output = features.new_empty(batch_size, rows, OUTPUT_TILE, columns, OUTPUT_TILE, out_channels)
    padded = features.new_zeros(
        rows_per_chunk * OUTPUT_TILE + 2, columns * OUTPUT_TILE + 2, in_channels
    )
    for image, image_output in zip(features.permute(0, 2, 3, 1), output, strict=True):
        for row in range(0, rows, rows_per_chunk):
            row_count = min(rows_per_chunk, rows - row)
            _copy_padded_rows(padded, image, row * OUTPUT_TILE - 1)
            tiles = padded.unfold(0, INPUT_TILE, OUTPUT_TILE)[:row_count]
            tiles = tiles.unfold(1, INPUT_TILE, OUTPUT_TILE).permute(3, 4, 0, 1, 2)
            pixels = _convolve_tiles(tiles, kernels, buffer_a, buffer_b)
            image_output[row : row + row_count] = pixels.permute(2, 0, 3, 1, 4)
    output = output.view(batch_size, rows * OUTPUT_TILE, columns * OUTPUT_TILE, out_channels)
    output = output[:, :height, :width]
    if bias is not None:
        output.add_(bias)
    return output.contiguous().permute(0, 3, 1, 2)


def _convolve_tiles(tiles: Tensor, kernels: Tensor, buffer_a: Tensor, buffer_b: Tensor) -> Tensor:
    """Convolve `[6, 6, rows, columns, in]` tiles with transformed `[36, out, in]` kernels.

    The `[4, 4, rows, columns, out]` result is a view of `buffer_b`.
    """
    _, _, rows, columns, in_channels = tiles.shape
    tiles = _view_buffer(buffer_a, *tiles.shape).copy_(tiles)
    points = _apply_transform(INPUT_TRANSFORM, tiles, buffer_b).view(POINT_COUNT, -1, in_channels)
    products = _view_buffer(buffer_a, POINT_COUNT, rows * columns, kernels.shape[1])
    if should_use_onednn(points):
        for point, kernel, product in zip(points, kernels, products, strict=True):
            product.copy_(apply_linear(point, kernel))
    else:
        torch.bmm(points, kernels.mT, out=products)
    pixels = _apply_transform(OUTPUT_TRANSFORM, products, buffer_b)
    return pixels.view(OUTPUT_TILE, OUTPUT_TILE, rows, columns, -1)


def _copy_padded_rows(padded: Tensor, image: Tensor, top: int) -> None:
    """Fill `padded` with the rows of `[H, W, C]` `image` from `top` on, and zeros outside it."""
    source = image[max(top, 0) : top + len(padded)]
    start = max(-top, 0)
    stop = start + len(source)
    padded[:start] = 0
    padded[stop:] = 0
    padded[start:stop, 1 : 1 + image.shape[1]] = source


def _view_buffer(buffer: Tensor, *shape: int) -> Tensor:
    return buffer[: math.prod(shape)].view(shape)


def _apply_transform(matrix: Tensor, values: Tensor, buffer: Tensor) -> Tensor:
    values = values.view(matrix.shape[1], -1)
    return torch.mm(matrix, values, out=_view_buffer(buffer, len(matrix), values.shape[1]))
