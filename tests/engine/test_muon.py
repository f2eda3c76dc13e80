import copy

import torch
from mmengine.optim import build_optim_wrapper
from support import MICRO_ARCH, require_torch
from torch.testing import assert_close

from mmveca.distill.distiller import VECADistiller

pytestmark = require_torch("2.9")
SETTINGS = dict(lr=0.01, weight_decay=0.1)


def build_optimizer(model):
    config = dict(constructor="VECAOptimConstructor", optimizer=dict(type="MuonAdamW", **SETTINGS))
    return build_optim_wrapper(model, config).optimizer


def run_step(model, *optimizers, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    for optimizer in optimizers:
        optimizer.step()


def test_parameter_groups_and_updates_match_torchs_muon_and_adamw():
    model = VECADistiller(dict(type="VECA", arch=MICRO_ARCH), "unused", 24)
    reference_model = copy.deepcopy(model)
    initial_state = copy.deepcopy(model.state_dict())
    parameters = dict(reference_model.backbone.named_parameters())
    linear = [f"attn.{name}_proj" for name in ("q", "k", "v", "out")] + ["fc1"]
    names = [f"blocks.{n}.{layer}" for n in (0, 1) for layer in linear]
    matrices = [
        parameters.pop(f"{name}.weight") for name in (*names, "blocks.0.fc2", "output_proj")
    ]
    decayed = ("patch_embed.proj", "blocks.1.fc2", "blocks.1.mover.head")
    decayed = [parameters.pop(f"{name}.weight") for name in decayed]
    references = (
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **SETTINGS),
        torch.optim.AdamW(
            [dict(params=decayed), dict(params=parameters.values(), weight_decay=0)], **SETTINGS
        ),
    )
    optimizer = build_optimizer(model)
    for seed in range(3):
        run_step(model, optimizer, seed=seed)
        run_step(reference_model, *references, seed=seed)
    for key, value in model.named_parameters():
        expected = reference_model.state_dict()[key]
        # The reference orthogonalises in bf16, and we do in fp32 on a CPU.
        assert (value - expected).norm() < 0.05 * (expected - initial_state[key]).norm(), key


def test_a_restored_optimizer_gives_identical_updates():
    model = VECADistiller(dict(type="VECA", arch=MICRO_ARCH), "unused", 24)
    optimizer = build_optimizer(model)
    run_step(model, optimizer, seed=0)
    restored = copy.deepcopy(model)
    restored_optimizer = build_optimizer(restored)
    restored_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_step(model, optimizer, seed=1)
    run_step(restored, restored_optimizer, seed=1)
    assert_close(restored.state_dict(), model.state_dict(), atol=0, rtol=0)
