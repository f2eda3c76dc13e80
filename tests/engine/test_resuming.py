"""Resuming after SIGTERM, SIGKILL, divergence and a full disk."""

import os
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from recorder import read_recorded_steps
from support import (
    call_cli,
    one_stack,
    record_calls,
    run_command,
    run_failing_command,
    start_endless_run,
    wait_for_process,
    wait_until,
)

from mmveca.checkpoints.reading import read_checkpoint
from mmveca.checkpoints.sources import list_resumable_checkpoints
from mmveca.engine.termination import Terminated

WARM_UP = dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=4)
THREE_EPOCH_OPTIONS = {
    "train_cfg.max_epochs": 3,
    "train_cfg.val_interval": 3,
    "param_scheduler": [WARM_UP, dict(type="MultiStepLR", milestones=[1, 2], end=3)],
}
SAVE_EVERY_STEP = [
    "default_hooks.checkpoint.interval=1",
    "default_hooks.checkpoint.max_keep_ckpts=1",
]


def make_recorder_flags(*other_hooks, **recorder_options):
    """Return `--cfg-options` with `other_hooks` and a `Recorder`. More options may follow."""
    hooks = [*other_hooks, dict(type="Recorder", **recorder_options)]
    return ["--cfg-options", f"custom_hooks={hooks}"]


@pytest.mark.parametrize(
    ("name", "options", "flags", "stop_steps"),
    [
        ("seg", {"train_dataloader.num_workers": 1}, ["--max-iters", 9], [4]),
        ("det", {}, ["--max-iters", 9], [5]),  # a finite sampler, counted in steps
        (
            "mask_rcnn_veca_b_coco",
            THREE_EPOCH_OPTIONS,
            [],
            [4, 6],
        ),  # mid-epoch, then at an epoch's end
        ("distill", {}, ["--max-iters", 9], [7]),
    ],
)
def test_resumed_run_repeats_the_samples_learning_rates_and_core_counts(
    small_config, tmp_path, name, options, flags, stop_steps
):
    train = ["train", small_config(name, tmp_path, **options), *flags]
    run_command(*train, "--work-dir", "uninterrupted", *make_recorder_flags(), "randomness.seed=7")
    for launch_index, step in enumerate(stop_steps):
        seed = "randomness.seed=None" if launch_index else "randomness.seed=7"
        with pytest.raises(Terminated):
            call_cli(*train, "--resume", *make_recorder_flags(terminate_at=step), seed)
        assert len(read_recorded_steps("run")) == step
    log = run_command(*train, "--resume", *make_recorder_flags(), "randomness.seed=None")
    assert "schedule differs" not in log
    assert len(read_recorded_steps("run")) == 9
    assert read_recorded_steps("run") == read_recorded_steps("uninterrupted")


def test_sigterm_during_validation_saves_the_raw_and_ema_weights(small_config, tmp_path):
    train = ["train", small_config("cls", tmp_path), "--max-iters", 8]
    ema = dict(type="EMAHook", momentum=0.1)
    val_interval = "train_cfg.val_interval=4"
    save_interval = "default_hooks.checkpoint.interval=4"
    run_command(
        *train,
        "--work-dir",
        "uninterrupted",
        *make_recorder_flags(ema),
        val_interval,
        save_interval,
    )
    with pytest.raises(Terminated):
        call_cli(*train, *make_recorder_flags(ema, terminate_in_val=True), val_interval)
    actual = torch.load("run/iter_4.pth")
    expected = torch.load("uninterrupted/iter_4.pth")
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(actual[key], expected[key])
    assert "at step 4 of 8" in run_command(*train, "--resume", *make_recorder_flags(ema))


@pytest.mark.parametrize(
    ("name", "options", "flags"),
    [("seg", {}, ["--max-iters", 2]), ("mask_rcnn_veca_b_coco", THREE_EPOCH_OPTIONS, [])],
)
def test_resume_repeats_an_interrupted_final_validation(
    small_config, tmp_path, name, options, flags
):
    train = ["train", small_config(name, tmp_path, **options), *flags, "--resume"]
    with pytest.raises(Terminated):
        call_cli(*train, *make_recorder_flags(terminate_in_val=True))
    log = run_command(*train)
    assert "(train) [" not in log
    assert len(re.findall(r"\(val\) .*(mIoU|segm_mAP): ", log)) == 1


def test_resume_reads_no_skipped_batch_and_executes_no_stored_config(trained, monkeypatch):
    config, checkpoint, _ = trained("seg")
    content = torch.load(checkpoint)
    content["meta"].update(iter=159_998, cfg="open('ran', 'w')")
    torch.save(content, "late.pth")
    decoded_images = []
    record_calls(monkeypatch, "mmveca.data.sets.transforms.load_rgb_image", decoded_images)
    flags = ["--resume", "late.pth", "--work-dir", "run", "--skip-data-check"]
    assert "schedule differs" in run_command("train", config, *flags, *make_recorder_flags())
    assert len(decoded_images) == 2 * 2 + 3  # two steps, and the validation
    assert [step["lr"] for step in read_recorded_steps("run")] == pytest.approx([6e-5 / 158_499, 0])
    assert not Path("ran").exists()


def test_resume_uses_the_last_valid_checkpoint_and_ignores_load_from(trained):
    config, checkpoint, _ = trained("seg")
    Path("run").mkdir()
    shutil.copy(checkpoint, "run")
    Path("run/iter_5.pth").write_bytes(checkpoint.read_bytes()[:5000])
    Path("run/last_checkpoint").write_text("/missing/iter_5.pth")
    flags = ["--work-dir", "run", "--max-iters", 6, "--cfg-options", "load_from=missing.pth"]
    log = run_command("train", config, "--resume", *flags)
    assert "iter_5.pth is truncated" in log
    assert "at step 4 of 6" in log
    published = run_command("publish", checkpoint, ".").strip()
    assert "cannot be resumed" in run_failing_command(
        "train", config, "--resume", published, *flags
    )


def test_nan_loss_overwrites_no_checkpoint(trained):
    flags = [
        "--work-dir",
        "run",
        "--max-iters",
        5,
        *make_recorder_flags(nan_at_step=3),
        *SAVE_EVERY_STEP,
    ]
    status, _, message = call_cli("train", trained("seg").config, *flags)
    assert status == 1
    assert "not finite at step 3" in message
    assert [path.name for path in list_resumable_checkpoints("run")] == ["iter_2.pth"]


def test_full_disk_keeps_the_last_checkpoint(trained):
    train = ["train", trained("seg").config, "--work-dir", "run", "--resume", "--max-iters", 4]
    with pytest.raises(Terminated):
        call_cli(*train, *make_recorder_flags(terminate_at=2), *SAVE_EVERY_STEP)
    saved_bytes = Path("run/iter_2.pth").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (len(saved_bytes) // 2, limits[1])
    )  # Larger writes fail.
    try:
        status, _, message = call_cli(*train, "--cfg-options", *SAVE_EVERY_STEP)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "iter_3.pth could not be written" in message
    assert [path.name for path in Path("run").glob("*.pth*")] == ["iter_2.pth"]
    assert Path("run/iter_2.pth").read_bytes() == saved_bytes


@one_stack
def test_sigkill_during_a_save_keeps_the_last_checkpoint(trained):
    config = trained("seg").config
    process = start_endless_run(config, *SAVE_EVERY_STEP)

    def has_partial_file():
        return any(Path("run").glob(".*.partial"))

    def try_suspend_during_save():
        if not (Path("run/last_checkpoint").exists() and has_partial_file()):
            return False
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if has_partial_file():
            return True
        process.send_signal(signal.SIGCONT)  # The save finished before the signal arrived.
        return False

    try:
        wait_until(try_suspend_during_save, process)
    finally:
        process.kill()
    wait_for_process(process, -signal.SIGKILL)
    (last,) = list_resumable_checkpoints("run")
    step = read_checkpoint(last)["meta"]["iter"]
    log = run_command("train", config, "--work-dir", "run", "--resume", "--max-iters", step + 1)
    assert f"at step {step} of" in log
    assert not has_partial_file()


def test_sigterm_to_the_process_group_saves_and_exits(trained):
    workers = ["train_dataloader.num_workers=2", "train_dataloader.persistent_workers=True"]
    process = start_endless_run(trained("seg").config, *workers, "default_hooks.logger.interval=2")
    try:
        wait_until(lambda: any(Path("run").glob("*/vis_data/scalars.json")), process)
    finally:
        os.killpg(process.pid, signal.SIGTERM)  # As under Slurm, the data workers get it too.
    assert "Traceback" not in wait_for_process(process, 143)
    assert read_checkpoint(*list_resumable_checkpoints("run"))["meta"]["iter"] >= 2
