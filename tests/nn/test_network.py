"""The network's training behavior, precision, memory, core counts and input validation."""

import copy
from collections import Counter

import pytest
import torch
from support import (
    GATHERED_OPTIONS,
    MICRO_ARCH,
    build_perturbed_network,
    record_calls,
    require_torch,
    run_python,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mmveca.errors import OptionError, WeightsError
from mmveca.nn import Form, VECANetwork, runtime
from mmveca.nn.budget import CoreBudget
from mmveca.nn.learned_cores import sample_farthest_points


@pytest.mark.parametrize(
    "options",
    [{}, dict(out_type="cls_token"), dict(out_indices=0), dict(frozen_stages=1, with_cp=True)],
    ids=str,
)
def test_every_trainable_parameter_gets_a_gradient_at_every_core_count(options):
    for core_count in (1, *range(8, 65, 8)):
        network = build_perturbed_network(max_cores=64, train_cores=core_count, **options).train()
        (output,) = network(torch.randn(2, 3, 24, 40))
        (output * torch.randn_like(output)).sum().backward()
        for name, parameter in network.named_parameters():
            assert (parameter.grad is not None) == parameter.requires_grad, (name, core_count)
            # A softmax over one core token is constant, so some gradients are then zero.
            if parameter.requires_grad and core_count > 1:
                assert parameter.grad.any(), (name, core_count)
        if network.cores.tokens.requires_grad:
            has_gradient = network.cores.tokens.grad.any(dim=1)
            assert torch.equal(has_gradient, torch.arange(64) < core_count)


def test_every_pixel_affects_the_output_if_the_size_is_not_a_multiple_of_the_patch_size():
    images = torch.randn(1, 3, 9, 14, requires_grad=True)
    build_perturbed_network()(images)[0].square().sum().backward()
    assert images.grad.abs().amax(dim=1).all()


def compute_gradients_and_saved_numel(network, images):
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        loss = network(images)[0].square().mean()
    return torch.autograd.grad(loss, list(network.parameters())), sum(saved_sizes)


def test_checkpointing_gives_the_same_gradients_and_saves_fewer_activations():
    network = build_perturbed_network(drop_path_rate=0.3, train_cores=4).train()
    images = torch.randn(4, 3, 32, 32)
    expected, baseline_numel = compute_gradients_and_saved_numel(network, images)
    network.with_cp = True
    actual, checkpointed_numel = compute_gradients_and_saved_numel(network, images)
    assert_close(actual, expected)
    assert checkpointed_numel < baseline_numel / 3


def test_drop_path_applies_only_in_training():
    images = torch.randn(1, 3, 16, 16).expand(16, -1, -1, -1)
    network = build_perturbed_network(drop_path_rate=0.5, coord_shift=0, coord_rescale=1)
    assert network.train()(images)[0].std(dim=0).max() > 0.1
    assert network.eval()(images)[0].std(dim=0).max() < 1e-5


def test_coordinate_jitter_is_sampled_once_per_training_batch():
    images = torch.randn(1, 3, 16, 16).expand(16, -1, -1, -1)
    network = build_perturbed_network(train_cores=16).train()
    (first_output,) = network(images)
    assert first_output.std(dim=0).max() < 1e-5
    assert not torch.allclose(first_output, network(images)[0], atol=1e-3)
    network.eval()
    assert torch.equal(network(images)[0], network(images)[0])


def test_fully_frozen_network_stays_in_eval_mode():
    network = build_perturbed_network(frozen_stages=2, drop_path_rate=0.5).train()
    images = torch.randn(2, 3, 16, 16)
    assert not any(parameter.requires_grad for parameter in network.parameters())
    assert_close(network(images), network.eval()(images))


@pytest.mark.parametrize(
    ("form", "needs_gradients"),
    [(Form(), True), (Form(fold=True), True), (Form(fold=True, axial=True, chunk_size=20), False)],
    ids=str,
)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=require_torch("2.3"))]
)
def test_autocast_keeps_coordinates_and_rotations_in_fp32(
    dtype, form, needs_gradients, monkeypatch
):
    network = build_perturbed_network()
    network.form = form
    images = torch.randn(2, 3, 32, 32)
    (expected,) = network(images)
    rotations = []  # of the patches, and then of each layer's core tokens
    record_calls(monkeypatch, "mmveca.nn.rope.Rope.compute_rotations", rotations)
    with torch.autocast("cpu", dtype), torch.set_grad_enabled(needs_gradients):
        (actual,) = network(images)
    assert [tensor.dtype for tensor in rotations] == [torch.float32] * 3
    assert 0 < (actual - expected).abs().mean() < 0.03
    if needs_gradients:
        actual.square().mean().backward()
        assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@torch.no_grad()
def test_bf16_weights_give_outputs_close_to_fp32():
    network = build_perturbed_network()
    images = torch.randn(1, 3, 160, 160)
    (expected,) = network(images)
    (actual,) = network.bfloat16()(images.bfloat16())
    assert actual.dtype == torch.bfloat16
    assert (actual - expected).abs().mean() < 0.05


class OpRecorder(TorchDispatchMode):
    """A context that records the names of all ops and the size of their largest result."""

    def __init__(self):
        super().__init__()
        self.op_names = set()
        self.max_numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.op_names.add(op.__name__.partition(".")[0])
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result


# With gathered core tokens the limit is higher, since each window has its own copy of them.
@pytest.mark.parametrize(
    ("options", "max_numel"),
    [({}, 4096**2 / 20), (dict(GATHERED_OPTIONS, window=8), 4096**2 / 10)],
    ids=["learned", "gathered"],
)
def test_training_has_no_quadratic_tensor_and_no_host_synchronization(options, max_numel):
    network = build_perturbed_network(train_cores=16, **options).train()
    with OpRecorder() as recorder:
        network(torch.randn(1, 3, 256, 256))[0].sum().backward()
    assert 0 < recorder.max_numel < max_numel
    assert "_local_scalar_dense" not in recorder.op_names


def test_layers_share_the_patch_rotations():
    network = build_perturbed_network()
    grids = []
    for block in network.blocks:
        block.register_forward_pre_hook(lambda _block, inputs: grids.append(inputs[2]))
    network(torch.randn(1, 3, 16, 16))
    assert grids[0].rotations is grids[1].rotations


def test_inference_allocates_no_tensor_larger_than_the_tokens():
    network = build_perturbed_network(dict(MICRO_ARCH, feedforward_channels=128))
    images = torch.randn(1, 3, 512, 512)
    with torch.no_grad(), OpRecorder() as recorder:
        network(images)
    assert recorder.max_numel == (128 * 128 + 16) * 32


def test_cudnn_plans_are_limited_to_the_first_shapes(monkeypatch):
    monkeypatch.setattr(runtime, "_cudnn_planned_shapes", set())
    queries = [torch.empty(length, 0) for length in (*range(100), 0)]
    planned_lengths = [len(q) for q in queries if not runtime._exceeds_cudnn_plan_limit(q, q)]
    assert planned_lengths == [*range(runtime.MAX_CUDNN_PLANS), 0]


def draw_core_counts(seed, first_step, step_count):
    budget = CoreBudget(64, None)
    budget.seed = seed
    budget.step = first_step
    return [budget.draw_count() for _ in range(step_count)]


def test_core_counts_follow_their_weights_and_depend_only_on_seed_and_step():
    frequencies = Counter(draw_core_counts(0, 0, 8000))
    weights = [round(frequencies[core_count] / 400) for core_count in range(8, 65, 8)]
    assert weights == [1, 1, 2, 2, 3, 3, 4, 4]
    torch.manual_seed(5)
    assert draw_core_counts(0, 10, 20) == draw_core_counts(0, 0, 30)[10:]
    assert draw_core_counts(1, 0, 20) != draw_core_counts(0, 0, 20)


def test_active_cores_warns_below_the_trained_counts_and_survives_loading():
    network = VECANetwork(MICRO_ARCH, max_cores=256, train_cores=(64, 128, 256))
    with pytest.warns(UserWarning, match="below the smallest trained core count, 64"):
        network.active_cores = 3
    network.load_state_dict(VECANetwork(MICRO_ARCH, max_cores=256).state_dict())
    assert copy.deepcopy(network).active_cores == 3
    network.active_cores = None
    assert network.active_cores == 256


def test_every_prefix_of_the_initial_core_positions_covers_the_image():
    positions = sample_farthest_points(64)
    random_points = 2 * torch.rand(500, 2) - 1
    assert positions[0].norm() < 0.15
    for count in (8, 16, 64):
        assert torch.cdist(random_points, positions[:count]).amin(dim=1).max() < 3 / count**0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((dict(active_cores=value), "from 1 to 64") for value in (0, 65, 2.5, "16", True)),
        (dict(arch="bas"), "Did you mean 'base'"),
        (dict(arch=dict(MICRO_ARCH, num_head=2)), "Did you mean 'num_heads'"),
        (dict(arch=dict(MICRO_ARCH, num_heads=16)), "multiple of 4"),
        (dict(arch=dict(embed_dims=32)), "lacks num_layers, num_heads"),
        (dict(train_cores=(8, 128)), "train_cores must be an integer from 1 to 64"),
        (dict(train_cores=dict(budgets=(8, 16), weights=(1,))), "one positive weight for each"),
        (dict(out_indices=(3, 5)), "With 2 layers"),
        (dict(out_type="featuremap"), "Did you mean 'featmap'"),
        (dict(drop_path_rate=1), "below 1"),
        (dict(frozen_stages=3), "from -1 to 2"),
    ],
    ids=str,
)
def test_invalid_option_raises_a_descriptive_error(options, message):
    with pytest.raises(OptionError, match=message):
        VECANetwork(**{"arch": MICRO_ARCH, **options})


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(3, 8, 8), r"\[B, 3, height, width\]"),
        (torch.zeros(1, 1, 8, 8), r"got \[1, 1, 8, 8\]"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "floating-point"),
        (torch.zeros(1, 3, 1, 1).expand(1, 3, 20000, 20000), "MMVECA_MAX_PIXELS"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(images, message):
    with pytest.raises(OptionError, match=message):
        build_perturbed_network()(images)


def test_environment_variable_sets_the_pixel_limit(monkeypatch):
    monkeypatch.setenv("MMVECA_MAX_PIXELS", "100")
    assert build_perturbed_network()(torch.zeros(1, 3, 10, 10))[0].shape[-1] == 3
    with pytest.raises(OptionError, match="limit of 100"):
        build_perturbed_network()(torch.zeros(1, 3, 10, 11))


def test_weights_with_a_different_head_count_are_rejected():
    state_dict = build_perturbed_network().state_dict()
    network = build_perturbed_network(dict(MICRO_ARCH, num_heads=4))
    with pytest.raises(WeightsError, match="num_heads"):
        network.load_state_dict(state_dict)


def test_network_imports_no_openmmlab_package():
    code = "import sys, mmveca.nn; print(*{name.split('.')[0] for name in sys.modules})"
    packages = run_python("-c", code).splitlines()[-1].split()
    assert {name for name in packages if name.startswith("mm")} - {"mmap"} == {"mmveca"}
