"""No command deletes or overwrites a file that a user made or edited."""

import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fit_support import override_cpu_defaults
from support import (
    MICRO_ARCH,
    STANDALONE_TOOLS,
    build_perturbed_network,
    call_cli,
    draw_sample,
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_random_vit,
)

from mmveca import cli
from mmveca.data.sets import synthetic
from mmveca.files import write_json
from mmveca.predict.export import write_graph_atomically

# Names that resemble mmveca's locks, temporary files, staging directory and feature cache.
LOOKALIKE_PATHS = (
    ".lock",
    ".fit.lock",
    ".infer.lock",
    ".notes.2024.partial",
    ".backup.1.partial_results/notes.txt",
    ".iter_notes.partial",
    "last_checkpoint",
    "results.partial/notes.txt",
    "masks/.draft.2.partial.txt",
    "features/train/0.png",
    "features/0123456789abcdef/0_0.npy",
)
FIT_FLAGS = "--pretrained micro.pth --max-iters 1"
TEST_FLAGS = (
    "--report --out out/scores.json --show-dir out/shown "
    "--cfg-options test_evaluator.output_dir=out/labels"
)
COMMANDS = {
    "train": "{config} --work-dir out --max-iters 1",
    "test": "{config} {checkpoint} --work-dir out " + TEST_FLAGS,
    "fit": "data --work-dir out " + FIT_FLAGS,
    "infer": "{checkpoint} data/images/0.png --out-dir out --probabilities --geojson",
    "sweep": "{config} {checkpoint} --work-dir out --cores 8",
    "visualize": "{checkpoint} data/images/0.png --out-dir out --size 32 --layers 0 --cores 8",
    "convert": "teacher --out out/veca.pth",
    "publish": "{checkpoint} out",
    "benchmark": "--models veca --arch tiny --sizes 32 --cores 8 --rounds 1 --out-dir out",
    "demo": "--work-dir out --max-iters 1",
}
MARKS = {
    "convert": [require_packages("transformers")],
    **dict.fromkeys(("sweep", "visualize", "benchmark", "demo"), (one_stack,)),
}
READ_ONLY_COMMANDS = {"check_data", "get_flops", "doctor", "configs"}
# `export` is slow, so its writer has a test of its own. `download` writes only where no file
# exists. The others run `train`, `test` or `fit`.
INDIRECT_COMMANDS = {"export", "download", "reproduce", "compare"}


@pytest.fixture(autouse=True)
def small_inputs(monkeypatch):
    override_cpu_defaults(monkeypatch, crop=32, batch=2)
    monkeypatch.setattr(
        synthetic,
        "write_synthetic_dataset",
        partial(synthetic.write_synthetic_dataset, train=4, val=1),
    )
    torch.save(
        build_perturbed_network(MICRO_ARCH, patch_size=16, max_cores=8).state_dict(), "micro.pth"
    )
    for index in range(3):
        image, mask = draw_sample(index)
        save_image(image, Path(f"data/images/{index}.png"))
        save_image(mask, Path(f"data/masks/{index}.png"))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_user_file(path, prefix=b""):
    """Write unique content with an old modification time, and return the content."""
    content = prefix + f"\n# made by a user: {path}\n".encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, (0, 0))
    return content


def test_every_command_is_covered_or_exempt():
    names = {name for group in cli.COMMAND_GROUPS.values() for name in group}
    names.update(STANDALONE_TOOLS)
    assert names == COMMANDS.keys() | READ_ONLY_COMMANDS | INDIRECT_COMMANDS


@one_stack
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in COMMANDS]
)
def test_command_keeps_user_files_at_and_beside_its_output_paths(name, trained):
    """Run the command once to discover its output paths, put user files there, and run it again."""
    config, checkpoint, _ = trained("seg")
    if name == "convert":
        write_random_vit(Path("teacher"))
    arguments = [name]
    for template in COMMANDS[name].split():
        arguments.append(template.format(config=config, checkpoint=checkpoint))
    Path("out").mkdir()
    run_command(*arguments)
    outputs = read_files("out")
    assert outputs

    generator = random.Random(name)
    user_files = {Path("out", path): b"" for path in LOOKALIKE_PATHS}
    for path, content in sorted(outputs.items()):
        user_files[path.with_name("notes.txt")] = b""
        # `infer` refuses a foreign results.json or areas.csv, and the cache rebuilds its files.
        is_exempt = path.name in ("results.json", "areas.csv") or path.match("features/*/*.npy")
        if not is_exempt:
            user_files[path] = generator.choice((b"", content))  # replaced, or edited
    expected = {write_user_file(path, prefix): path for path, prefix in user_files.items()}
    if name == "fit":
        arguments += ["--seed", 1]  # so that it does not resume from the replaced checkpoint
    run_command(*arguments)
    actual = read_files("out").values()
    for content, path in expected.items():
        assert any(data.startswith(content) for data in actual), path  # A log may have grown.


@one_stack
def test_fit_keeps_input_images_in_the_features_directory():
    os.renames("data/images", "data/features/train")
    expected = read_files("data")
    flags = ["--images", "features/train", "--labels", "masks", *FIT_FLAGS.split()]
    run_command("fit", "data", "--work-dir", "data", *flags)
    assert expected.items() <= read_files("data").items()
    assert list(Path("data/features").glob("*/*.npy"))


@one_stack
def test_fit_does_not_move_the_lists_that_define_the_split():
    Path("data/train.txt").write_text("0\n1\n")
    Path("data/val.txt").write_text("2\n")
    expected = read_files("data")
    assert "which is an input" in run_failing_command(
        "fit", "data", "--work-dir", "data", *FIT_FLAGS.split()
    )
    assert read_files("data") == expected


def test_fit_does_not_execute_a_script_named_like_its_plan():
    write_user_file(Path("out/plan.py"), b"open('executed', 'w')")
    run_command("fit", "data", "--work-dir", "out", "--plan-only", *FIT_FLAGS.split())
    assert not Path("executed").exists()


@one_stack
def test_infer_keeps_a_corrected_mask_that_the_next_job_does_not_write(trained):
    command = ["infer", trained("seg").checkpoint, "data/images/0.png", "--out-dir", "out"]
    run_command(*command, "--masks-as-trained")
    corrected = save_image(np.eye(9, dtype=np.uint8), Path("out/masks/0.png")).read_bytes()
    run_command(*command)
    assert [path.read_bytes() for path in Path("out").glob("masks/earlier_*/*")] == [corrected]


@one_stack
def test_infer_refuses_to_clear_its_own_input(trained):
    path = save_image(draw_sample(0)[0], Path("out/results.partial/0.png"))
    assert call_cli("infer", trained("seg").checkpoint, path, "--out-dir", "out").status == 1
    assert path.exists()


@one_stack
def test_resuming_another_run_does_not_rotate_the_checkpoints_in_the_work_directory(trained):
    config, source, _ = trained("seg")
    checkpoint = torch.load(source)
    checkpoint["message_hub"]["runtime_info"]["keep_ckpt_ids"] = [2, 4]
    torch.save(checkpoint, "other.pth")
    expected = write_user_file(Path("out/iter_2.pth"))
    flags = ["--max-iters", 5, "--cfg-options", "default_hooks.checkpoint.max_keep_ckpts=1"]
    run_command("train", config, "--work-dir", "out", "--resume", "other.pth", *flags)
    assert expected in read_files("out").values()


@one_stack
def test_coco_evaluator_keeps_a_user_file_at_outfile_prefix(trained):
    expected = write_user_file(Path("out/a.bbox.json"))
    run_command(
        "test",
        *trained("det")[:2],
        "--work-dir",
        "out",
        "--cfg-options",
        "test_evaluator.outfile_prefix=out/a",
    )
    assert expected in read_files("out").values()
    assert "bbox" in read_json("out/a.bbox.json")[0]


def test_onnx_writer_keeps_user_files_at_both_output_paths():
    expected = [write_user_file(Path("out", name)) for name in ("a.onnx", "a.onnx.data")]
    with write_graph_atomically("out/a.onnx") as graph_path:
        graph_path.write_bytes(b"graph")
        Path(f"{graph_path}.data").write_bytes(b"weights")
    assert set(read_files("out").values()) == {*expected, b"graph", b"weights"}


@pytest.mark.parametrize("has_attributes", [True, False])
def test_only_an_unmodified_output_is_replaced(monkeypatch, has_attributes):
    if not has_attributes:
        monkeypatch.delattr(os, "setxattr")
        monkeypatch.delattr(os, "getxattr")
    for value in range(3):
        write_json("out/a.json", value)
    assert os.listdir("out") == ["a.json"]
    Path("out/a.json").rename("out/renamed.json")
    Path("out/link.json").symlink_to(Path("micro.pth").absolute())
    for name in ("renamed.json", "link.json"):
        write_json(f"out/{name}", "new")
    (archive,) = Path("out").glob("earlier_*")
    assert (archive / "renamed.json").read_text() == "2\n"
    assert (archive / "link.json").samefile("micro.pth")
