"""The code in docs/patch-attention.md, on small random models of the real classes."""

import re

import pytest
from patchable_models import build_model
from PIL import Image
from support import REPOSITORY_ROOT, one_stack

pytestmark = one_stack


def run_recipe(index):
    manual = (REPOSITORY_ROOT / "docs/patch-attention.md").read_text()
    code = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[index]
    code = re.sub(r'name = ".*"', 'name = "./model"', code)
    code = code.replace("1036", "512")  # the depth model's size, at patches of 8 px
    Image.effect_noise((90, 70), 50).convert("RGB").save("photo.jpg")
    variables = {}
    exec(code, variables)
    return variables


def test_timm_recipe(monkeypatch, capsys):
    timm = pytest.importorskip("timm")
    model = build_model("timm dinov2", patch_size=14)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    assert run_recipe(0)["tokens"].shape == (1, 5 + 48 * 48, 32)
    assert capsys.readouterr().out.strip() == str(["gathered"] * 4)


def test_segmentor_recipe():
    from transformers import EomtImageProcessor

    build_model("eomt").save_pretrained("model")
    size = dict(shortest_edge=64, longest_edge=64)
    EomtImageProcessor(size=size, do_pad=True).save_pretrained("model")
    variables = run_recipe(1)
    assert variables["segment_ids"].shape == (70, 90)
    assert variables["attention"].last_modes == ["gathered"] * 4


def test_depth_recipe():
    from transformers import DPTImageProcessor

    build_model("depth anything").save_pretrained("model")
    DPTImageProcessor(keep_aspect_ratio=True, ensure_multiple_of=8).save_pretrained("model")
    variables = run_recipe(2)
    assert Image.open("depth.png").size == (90, 70)
    assert variables["attention"].last_modes == ["gathered"] * 4
