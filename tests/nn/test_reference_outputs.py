"""The paper's network, compared with the authors' outputs and with masked dense attention."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    LOCAL_KERNEL_OPTIONS,
    REFERENCE_CHECKPOINT,
    STORED_FILES,
    build_perturbed_network,
)
from torch.testing import assert_close

import mmveca
from mmveca.nn import Form, VECANetwork

INFERENCE_FORMS = [
    Form(),
    Form(fold=True),
    Form(chunk_size=5),
    Form(fold=True, chunk_size=7),
    Form(axial=True),
    Form(fold=True, axial=True, chunk_size=6),
    Form(onednn=True),
    Form(fold=True, chunk_size=9, onednn=True),
]
ARCH = dict(embed_dims=64, num_layers=3, num_heads=2)
CORE_COUNT = 5


@pytest.mark.parametrize("form", ["reference", None, *INFERENCE_FORMS], ids=str)
@torch.no_grad()
def test_every_layer_matches_the_authors_outputs(form):
    expected_outputs = np.load(STORED_FILES / "tiny_outputs.npz")
    network = mmveca.load_backbone(REFERENCE_CHECKPOINT)
    if form == "reference":
        network.fast_forms = False
    else:
        network.form = form
    for image_name in ("square", "wide"):
        images = torch.from_numpy(expected_outputs[f"{image_name}.images"])
        for core_count in (8, 16):
            network.active_cores = core_count
            layer_outputs = []
            global_feature, patches = network.forward_tokens(images, layer_outputs)
            outputs = {"global": global_feature, "patches": patches}
            for index, tokens in enumerate(layer_outputs):
                outputs[f"block{index}"] = tokens
            assert len(outputs) == 5
            for name, actual in outputs.items():
                expected = expected_outputs[f"{image_name}.c{core_count}.{name}"]
                assert_close(actual, torch.from_numpy(expected), atol=1e-5, rtol=0)


def compute_dense_tokens(network, images):
    """Run the network as dense attention with a mask. This shares no code with the network."""
    num_heads = network.arch.num_heads
    head_dims = network.arch.head_dims
    embedded = network.patch_embed.proj(images)
    batch_size, _, rows, columns = embedded.shape
    if network.position_table:
        table = network.patch_embed.pos_embed
        embedded = embedded + F.interpolate(table, (rows, columns), mode="bicubic")
    centers = []
    for row in range(rows):
        for column in range(columns):
            centers.append((2 * (column + 0.5) / columns - 1, 2 * (row + 0.5) / rows - 1))
    patch_positions = images.new_tensor(centers).expand(batch_size, -1, -1)
    cores = network.cores.tokens[:CORE_COUNT].expand(batch_size, -1, -1)
    coords = network.cores.coords[:CORE_COUNT].expand(batch_size, -1, -1)
    tokens = torch.cat((cores, embedded.flatten(2).mT), 1)
    is_core = torch.arange(tokens.shape[1]) < CORE_COUNT
    is_allowed = is_core[:, None] | is_core[None]
    periods = head_dims // 4
    indices = torch.arange(periods, dtype=images.dtype)
    frequencies = 2 * math.pi / 100 ** (indices / periods)
    frequencies[periods - round(0.125 * periods) :] = 0

    def split_heads(values):
        return values.view(batch_size, -1, num_heads, head_dims).transpose(1, 2)

    def rotate_as_complex(heads, angles):
        return torch.complex(heads[..., 0::2], heads[..., 1::2]) * torch.exp(1j * angles)

    for block in network.blocks:
        if block.mover:
            coords = coords + block.mover.step * block.mover.head(tokens[:, :CORE_COUNT])
        positions = torch.cat((coords.tanh(), patch_positions), 1)
        angles = (positions[..., None] * frequencies).flatten(2)[:, None]
        attn = block.attn
        normalized = block.norm_attn(tokens)
        q = rotate_as_complex(split_heads(attn.q_proj(normalized)), angles)
        k = rotate_as_complex(split_heads(attn.k_proj(normalized)), angles)
        v = split_heads(attn.v_proj(normalized))
        scores = (q @ k.conj().mT).real / math.sqrt(head_dims)
        heads = scores.masked_fill(~is_allowed, -math.inf).softmax(-1) @ v
        if network.local_kernel:
            padded = F.pad(v[:, :, CORE_COUNT:].mT.reshape(embedded.shape), [2] * 4, "replicate")
            filtered = F.conv2d(padded, attn.local.conv.weight, groups=num_heads * head_dims)
            filtered = filtered.reshape(batch_size, num_heads, head_dims, -1).mT
            patch_heads = attn.local.share[:, None, None] * heads[:, :, CORE_COUNT:] + filtered
            heads = torch.cat((heads[:, :, :CORE_COUNT], patch_heads), 2)
        tokens = tokens + attn.out_proj(heads.transpose(1, 2).flatten(2))
        hidden = block.fc1(block.norm_ffn(tokens))
        if network.feedforward == "gelu":
            tokens = tokens + block.fc2(F.gelu(hidden))
        else:
            gate, value = hidden.chunk(2, -1)
            tokens = tokens + block.fc2(F.silu(gate) * value)
    return network.final_norm(tokens)


@pytest.mark.parametrize("out_type", ["featmap", "cls_token"])
@pytest.mark.parametrize(
    "options",
    [{}, dict(feedforward="gelu", position_table=6, with_cp=True), LOCAL_KERNEL_OPTIONS],
    ids=["paper", "extensions", "local_kernel"],
)
def test_outputs_and_gradients_equal_masked_dense_attention(out_type, options):
    network = build_perturbed_network(ARCH, out_type=out_type, active_cores=CORE_COUNT, **options)
    network.double()
    images = torch.randn(2, 3, 12, 72, dtype=torch.float64, requires_grad=True)
    tokens = compute_dense_tokens(network, images)
    if out_type == "cls_token":
        expected = tokens[:, 0]
    else:
        expected = tokens[:, CORE_COUNT:].mT.unflatten(2, (3, 18))

    for form in INFERENCE_FORMS:
        network.form = form
        with torch.no_grad():
            assert_close(network(images)[0], expected)

    # `grad` raises if a trainable parameter is unused, which would make DDP hang.
    inputs = [tensor for tensor in (images, *network.parameters()) if tensor.requires_grad]
    output_gradient = torch.randn_like(expected)
    expected_gradients = torch.autograd.grad(expected, inputs, output_gradient)
    for fold in (False, True):
        network.form = Form(fold=fold)
        (actual,) = network(images)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, inputs, output_gradient), expected_gradients)


@pytest.mark.parametrize(
    ("arch", "expected_count"),
    [
        ("small", 21_628_961),
        ("small_plus", 28_719_137),
        ("base", 85_725_089),
        ("large", 303_195_301),
    ],
)
def test_parameter_count_matches_the_documented_value(arch, expected_count):
    with torch.device("meta"):
        network = VECANetwork(arch)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected_count
