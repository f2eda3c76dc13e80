"""The licence of a pretrained ViT, in the docs and in a converted checkpoint."""

import re
from pathlib import Path

import pytest
import torch
from support import REPOSITORY_ROOT, require_packages, run_command
from vits import write_family_vit

from mmveca.distill.licenses import find_license
from mmveca.distill.timm_skeletons import build_one_layer_skeleton
from mmveca.distill.timm_vit import check_timm_class, check_timm_layers
from mmveca.distill.vit_weights import ViTWeights, identify_activation

FAMILY_ROW = re.compile(r"^\| [^|]+ \| `(\w+\.\w+)` \| ([\w.-]+) \|(.*)\|$", re.MULTILINE)


@require_packages("timm")
def test_documented_families_convert_and_have_the_licence_that_timm_records():
    import timm

    manual = (REPOSITORY_ROOT / "docs/convert.md").read_text()
    table = manual[manual.index("| family | ") :].partition("\n\n")[0]
    rows = FAMILY_ROW.findall(table)
    assert len(rows) == len(table.splitlines()) - 2
    for name, expected_license, other_names in rows:
        architecture, tag = name.split(".")
        skeleton = build_one_layer_skeleton(architecture)
        check_timm_class(skeleton, name)
        check_timm_layers(skeleton, name)
        block = skeleton.blocks[0]
        weights = ViTWeights.from_state_dict(skeleton.state_dict(), block.attn.num_heads, name)
        identify_activation(weights, block.mlp.act, "", name)

        sibling_names = timm.list_pretrained([f"vit_*.{tag}", f"deit*.{tag}"])
        assert name in sibling_names
        licenses = {timm.models.get_pretrained_cfg(sibling).license for sibling in sibling_names}
        assert licenses == {expected_license}, name
        for source in (name, f"timm/{name}@main", *re.findall("`(.*?)`", other_names)):
            assert find_license(source) == expected_license


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("\ufeff--- \r\ntags: [a]\r\nlicense: mit\r\n---\r\n# A model", "mit"),
        ("---\nlicense: other\nlicense_name: research-only\n---\n", "research-only"),
        ("---\nlicense: [unclosed\n---\n", None),
        ("license: mit", None),
    ],
)
def test_licence_comes_from_the_model_cards_front_matter(card, expected):
    Path("vit").mkdir()
    Path("vit/README.md").write_bytes(card.encode())
    assert find_license("vit") == expected


@pytest.mark.parametrize("name", ["a ViT", "vit_base_patch16_224.unknown", "absent.pth", "vit"])
def test_unknown_name_has_no_licence(name):
    assert find_license(name) is None


@require_packages("transformers")
def test_converted_checkpoint_records_the_licence():
    Path(write_family_vit("dinov2"), "README.md").write_text("---\nlicense: mit\n---\n")
    assert "vit (mit) applies" in run_command("convert", "vit", "--out", "veca.pth")
    teacher = torch.load("veca.pth", weights_only=True)["meta"]["mmveca"]["teacher"]
    assert teacher == dict(name="vit", license="mit", steps=0)
