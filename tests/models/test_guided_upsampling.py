"""`GuidedUpsampling`, and its use in `UShapedHead` with `probe_leads=True`."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from support import require_packages
from torch.testing import assert_close

from mmveca.heads import guided
from mmveca.heads.u_shaped import UShapedHead


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 3)])
def test_output_equals_a_naive_joint_bilateral_filter(rows, columns):
    upsampling = guided.GuidedUpsampling(5)
    logits = torch.randn(2, 3, rows, columns)
    guide = 3 * torch.randn(2, 5, 4 * rows, 4 * columns)
    actual = upsampling(logits, guide)
    pixel_embeddings = upsampling.looks(guide)
    patch_embeddings = F.avg_pool2d(pixel_embeddings, 4)
    for y, x in product(range(4 * rows), range(4 * columns)):
        costs = []
        neighbor_logits = []
        for row_offset, column_offset in product((-1, 0, 1), repeat=2):
            row = y // 4 + row_offset
            column = x // 4 + column_offset
            spatial_cost = ((y + 0.5) / 4 - row - 0.5) ** 2 + ((x + 0.5) / 4 - column - 0.5) ** 2
            index = (..., min(max(row, 0), rows - 1), min(max(column, 0), columns - 1))
            range_cost = (pixel_embeddings[..., y, x] - patch_embeddings[index]).square().sum(dim=1)
            costs.append(guided.RANGE_WEIGHT * range_cost + guided.SPATIAL_WEIGHT * spatial_cost)
            neighbor_logits.append(logits[index])
        weights = torch.stack(costs).neg().softmax(dim=0)[..., None]
        expected = (weights * torch.stack(neighbor_logits)).sum(0)
        assert_close(actual[..., y, x], expected, atol=1e-4, rtol=0)


def create_edge_batch(left_class, right_class):
    """Return coarse logits, a guide and labels for images with one vertical edge."""
    edge_positions = torch.randint(6, 18, (32, 1, 1))
    is_right = (torch.arange(24) >= edge_positions).expand(-1, 8, -1)
    labels = torch.where(is_right, right_class, left_class)
    patch_center_labels = labels[:, 2::4, 2::4]
    logits = 8.0 * F.one_hot(patch_center_labels, 4).permute(0, 3, 1, 2)
    return logits, is_right[:, None].float(), labels


def test_edges_learned_on_two_classes_generalize_to_other_classes():
    upsampling = guided.GuidedUpsampling(1)
    optimizer = torch.optim.Adam(upsampling.parameters(), 0.1)
    for _ in range(30):
        logits, guide, labels = create_edge_batch(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(upsampling(logits, guide), labels).backward()
        optimizer.step()
    logits, guide, labels = create_edge_batch(3, 2)
    assert torch.equal(upsampling(logits, guide).argmax(1), labels)
    assert not torch.equal(F.interpolate(logits, None, 4, "bilinear").argmax(1), labels)


@pytest.mark.usefixtures("mmseg_scope")
@torch.no_grad()
def test_prediction_averages_the_decoder_logits_with_the_log_class_frequencies():
    head = UShapedHead([1], [4], channels=2, probe=True, probe_leads=True, num_classes=2)
    labels = torch.zeros(1, 64, 64, dtype=torch.long)
    labels[:, :16] = 1
    labels[..., :32] = 255
    inputs = (torch.randn(1, 1, 2, 2), torch.randn(1, 4, 2, 2))
    for _ in range(400):
        head.loss(inputs, [SegDataSample(gt_sem_seg=PixelData(data=labels))], None)
    head.conv_seg.weight.zero_()
    head.conv_seg.bias.copy_(torch.tensor([0.0, 4.0]))
    expected = (torch.tensor([0.75, 0.25]).log() + head.conv_seg.bias) / 2
    assert_close(head.eval()(inputs)[0, :, 1, 1], expected, atol=0.03, rtol=0)


@require_packages("onnxruntime", "onnxscript")
@pytest.mark.usefixtures("mmseg_scope")
def test_head_with_guided_upsampling_exports_to_onnx():
    import onnxruntime

    head = UShapedHead([3], [4], channels=2, probe=True, probe_leads=True, num_classes=3).eval()
    head.conv_seg_probe.weight.data.normal_()
    inputs = (torch.randn(1, 3, 3, 5), torch.randn(1, 4, 24, 40))
    torch.onnx.export(head, (inputs,), "head.onnx")
    session = onnxruntime.InferenceSession("head.onnx")
    feed = {}
    for graph_input, tensor in zip(session.get_inputs(), inputs, strict=True):
        feed[graph_input.name] = tensor.numpy()
    assert_close(torch.from_numpy(session.run(None, feed)[0]), head(inputs), atol=1e-4, rtol=0)
