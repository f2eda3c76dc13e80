"""A 3 x 3 convolution of an upsampled feature map, with its matmuls done before the upsampling.

Upsampling mixes positions and a kernel tap mixes channels, so the two commute. Each of the nine
taps is applied to the small feature map. Upsampling the result and shifting it by the tap's offset
is then one `[output_length, input_length]` matrix along each axis.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmveca.nn.fast.linear import apply_linear
from mmveca.nn.runtime import cache_by_shape, is_tracing

# The matrices are banded. A longer axis is processed in bands, which keeps the cost linear.
BAND_SIZE = 128


def add_upsampled_convs(
    output: Tensor, levels: Sequence[Tensor], weights: Sequence[Tensor], align_corners: bool
) -> Tensor:
    """Add `conv2d(interpolate(level, size, "bilinear"), weight, padding=1)` for each level.

    `size` is that of the `[B, C, height, width]` `output`, which may be modified in place.
    """
    batch_size, channels, height, width = output.shape
    terms = _iterate_terms(levels, weights, output, align_corners)
    operands = (output, *levels, *weights)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        # One matmul for all terms reads and writes the large feature map once in each direction.
        y_matrices, widened_maps = zip(*terms, strict=True)
        product = torch.cat(y_matrices, dim=1) @ torch.cat(widened_maps)
        return output + product.view(height, batch_size, width, channels).permute(1, 3, 0, 2)

    # Adding one term at a time bounds the memory.
    output_rows = output.permute(0, 2, 3, 1).reshape(batch_size, height, width * channels)
    for y_matrix, widened in terms:
        widened = widened.unflatten(1, (batch_size, -1)).transpose(0, 1)
        for band, start, stop in _list_bands_unless_tracing(y_matrix.shape[1], height):
            band_matrix = y_matrix[band, start:stop].expand(batch_size, -1, -1)
            if is_tracing():
                output_rows = output_rows.baddbmm(band_matrix, widened)
            else:
                output_rows[:, band].baddbmm_(band_matrix, widened[:, start:stop])
    return output_rows.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)


def _iterate_terms(
    levels: Sequence[Tensor], weights: Sequence[Tensor], output: Tensor, align_corners: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a `[height, rows]` matrix and a `[rows, B width C]` tensor for each kernel row.

    The tensor is a level with that row's taps applied, upsampled along x. The matrix upsamples it
    along y.
    """
    batch_size, channels, height, width = output.shape
    for level, weight in zip(levels, weights, strict=True):
        rows, columns = level.shape[2:]
        y_matrices = _get_shifted_upsampling(rows, height, align_corners, output)
        x_matrix = _get_shifted_upsampling(columns, width, align_corners, output).flatten(1)
        pixels = level.permute(2, 0, 3, 1).contiguous()
        for kernel_row, taps in enumerate(weight.permute(2, 3, 0, 1)):
            projected = apply_linear(pixels, taps.flatten(0, 1))
            projected = projected.reshape(rows * batch_size, columns * 3, channels)
            widened = _upsample_along_x(projected, x_matrix)
            yield y_matrices[:, :, kernel_row], widened.reshape(rows, -1)


def _upsample_along_x(projected: Tensor, x_matrix: Tensor) -> Tensor:
    """Multiply `[rows B, 3 columns, C]` by the banded `[width, 3 columns]` matrix."""
    width = x_matrix.shape[0]
    columns = x_matrix.shape[1] // 3
    band_outputs = []
    for band, start, stop in _list_bands_unless_tracing(columns, width):
        band_matrix = x_matrix[band, 3 * start : 3 * stop].expand(projected.shape[0], -1, -1)
        band_outputs.append(torch.bmm(band_matrix, projected[:, 3 * start : 3 * stop]))
    if len(band_outputs) == 1:
        return band_outputs[0]
    return torch.cat(band_outputs, dim=1)


def upsample_bilinear(features: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Return `interpolate(features, size, "bilinear")` as channels-last, by two matmuls."""
    batch_size, channels, rows, columns = features.shape
    y_matrix = get_upsampling_matrix(rows, size[0], align_corners, features)
    x_matrix = get_upsampling_matrix(columns, size[1], align_corners, features)
    input_rows = features.permute(0, 2, 3, 1).reshape(batch_size * rows, columns, channels)
    widened = torch.bmm(x_matrix.expand(batch_size * rows, -1, -1), input_rows)
    output = torch.bmm(y_matrix.expand(batch_size, -1, -1), widened.reshape(batch_size, rows, -1))
    return output.reshape(batch_size, size[0], size[1], channels).permute(0, 3, 1, 2)


@cache_by_shape
def get_upsampling_matrix(
    input_length: int, output_length: int, align_corners: bool, like: Tensor
) -> Tensor:
    """Return torch's linear upsampling as an `[output_length, input_length]` matrix."""
    index = torch.arange(input_length, device=like.device)
    identity = (index[:, None] == index).to(torch.promote_types(like.dtype, torch.float32))
    matrix = F.interpolate(
        identity[None], output_length, mode="linear", align_corners=align_corners
    )
    return matrix[0].T.to(like.dtype)


@cache_by_shape
def _get_shifted_upsampling(
    input_length: int, output_length: int, align_corners: bool, like: Tensor
) -> Tensor:
    """Stack the upsampling matrix, shifted by -1, 0 and 1 with zero padding, on a third axis."""
    matrix = get_upsampling_matrix(input_length, output_length, align_corners, like)
    padded = F.pad(matrix, (0, 0, 1, 1))
    return torch.stack((padded[:-2], padded[1:-1], padded[2:]), dim=-1)


def _list_bands_unless_tracing(
    input_length: int, output_length: int
) -> list[tuple[slice, int, int]]:
    # A traced graph must not branch on the image size.
    if is_tracing() or output_length <= BAND_SIZE:
        return [(slice(None), 0, input_length)]
    return list_bands(input_length, output_length, BAND_SIZE)


def list_bands(
    input_length: int, output_length: int, band_size: int
) -> list[tuple[slice, int, int]]:
    """Return slices of the output axis, each with the start and stop of the inputs it reads."""
    bands = []
    for start in range(0, output_length, band_size):
        stop = start + band_size
        input_start = (start - 1) * input_length // output_length - 1
        input_stop = (stop + 1) * input_length // output_length + 2
        bands.append((slice(start, stop), max(input_start, 0), min(input_stop, input_length)))
    return bands
