"""The segmentation loss's kernel, held to its definition in fp64.

As a program, it checks it on the CPU, where TRITON_INTERPRET must be set.
"""

import torch
from torch.testing import assert_close

from mmveca.heads.upsampled_loss import LossOptions, compute_in_chunks, compute_with_kernel

# Rows, columns, scale, class count, and whether classes have weights
LOSS_SHAPES = [(1, 1, 2, 2, False), (3, 2, 4, 150, True), (1, 2, 16, 5, False)]


def check_loss_kernel(rows, columns, scale, class_count, is_weighted, device):
    pixels = 3 * torch.randn(2, rows, columns, class_count)
    pixels[0, 0] = 0  # ties go to the first class
    labels = torch.randint(class_count, (2, rows * scale, columns * scale))
    labels[torch.rand(labels.shape) < 0.3] = 0
    labels[torch.rand(labels.shape) < 0.2] = 255
    class_weight = torch.rand(class_count) if is_weighted else None
    expected = compute_in_chunks(pixels.double(), labels, LossOptions(class_weight))
    options = LossOptions(class_weight.to(device) if is_weighted else None)
    actual = compute_with_kernel(pixels.to(device), labels.to(device), options)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        tolerance = 1e-5 * float(expected_part.abs().max())
        assert_close(actual_part.cpu().double(), expected_part, atol=tolerance, rtol=0)

    invalid_labels = torch.full((1, scale, scale), class_count, device=device)
    assert compute_with_kernel(pixels[:1, :1, :1].to(device), invalid_labels, options)[0].isnan()


if __name__ == "__main__":
    torch.manual_seed(0)
    for shape in LOSS_SHAPES:
        check_loss_kernel(*shape, "cpu")
