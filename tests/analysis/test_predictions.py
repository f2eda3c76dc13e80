"""`mmveca infer` and `Predictor` for each task."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import call_cli, draw_sample, read_json, run_failing_command, save_image

import mmveca
from mmveca.errors import OptionError


@pytest.mark.parametrize(
    ("family", "result_key"), [("seg", "segments"), ("det", "objects"), ("cls", "top")]
)
def test_infer_on_a_directory_skips_a_truncated_image(trained, family, result_key):
    image = draw_sample(0, 41, 59)[0]
    for name in ("a b.jpg", "a b.png", "deep/猫.JPG"):
        save_image(image, Path("images", name))
    Path("images/broken.jpg").write_bytes(Path("images/a b.jpg").read_bytes()[:700])
    config, checkpoint, _ = trained(family)
    flags = ["--cores", 16, "--min-score", 0, "--out-dir", "images/out"]
    for _ in range(2):  # The second run must ignore the overlays that the first one wrote.
        status, stdout, stderr = call_cli("infer", config, checkpoint, "images", *flags)
    assert status == 0
    assert "3 predicted, 1 skipped" in stdout
    assert "broken.jpg is truncated" in stderr

    content = read_json("images/out/results.json")
    assert [entry["image"] for entry in content["skipped"]] == ["images/broken.jpg"]
    for result in content["results"]:
        first_entry = result[result_key][0]
        assert (result["width"], result["height"], result["cores"]) == (59, 41, 16)
        assert first_entry["name"] == content["classes"][first_entry["label"]]
        assert Image.open(Path("images/out", result["overlay"])).height == 41
    if family == "seg":
        mask = np.asarray(Image.open(Path("images/out", result["mask"])))
        assert (mask == first_entry["label"]).sum() == first_entry["pixels"]
    if family == "det":
        from pycocotools.mask import decode

        assert decode(first_entry["mask"]).shape == (41, 59)
    assert "could be read" in run_failing_command("infer", config, checkpoint, "images/broken.jpg")


def test_core_count_applies_to_one_call_only(trained):
    config, checkpoint, _ = trained("det")
    predictor = mmveca.Predictor(config, checkpoint, min_score=0)
    image = draw_sample(0)[0]
    default = predictor(image)
    reduced = predictor(image, cores=8)
    from_array = predictor(np.asarray(image))
    from_file = predictor(save_image(image, Path("a.png")))
    assert (default.cores, reduced.cores, from_array.cores) == (64, 8, 64)
    assert default.to_dict() == from_array.to_dict() == from_file.to_dict()
    assert not np.array_equal(default.scores, reduced.scores)
    with pytest.raises(OptionError, match="from 1 to 64"):
        predictor(image, cores=65)
    with pytest.raises(OptionError, match="uint8"):
        predictor(np.zeros((8, 8, 3)))
