"""The score threshold that a detector's checkpoints store, and the choice of the best one."""

import shutil
from pathlib import Path

import pytest
import torch
from support import STORED_FILES, one_stack, run_command, write_coco_dataset

import mmveca
from mmveca.checkpoints.publishing import publish_checkpoint
from mmveca.engine import jobs
from mmveca.engine.termination import Terminated

pytestmark = one_stack
STORED_RUN = STORED_FILES / "v0.4" / "detector"
EPOCH_OPTIONS = {
    "train_cfg": dict(_delete_=True, type="ResumableEpochLoop", max_epochs=1, val_interval=1),
    "default_hooks.checkpoint": dict(by_epoch=True, interval=1, save_best=None),
}


def load_config(options):
    """Load a config that fine-tunes the stored detector for three steps."""
    if not Path("coco").exists():
        write_coco_dataset(Path("coco"))
    options = {
        "load_from": str(STORED_RUN / "iter_200.pth"),
        "work_dir": "run",
        "param_scheduler": None,
        "optim_wrapper.optimizer.lr": 1e-3,
        "default_hooks.curves": None,
        "train_cfg": dict(max_iters=3, val_interval=2),
        **options,
    }
    return mmveca.load_config(STORED_RUN / "config.py", options)


def read_threshold(path):
    return torch.load(path)["meta"]["dataset_meta"].get("score_threshold")


def measure_threshold(path):
    """Return the best threshold of the weights in `path`."""
    runner = jobs.prepare_test(mmveca.load_config(STORED_RUN / "config.py"), path)
    runner.test()
    return runner.test_evaluator.metrics[0].object_scores.best_threshold


def test_best_and_last_checkpoints_store_the_threshold_of_their_own_weights():
    options = {
        "custom_hooks": [dict(type="EMAHook", momentum=0.3)],
        "default_hooks.checkpoint.interval": 1,
    }
    runner = jobs.build_runner(load_config(options))
    for hook in runner.hooks:
        if hasattr(hook, "is_better_than"):  # The last step must not be the best.
            hook.is_better_than["coco/bbox_mAP"] = lambda *_: runner.iter == 2
    runner.train()
    (best_path,) = Path("run").glob("best_*_iter_2.pth")
    thresholds = [read_threshold(best_path), read_threshold("run/iter_3.pth")]
    assert thresholds[0] != thresholds[1]
    assert thresholds == [measure_threshold(best_path), measure_threshold("run/iter_3.pth")]
    assert read_threshold("run/iter_1.pth") is None
    published_path = publish_checkpoint("run/iter_3.pth", "published.pth")
    assert read_threshold(published_path) == thresholds[1]

    without_validation = dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])
    jobs.train(load_config(dict(without_validation, load_from=str(published_path), work_dir="new")))
    assert read_threshold("new/iter_3.pth") is None


def test_threshold_is_stored_after_resuming_an_interrupted_last_validation():
    import recorder  # noqa: F401  It registers the hook.

    hooks = [dict(type="Recorder", terminate_in_val=True)]
    with pytest.raises(Terminated):
        jobs.train(load_config({**EPOCH_OPTIONS, "custom_hooks": hooks}))
    assert read_threshold("run/epoch_1.pth") is None
    jobs.train(load_config(EPOCH_OPTIONS), jobs.Flags(resume=True))
    last_path = Path("run/last_checkpoint").read_text()
    assert read_threshold(last_path) == measure_threshold(last_path) > 0

    inode = Path(last_path).stat().st_ino
    jobs.train(load_config(EPOCH_OPTIONS), jobs.Flags(resume=True))
    assert Path(last_path).stat().st_ino == inode  # A finished run is not saved again.


def test_resuming_with_another_save_best_ignores_the_earlier_best_score():
    write_coco_dataset(Path("coco"))
    checkpoint = torch.load(STORED_RUN / "iter_200.pth")
    runtime_info = checkpoint["message_hub"]["runtime_info"]
    runtime_info["best_score"] = 1.0
    Path("run").mkdir()
    torch.save(checkpoint, "run/iter_200.pth")
    box_best_path = shutil.copy(
        "run/iter_200.pth", Path("run", Path(runtime_info["best_ckpt"]).name)
    )
    flags = ["--work-dir", "run", "--resume", "--max-iters", 201]
    options = ["default_hooks.checkpoint.save_best=coco/segm_mAP", "default_hooks.curves=None"]
    run_command("train", STORED_RUN / "config.py", *flags, "--cfg-options", *options)
    assert len(list(Path("run").glob("best_coco_segm_mAP_*.pth"))) == 1
    assert box_best_path.exists()
