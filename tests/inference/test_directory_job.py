"""`infer` on a directory: bad images, interruptions, reruns and locking."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from inference_support import RGB_BANDS, read_directory
from support import (
    call_cli,
    draw_sample,
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    spawn_process,
    write_tiff,
)

import mmveca
from mmveca.console import get_logger
from mmveca.data.pixels.listing import list_images
from mmveca.engine.termination import Terminated
from mmveca.engine.work_dir import lock_directory


def test_unusual_names_work_and_failing_images_are_skipped(trained, monkeypatch):
    names = [
        os.fsdecode(b"caf\xe9.jpg"),
        "a" * 250 + ".jpg",
        "a" * 249 + "b.jpg",
        "猫" * 83 + ".png",
    ]
    for name in names:
        save_image(draw_sample(0)[0], Path("images", name))
    save_image(np.zeros((1, 5000, 3), np.uint8), Path("images/thin.png"))
    save_image(np.zeros((7, 7, 3), np.uint8), Path("images/tiny.png"))
    draw_overlay = mmveca.tasks.Prediction.overlay

    def fail_on_tiny_image(prediction):
        if len(prediction.image) == 7:
            raise ZeroDivisionError
        return draw_overlay(prediction)

    monkeypatch.setattr(mmveca.tasks.Prediction, "overlay", fail_on_tiny_image)
    command = ["infer", *trained("seg")[:2], "images", "--out-dir", "out"]
    assert "4 predicted, 2 skipped" in run_command(*command)
    content = read_json("out/results.json")
    assert content["complete"]
    assert content["network"] == mmveca.load_backbone(trained("seg").checkpoint).variant
    assert {Path(entry["image"]).name for entry in content["results"]} == set(names)
    assert len({Path("out", entry["mask"]).stat().st_ino for entry in content["results"]}) == 4
    thin_error, tiny_error = (entry["error"] for entry in content["skipped"])
    assert "thin.png: The image is 5000 x 1" in thin_error
    assert "tiny.png: ZeroDivisionError" in tiny_error
    assert "from 1 to 64" in run_failing_command(*command, "--cores", 99)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_interrupted_job_is_marked_incomplete_and_keeps_earlier_results(
    trained, monkeypatch, stop_signal
):
    for index in range(4):
        save_image(draw_sample(index)[0], Path(f"images/{index}.png"))
    command = ["infer", *trained("cls")[:2], "images", "--out-dir", "out"]
    predict = mmveca.Predictor.predict

    def interrupt_at_third_image(predictor, image, **options):
        if image.source.stem == "2":
            if stop_signal == signal.SIGINT:
                raise KeyboardInterrupt  # a shell's background job ignores the signal itself
            os.kill(os.getpid(), stop_signal)
        return predict(predictor, image, **options)

    def run_until_interrupted(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(mmveca.Predictor, "predict", interrupt_at_third_image)
            try:
                return call_cli(*command, *flags).status
            except Terminated as termination:
                return termination.code

    def read_outputs():
        paths = [Path("out/results.json"), *Path("out/overlays").iterdir()]
        return {path: path.read_bytes() for path in paths}

    assert run_until_interrupted() == 128 + stop_signal
    partial_content = read_json("out/results.json")
    assert (partial_content["complete"], partial_content["images"]) == (False, 4)
    assert len(partial_content["results"]) == 2

    run_command(*command)
    assert sorted(os.listdir("out")) == ["overlays", "results.json"]
    complete_outputs = read_outputs()
    assert len(complete_outputs) == 5

    save_image(draw_sample(9)[0], Path("images/0.png"))
    run_until_interrupted("--cores", 8)
    assert read_outputs() == complete_outputs
    assert read_json("out/results.partial/results.json")["results"][0]["cores"] == 8


@one_stack
@require_packages("rasterio", "shapely")
def test_rerun_deletes_only_its_own_stale_outputs(converged_run):
    write_tiff("first/a.tif", RGB_BANDS)
    write_tiff("second/a.tif", RGB_BANDS[:, ::-1].copy())
    command = ["infer", converged_run("segmentation").checkpoint, "--native", "--out-dir", "out"]
    run_command(*command, "first", "--geojson", "--probabilities")
    for name in (".a.tif.tif.77.partial", ".a.tif.tif.77.raw.partial", "user.png"):
        Path("out/masks", name).write_text("leftover")
    run_command(*command, "first", "--no-overlay")
    outputs = read_directory("out")
    assert set(outputs) == {"results.json", "areas.csv", "masks/a.tif.tif", "masks/user.png"}
    run_command(*command, "second", "--no-overlay")  # another image with the same name
    assert set(outputs.values()) < set(read_directory("out").values())


@one_stack
@pytest.mark.parametrize(
    ("name", "text"),
    [("results.json", '{"results": []}'), ("results.json", ""), ("areas.csv", "x")],
)
def test_foreign_result_file_is_not_overwritten(trained, name, text):
    image_path = save_image(draw_sample(0)[0], Path("a.png"))
    Path("out").mkdir()
    Path("out", name).write_text(text)
    message = run_failing_command(
        "infer", trained("seg").checkpoint, image_path, "--out-dir", "out"
    )
    assert f"{name} already exists" in message
    assert read_directory("out") == {name: text.encode()}


@one_stack
def test_locked_output_directory_is_rejected(trained):
    image_path = save_image(draw_sample(0)[0], Path("a.png"))
    Path("out").mkdir()
    script = (
        "import fcntl, time; file = open('out/.infer.lock', 'w'); "
        "fcntl.lockf(file, fcntl.LOCK_EX); print(); time.sleep(99)"
    )
    checkpoint = trained("seg").checkpoint
    lock_holder = spawn_process(sys.executable, "-uc", script)
    try:
        lock_holder.stdout.readline()
        message = run_failing_command("infer", checkpoint, image_path, "--out-dir", "out")
        assert "another --out-dir" in message
    finally:
        lock_holder.kill()
        lock_holder.communicate()


def test_lock_file_of_another_host_gives_one_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(get_logger(), "warning", warnings.append)
    Path(".lock").write_text("process 7 on another-node")
    for _ in range(2):
        with lock_directory("."):
            pass
    assert len(warnings) == 1
    assert "another-node" in warnings[0]


def test_symlink_cycles_list_each_image_once():
    for name in ("all/images/a/1.png", "all/images/b/2.png", "all/sibling.png", "far/3.png"):
        save_image(draw_sample(0)[0], Path(name))
    targets_by_link = {
        "a/up": "..",
        "a/out": "../..",
        "a/b": "../b",
        "b/a": "../a",
        "far": "../../far",
        "far/again": "../far",
        "b/far": "../../../far",
    }
    for link, target in targets_by_link.items():
        Path("all/images", link).symlink_to(target)
    assert list_images("all/images") == ["a/1.png", "b/2.png", "far/3.png"]
