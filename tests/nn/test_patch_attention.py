"""`patch_attention` in the models of transformers and timm."""

import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from patchable_models import (
    FAMILIES,
    SIZES,
    TIMM_SIZES,
    VIT_SIZES,
    build_model,
    build_timm_model,
    build_transformers_model,
    compute_output,
)
from support import one_stack, require_torch
from torch.testing import assert_close
from torchvision.transforms.functional import normalize
from vits import NORMALIZATION, write_vit

import mmveca
from mmveca.errors import OptionError
from mmveca.patching import interception

LIBRARIES = ["dinov2", "timm eva02"]  # one family of each
APPROXIMATE = dict(cores=3, window=2)
TOLERANCE = dict(atol=1e-4, rtol=1e-4)
IMAGENET_NORMALIZATION = dict(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])


def compute_gradients(model, *batches):
    model.zero_grad()
    torch.manual_seed(1)
    sum(compute_output(model, images).sin().mean() for images in batches).backward()
    parameters = model.named_parameters()
    return {name: value.grad.clone() for name, value in parameters if value.grad is not None}


def assert_different(actual, expected):
    assert (actual - expected).abs().max() > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_one_window_equals_the_original_and_small_windows_differ(family):
    model = build_model(family)
    images = torch.randn(2, 3, 64, 64)
    expected = compute_output(model, images)
    expected_gradients = compute_gradients(model.train(), images)
    weights = {name: value.data_ptr() for name, value in model.state_dict().items()}

    attention = mmveca.patch_attention(model, cores=0, window=8)
    assert_close(compute_gradients(model, images), expected_gradients, **TOLERANCE)
    with torch.inference_mode():
        assert_close(compute_output(model.eval(), images), expected, **TOLERANCE)
    assert attention.last_modes == ["gathered"] * 4
    assert {name: value.data_ptr() for name, value in model.state_dict().items()} == weights

    attention.window = 2
    attention.cores = 3
    assert_different(compute_output(model, images), expected)
    attention.remove()
    assert torch.equal(compute_output(model, images), expected)


@pytest.mark.parametrize("family", ["dinov2", "dinov3", "depth anything", "timm dinov3"])
def test_a_core_token_for_each_patch_is_exact_at_any_batch_and_size(family):
    model = build_model(family)
    original = copy.deepcopy(model)
    attention = mmveca.patch_attention(model.double(), cores=80, window=3)
    for shape in [(1, 3, 16, 16), (3, 3, 48, 96), (2, 3, 112, 32)]:
        images = torch.randn(shape).double()
        expected = compute_output(original.double(), images)
        assert_close(compute_output(model, images), expected, **TOLERANCE)
        assert attention.last_modes == ["gathered"] * 4


def test_an_empty_batch_gives_an_empty_output():
    model = build_model("timm vit", dynamic_img_size=False)
    mmveca.patch_attention(model, **APPROXIMATE)
    with torch.no_grad():
        assert model(torch.randn(0, 3, 64, 64)).shape == (0, 3)


def test_a_patched_vit_equals_its_converted_backbone():
    from transformers import Dinov2Model

    directory = write_vit("Dinov2", dict(patch_size=16, image_size=64, num_hidden_layers=3))
    backbone = mmveca.load_backbone(directory, active_cores=5, window=2)
    model = Dinov2Model.from_pretrained(directory)
    mmveca.patch_attention(model, cores=5, window=2)
    images = torch.rand(2, 3, 96, 160)
    _, expected = backbone.forward_tokens(normalize(images, **IMAGENET_NORMALIZATION))
    actual = compute_output(model, normalize(images, **NORMALIZATION))
    assert_close(actual[:, 1:], expected, **TOLERANCE)


@one_stack
def test_real_dinov2_keeps_its_features(sample_data_root):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    model = AutoModel.from_pretrained(name)
    image = Image.open(min((sample_data_root / "coco").rglob("*.jpg")))
    inputs = AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    with torch.no_grad():
        expected = model(**inputs).last_hidden_state
        mmveca.patch_attention(model, cores=64)
        similarity = torch.cosine_similarity(model(**inputs).last_hidden_state, expected, dim=2)
    assert 0.97 < similarity.mean() < 0.9999


@pytest.mark.parametrize("family", LIBRARIES)
def test_by_default_only_large_images_are_gathered(family, monkeypatch):
    monkeypatch.setattr(interception, "MIN_CPU_PATCHES", 200)
    model = build_model(family)
    small_images = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        expected = compute_output(model, small_images)
    attention = mmveca.patch_attention(model)
    assert attention.last_modes == [None] * 4
    compute_output(model, torch.randn(1, 3, 128, 128))
    assert attention.last_modes == ["gathered"] * 4
    with torch.no_grad():
        assert torch.equal(compute_output(model, small_images), expected)
    assert repr(attention).endswith("of 4 layers, 0 last ran gathered and 4 dense)")

    for attention.cores, mode in [(64, "gathered"), (None, "dense")]:
        compute_output(model, small_images)
        assert attention.last_modes == [mode] * 4
    assert (attention.cores, attention.window) == (64, 8)


@pytest.mark.parametrize("family", ["dinov2", "dinov3", "timm eva02"])
def test_autocast_is_close_to_float32(family):
    model = build_model(family).train()
    attention = mmveca.patch_attention(model, cores=16, window=4)
    images = torch.randn(2, 3, 64, 64)
    expected = compute_gradients(model, images)
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_gradients(model, images)
    assert attention.last_modes == ["gathered"] * 4
    flatten = torch.nn.utils.parameters_to_vector
    assert torch.cosine_similarity(flatten(actual.values()), flatten(expected.values()), 0) > 0.95


def enable_checkpointing(model, is_reentrant, monkeypatch):
    if hasattr(model, "set_grad_checkpointing"):
        monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", is_reentrant)
        model.set_grad_checkpointing()
    else:
        model.gradient_checkpointing_enable(dict(use_reentrant=is_reentrant))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("family", ["dinov2", "timm vit"])
def test_checkpointing_recomputes_each_pass_with_its_own_state(family, is_reentrant, monkeypatch):
    model = build_model(family).train()
    attention = mmveca.patch_attention(model, window=2)
    shapes = [(32, 64), (64, 32), (64, 32)]
    batches = [torch.randn(2, 3, *shape) for shape in shapes]

    def compute_all_gradients():
        model.zero_grad()
        loss = 0
        for attention.cores, images in zip((3, 5, 3), batches, strict=True):
            loss = loss + compute_output(model, images).sin().mean()
        with ThreadPoolExecutor() as executor:  # A GPU's backward pass has its own thread.
            executor.submit(loss.backward).result()
        return [parameter.grad for parameter in model.parameters()]

    expected = compute_all_gradients()
    enable_checkpointing(model, is_reentrant, monkeypatch)
    assert_close(compute_all_gradients(), expected)


def test_checkpointing_with_offloaded_inputs_is_refused(monkeypatch):
    model = build_model("dinov2").train()
    enable_checkpointing(model, False, monkeypatch)
    images = torch.randn(1, 3, 64, 64)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        expected = compute_gradients(model, images)
        attention = mmveca.patch_attention(model)
        assert_close(compute_gradients(model, images), expected)  # A dense pass needs no state.
        attention.cores = 3
        with pytest.raises(OptionError, match="do not offload their inputs"):
            compute_gradients(model, images)


def test_saved_states_are_released_when_the_first_block_needs_no_gradients():
    model = build_model("timm vit")
    model.blocks[0].requires_grad_(False)
    mmveca.patch_attention(model, **APPROXIMATE)
    states = model.blocks[1].attn.forward.encoder.states
    for _ in range(5):
        with torch.no_grad():
            tokens = model.blocks[0](model._pos_embed(model.patch_embed(torch.randn(1, 3, 64, 64))))
        model.blocks[1:](tokens).sum().backward()
    assert len(states._saved) <= 6


def test_blocks_never_run_on_an_earlier_images_grid():
    model = build_model("timm vit")
    images = torch.randn(1, 3, 64, 64)
    attention = mmveca.patch_attention(model)
    model.blocks(torch.randn(1, 65, 32))  # Dense attention needs no grid.
    attention.cores = 3
    model(images)
    model.set_input_size(img_size=(64, 64), patch_size=(4, 4))  # This replaces the convolution.
    with pytest.raises(OptionError, match="call patch_attention again"):
        model(images)
    expected = copy_without_patch(model, attention)(images)
    mmveca.patch_attention(model, cores=0, window=16)
    assert_close(model(images), expected, **TOLERANCE)
    with pytest.raises(OptionError, match="was removed"):
        attention.cores = 8


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_dense_pass_does_not_hide_a_replaced_embedding(has_gradients):
    model = build_model("timm vit")
    images = torch.randn(1, 3, 64, 64)
    attention = mmveca.patch_attention(model)
    with torch.set_grad_enabled(has_gradients):
        model(images)
        model.set_input_size(img_size=(64, 64), patch_size=(4, 4))
        model(images)
        assert set(attention.last_modes) == {"dense"}
        attention.cores = 3
        with pytest.raises(OptionError, match="call patch_attention again"):
            model(images)


def copy_without_patch(model, attention):
    model_copy, attention_copy = copy.deepcopy((model, attention))
    attention_copy.remove()
    return model_copy


def test_checkpointing_works_when_a_block_is_skipped():
    model = build_model("timm vit").train()
    mmveca.patch_attention(model, **APPROXIMATE)
    del model.blocks[1]
    images = torch.randn(1, 3, 64, 64)
    expected = compute_gradients(model, images)
    model.set_grad_checkpointing()
    assert_close(compute_gradients(model, images), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("family", LIBRARIES)
def test_a_copy_has_its_own_patch(family, clone):
    model = build_model(family)
    images = torch.randn(1, 3, 64, 64)
    dense_output = compute_output(copy.deepcopy(model), images)
    attention = mmveca.patch_attention(model, **APPROXIMATE)
    model_copy = clone(model)
    expected = compute_output(model, images)
    attention.remove()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert torch.equal(compute_output(model_copy, images), expected)

    copy_attention = mmveca.patch_attention(model_copy, cores=9)
    assert_different(compute_output(model_copy, images), expected)
    copy_attention.remove()
    assert torch.equal(compute_output(model_copy, images), dense_output)
    assert not any("forward" in vars(module) for module in model_copy.modules())


@pytest.mark.parametrize("family", LIBRARIES)
def test_two_threads_keep_their_own_grids_and_clusters(family):
    model = build_model(family)
    mmveca.patch_attention(model, **APPROXIMATE)
    batches = [torch.randn(1, 3, 32, 96), torch.randn(1, 3, 96, 32)]
    expected = [compute_output(model, images) for images in batches]
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_thread(*_):
        barrier.wait()

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(wait_for_other_thread)
    with ThreadPoolExecutor(2) as executor:
        actual = list(executor.map(functools.partial(compute_output, model), batches))
    assert_close(actual, expected)


def test_a_model_with_the_same_config_stays_dense_even_after_an_interrupt():
    model = build_model("dinov2")
    other_model = type(model)(model.config).eval()
    images = torch.randn(1, 3, 64, 64)
    expected = compute_output(other_model, images)
    mmveca.patch_attention(model, **APPROXIMATE)

    def interrupt(*_):
        raise KeyboardInterrupt

    projection = next(inner for inner in model.modules() if isinstance(inner, torch.nn.Linear))
    projection.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(images)
    assert torch.equal(compute_output(other_model, images), expected)


def test_a_text_encoder_beside_the_vit_stays_dense():
    text_config = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    model = build_transformers_model(
        "SiglipModel", "SiglipConfig", vision_config=VIT_SIZES, text_config=text_config
    )
    inputs = dict(input_ids=torch.randint(9, (2, 7)), pixel_values=torch.randn(2, 3, 64, 64))
    expected = model(**inputs)
    attention = mmveca.patch_attention(model, **APPROXIMATE)
    actual = model(**inputs)
    assert attention.last_modes == ["gathered"] * 4
    assert torch.equal(actual.text_embeds, expected.text_embeds)
    assert_different(actual.image_embeds, expected.image_embeds)


def test_other_wrappers_of_forward_keep_working():
    model = build_model("timm vit")
    module = model.blocks[1].attn

    def scale_output(factor):
        forward = module.forward
        module.forward = lambda *args, **kwargs: factor * forward(*args, **kwargs)

    images = torch.randn(1, 3, 64, 64)
    expected = model(images)
    scale_output(2)
    attention = mmveca.patch_attention(model, **APPROXIMATE)
    scale_output(0.5)
    assert_different(model(images), expected)
    attention.remove()
    assert torch.equal(model(images), expected)


def test_the_models_own_softmax_scale_applies():
    model = build_model("siglip")
    for module in model.modules():
        if hasattr(module, "scale"):
            module.scale = 0.7
    images = torch.randn(1, 3, 64, 64)
    expected = compute_output(model, images)
    mmveca.patch_attention(model, cores=0)
    assert_close(compute_output(model, images), expected, **TOLERANCE)


@require_torch("2.9")
def test_inference_compiles_as_one_graph():
    torch.compiler.reset()
    model = build_model("timm vit", depth=2)
    attention = mmveca.patch_attention(model, **APPROXIMATE)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    images = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        assert_close(compiled(images), model(images))
    attention.cores = None
    attention.window = None
    assert_close(compiled(images), model(images))  # A dense pass may also require gradients.


def create_builder(prefix, **options):
    return functools.partial(
        build_transformers_model, f"{prefix}Model", f"{prefix}Config", **options
    )


def build_unfused_timm_model():
    model = build_model("timm vit")
    model.blocks[2].attn.fused_attn = False
    return model


UNSUPPORTED_MODELS = {
    "swin": (create_builder("Swin"), "hierarchical"),
    "segformer": (create_builder("Segformer"), "hierarchical"),
    "timm swin": (lambda: build_timm_model("swin_tiny_patch4_window7_224"), "hierarchical"),
    "timm hiera": (lambda: build_timm_model("hiera_tiny_224"), "hierarchical"),
    "timm sam": (lambda: build_timm_model("samvit_base_patch16_224"), "within windows"),
    "beit": (create_builder("Beit", use_relative_position_bias=True), "position bias"),
    "timm beit": (lambda: build_timm_model("beit_base_patch16_224"), "position bias"),
    "yolos": (create_builder("Yolos"), "detection tokens"),
    "mae": (create_builder("ViTMAE"), "shuffles"),
    "resnet": (create_builder("ResNet"), "No attention was replaced in ResNetModel"),
    "bert": (create_builder("Bert"), "No attention was replaced in BertModel"),
    "eager": (create_builder("Siglip", attn_implementation="eager"), "'sdpa'"),
    "timm unfused": (build_unfused_timm_model, r"set_fused_attn\(True\)"),
    "veca": (lambda: mmveca.VECA("tiny"), "already attends through core tokens"),
    "no module": (dict, "pass its `model` attribute"),
}


@one_stack
@pytest.mark.parametrize("name", UNSUPPORTED_MODELS)
def test_an_unsupported_model_is_refused_with_the_cause(name):
    build, message = UNSUPPORTED_MODELS[name]
    with torch.device("meta"):
        model = build()
    with pytest.raises(OptionError, match=message):
        mmveca.patch_attention(model)


def test_an_unsupported_call_is_refused_with_the_cause():
    images = torch.randn(1, 3, 64, 64)
    model = build_model("timm vit", attn_drop_rate=0.1)
    mmveca.patch_attention(model, **APPROXIMATE)
    mask = torch.ones(65, 65, dtype=torch.bool)
    assert_close(model(images, attn_mask=mask), model(images))
    mask[7, 9] = False
    for options in (dict(attn_mask=mask), dict(attn_mask=mask.log()), dict(is_causal=True)):
        with pytest.raises(OptionError, match="block 0, because it has an attention mask or bias"):
            model(images, **options)
    with pytest.raises(OptionError, match="features_only=True"):
        pytest.importorskip("timm").models.create_feature_extractor(model, ["norm"])
    with pytest.raises(OptionError, match="attn_drop_rate set to 0"):
        model.train()(images)
    model.blocks[2].attn.fused_attn = False
    with pytest.raises(OptionError, match="No attention was replaced in the Attention of block 2"):
        model.eval()(images)

    model = build_timm_model("vit_tiny_patch16_224", **TIMM_SIZES, patch_drop_rate=0.5)
    mmveca.patch_attention(model, **APPROXIMATE)
    with pytest.raises(OptionError, match="not run directly after the patch embedding"):
        model.blocks(torch.randn(1, 65, 32))
    with pytest.raises(OptionError, match="33 tokens from 8 x 8 patches"):
        model(images)


def test_invalid_settings_are_refused_and_change_nothing():
    model = build_transformers_model("Dinov2Model", "Dinov2Config", **SIZES)
    for options in (dict(cores=-1), dict(window=2.5), dict(cores=True), dict(cores=0, window=0)):
        with pytest.raises(OptionError, match=next(iter(options))):
            mmveca.patch_attention(model, **options)
    attention = mmveca.patch_attention(model, window=0)
    with pytest.raises(OptionError, match="attend to no patch"):
        attention.cores = 0
    with pytest.raises(AttributeError):
        attention.core = 8
    assert (attention.cores, attention.window) == (64, 0)
    attention.remove()
    with pytest.raises(OptionError, match="was removed"):
        attention.cores = 8
