"""The optimized forms give the result of `Block.forward`, and never skip a user's modification."""

import copy
import inspect
import math
import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import GATHERED_OPTIONS, LOCAL_KERNEL_OPTIONS, build_perturbed_network, record_calls
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from mmveca.nn import ARCHS, Form
from mmveca.nn.attention import CoreAttention
from mmveca.nn.fast.forms import choose_form
from mmveca.nn.fast.plan import call_block, plan_gathered_layers, plan_learned_layers
from mmveca.nn.patches import Grid

CHOOSE_FORM = "mmveca.nn.network.choose_form"
THREE_LAYER_ARCH = dict(embed_dims=32, num_layers=3, num_heads=2, feedforward_channels=48)
BOTH_NETWORKS = pytest.mark.parametrize(
    "options", [{}, GATHERED_OPTIONS], ids=["learned", "gathered"]
)
forms = st.builds(
    Form,
    fold=st.booleans(),
    axial=st.booleans(),
    chunk_size=st.sampled_from([None, 7, 50]),
    onednn=st.booleans(),
)


def compute_reference_outputs(network, images):
    reference = copy.deepcopy(network)
    reference.fast_forms = False
    return reference(images)


@given(
    batch_size=st.integers(1, 3),
    height=st.integers(1, 90),
    width=st.integers(1, 90),
    core_count=st.integers(1, 16),
    form=st.one_of(forms, st.none()),
    options=st.sampled_from([{}, dict(feedforward="gelu"), LOCAL_KERNEL_OPTIONS]),
)
def test_every_form_matches_the_reference_for_any_shape_and_batch(
    batch_size, height, width, core_count, form, options
):
    torch.manual_seed(0)
    network = build_perturbed_network(out_indices=(1, 0), active_cores=core_count, **options)
    network.form = form
    images = torch.randn(batch_size, 3, height, width)
    with torch.no_grad():
        outputs = network(images)
        assert_close(outputs, compute_reference_outputs(network, images), atol=1e-4, rtol=0)
        single_outputs = compute_reference_outputs(network, images[-1:])
    for actual, expected in zip(outputs, single_outputs, strict=True):
        assert actual.shape == (batch_size, 32, math.ceil(height / 4), math.ceil(width / 4))
        assert_close(actual[-1:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("core_count", "fold", "axial"), [(2, True, True), (16, True, False), (80, False, False)]
)
@torch.no_grad()
def test_large_images_select_fast_forms_once_per_pass(core_count, fold, axial, monkeypatch):
    arch = dict(embed_dims=64, num_layers=2, num_heads=2)
    network = build_perturbed_network(arch, max_cores=80, active_cores=core_count)
    images = torch.randn(2, 3, 200, 180)
    chosen_forms = []
    record_calls(monkeypatch, CHOOSE_FORM, chosen_forms)
    # With `fast_forms=False`, the reference chooses no form.
    assert_close(network(images), compute_reference_outputs(network, images), atol=1e-4, rtol=0)
    (form,) = chosen_forms
    assert form.chunk_size < 50 * 45
    assert (form.fold, form.axial) == (fold, axial)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    ("batch_size", "side", "core_count", "expected"),
    [
        (1, 32, 8, Form()),  # The GPU is launch-bound here, and folding adds launches.
        (2, 64, 16, Form()),
        (1, 256, 64, Form()),
        (1, 256, 8, Form(fold=True)),
        (1, 512, 8, Form(fold=True, chunk_size=65536)),
    ],
)
@torch.no_grad()
def test_gpu_inference_calls_block_forward_unless_it_needs_chunks(
    batch_size, side, core_count, expected
):
    learned_blocks = list(build_perturbed_network().blocks)
    gathered_blocks = list(build_perturbed_network(**GATHERED_OPTIONS).blocks)
    with FakeTensorMode():
        tokens = torch.empty(batch_size, core_count + side**2, 768, device="cuda")
        grid = Grid(side, side, None)
        assert choose_form(ARCHS["base"], tokens, grid, training=False) == expected
        for plan in plan_learned_layers(learned_blocks, tokens, grid, "patches", expected):
            assert (plan.run_block is call_block) == (expected.chunk_size is None)
        for plan in plan_gathered_layers(gathered_blocks, tokens, grid, ARCHS["base"]):
            assert plan.run_block is call_block


@pytest.mark.parametrize(
    ("training", "hooked_index", "expected"),
    [
        (True, None, [False, False, True]),
        (True, 0, [True, True, True]),
        (False, 1, [False, True, False]),
    ],
)
def test_frozen_and_unmodified_layers_keep_the_inference_form(training, hooked_index, expected):
    network = build_perturbed_network(THREE_LAYER_ARCH, frozen_stages=2).train(training)
    if hooked_index is not None:
        network.blocks[hooked_index].fc1.register_forward_hook(double_output)
    tokens = torch.randn(1, 2 + 16, 32)
    with torch.set_grad_enabled(training):
        plans = plan_learned_layers(network.blocks, tokens, Grid(4, 4, None), "patches", Form())
    assert [plan.run_block is call_block for plan in plans] == expected


def test_onednn_matches_the_reference_on_two_threads():
    """torch dispatches to oneDNN only for layers as large as these."""
    arch = dict(embed_dims=384, num_layers=2, num_heads=6)
    network = build_perturbed_network(arch, active_cores=8)
    images = torch.randn(2, 3, 120, 100)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.no_grad():
            expected = compute_reference_outputs(network, images)
            for form in (None, Form(chunk_size=300, onednn=True)):
                network.form = form
                assert_close(network(images), expected, atol=1e-4, rtol=0)
    finally:
        torch.set_num_threads(thread_count)


def edit_source(monkeypatch, function, old, new):
    """Replace code inside `function`. Like an edit to its file, this is invisible at run time."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    namespace = dict(function.__globals__)
    exec(source.replace(old, new), namespace)
    monkeypatch.setattr(function, "__code__", namespace[function.__name__].__code__)


@BOTH_NETWORKS
@pytest.mark.parametrize("with_cp", [False, True])
def test_editing_block_forward_changes_training(options, with_cp, monkeypatch):
    network = build_perturbed_network(train_cores=2, with_cp=with_cp, **options).train()
    images = torch.randn(2, 3, 40, 40)
    feed_forward = "self.feed_forward(self.norm_ffn(tokens))"
    for is_edited in (False, True):
        if is_edited:
            forward = type(network.blocks[0]).forward
            edit_source(monkeypatch, forward, feed_forward, f"0 * {feed_forward}")
        network.zero_grad()
        network(images)[0].sin().sum().backward()
        for block in network.blocks:
            assert block.fc2.weight.grad.any() != is_edited


@BOTH_NETWORKS
@pytest.mark.parametrize("training", [False, True])
def test_block_subclass_is_called_in_training_and_in_inference(options, training):
    network = build_perturbed_network(**options).train(training)
    token_counts = []

    class RecordingBlock(type(network.blocks[0])):
        def forward(self, tokens, core_state, grid):
            outputs = super().forward(tokens, core_state, grid)
            token_counts.append((tokens.shape[1], outputs[0].shape[1]))
            return outputs

    network.blocks[-1].__class__ = RecordingBlock
    with torch.set_grad_enabled(training):
        network(torch.randn(1, 3, 40, 40))
    ((input_count, output_count),) = token_counts
    assert output_count == input_count


def test_training_folds_the_projections():
    network = build_perturbed_network(train_cores=2).train().to("meta")
    flop_counts = []
    for form in (None, Form(fold=False)):
        network.form = form
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, 3, 160, 160, device="meta"))
        flop_counts.append(counter.get_total_flops())
    default_flops, unfolded_flops = flop_counts
    assert default_flops < 0.9 * unfolded_flops


class DoubledLinear(torch.nn.Linear):
    def forward(self, tokens):
        return 2 * super().forward(tokens)


class DoubledAttention(CoreAttention):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


def double_output(_module, _inputs, output):
    return 2 * output


def double_input(_module, inputs):
    return 2 * inputs[0]


def subtract_token_mean(_module, _inputs, output):
    return output - output.mean(dim=1, keepdim=True)


def patch_attention_class(_block, monkeypatch):
    forward = CoreAttention.forward
    monkeypatch.setattr(CoreAttention, "forward", lambda *inputs: 2 * forward(*inputs))


def register_global_hook(block, monkeypatch):
    def double_fc1_output(module, _inputs, output):
        return 2 * output if module is block.fc1 else None

    monkeypatch.setitem(torch.nn.modules.module._global_forward_hooks, -1, double_fc1_output)


MODIFICATIONS = {
    "hook on attn": lambda block, _: block.attn.register_forward_hook(double_output),
    "hook on fc1": lambda block, _: block.fc1.register_forward_hook(double_output),
    "hook on the mover": lambda block, _: block.mover.head.register_forward_hook(double_output),
    "pre-hook": lambda block, _: block.attn.k_proj.register_forward_pre_hook(double_input),
    "hook over all tokens": lambda block, _: block.norm_ffn.register_forward_hook(
        subtract_token_mean
    ),
    "global hook": register_global_hook,
    "subclass": lambda block, _: setattr(block.attn, "__class__", DoubledAttention),
    "patched class": patch_attention_class,
    "patched instance": lambda block, _: setattr(block.attn.v_proj, "forward", torch.sin),
    "replaced module": lambda block, _: setattr(block.attn, "v_proj", DoubledLinear(32, 32)),
    "no bias": lambda block, _: setattr(block, "fc1", torch.nn.Linear(32, 96, bias=False)),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
@pytest.mark.parametrize("layer_index", [1, 2], ids=["inner layer", "last layer"])
@torch.no_grad()
def test_fast_forms_never_skip_a_modification(name, layer_index, monkeypatch):
    network = build_perturbed_network(THREE_LAYER_ARCH, active_cores=2)
    images = torch.randn(1, 3, 160, 160)
    (unmodified,) = network(images)
    MODIFICATIONS[name](network.blocks[layer_index], monkeypatch)
    (actual,) = network(images)
    network.fast_forms = False
    assert_close(actual, network(images)[0], atol=1e-4, rtol=0)
    assert (actual - unmodified).abs().max() > 1e-2


def test_backward_hook_on_a_projection_is_called():
    network = build_perturbed_network(train_cores=2).train()
    calls = []
    network.blocks[0].attn.v_proj.register_full_backward_hook(lambda *_: calls.append(1))
    network(torch.randn(1, 3, 160, 160))[0].sin().sum().backward()
    assert calls == [1]


@pytest.mark.parametrize("has_hook", [False, True])
def test_packed_projection_equals_the_three_separate_projections(has_hook):
    attn = build_perturbed_network().blocks[0].attn
    tokens = torch.randn(2, 7, 32)
    if has_hook:
        attn.k_proj.register_forward_hook(double_output)
    expected = torch.stack(attn.project_qkv(tokens, None)).permute(1, 3, 0, 2, 4)
    assert_close(attn.project_packed(tokens), expected)
