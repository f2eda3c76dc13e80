"""Distributed training and testing with real gloo ranks on loopback, and the launch scripts."""

import os
import shlex
import sys
from pathlib import Path

import pytest
import torch
from ranks import run_on_two_ranks
from recorder import read_recorded_steps
from support import (
    FAMILIES,
    REPOSITORY_ROOT,
    find_free_port,
    hide_packages_except,
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    spawn_process,
    wait_for_process,
    wait_until,
)

TOOLS = REPOSITORY_ROOT / "tools"
# Under DDP, these options cause recomputed and unused parameters, and different seeds per rank.
DDP_STRESS_OPTIONS = {
    "model.backbone.with_cp": True,
    "model.backbone.frozen_stages": 1,
    "randomness.diff_rank_seed": True,
    "custom_imports.imports": ["mmveca", "recorder"],
    "custom_hooks": [dict(type="Recorder")],
}
CONVERGED_TASKS = dict(seg="segmentation", det="detection", cls="classification")
# One launch covers every family, because starting the ranks takes longer than training.
TRAIN_AND_TEST_SCRIPT = """
import sys
import mmveca
from mmengine.dist import barrier
from mmveca.engine import jobs
from mmveca.files import write_json
from mmveca.checkpoints.writing import convert_to_builtin_types

for family in sys.argv[1:]:
    cfg = mmveca.load_config(f"{family}/config.py")
    cfg.launcher = "pytorch"
    jobs.train(cfg, jobs.Flags(max_iters=5))
    barrier()
    cfg = mmveca.load_config(f"{family}/evaluation.py")
    cfg.launcher = "pytorch"
    scores = jobs.prepare_test(cfg, cfg.load_from).test()
    write_json(f"{family}/two_ranks.json", convert_to_builtin_types(scores))
"""
# Like Slurm's srun, this sets each task's variables, forwards SIGUSR1, and kills on SIGTERM.
FAKE_SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do [[ $1 == --ntasks=* ]] && tasks=${1#*=}; shift; done
echo "port $MASTER_PORT"
for ((n = 0; n < tasks; n++)); do
    SLURM_PROCID=$n SLURM_LOCALID=$n SLURM_NTASKS=$tasks SLURM_NODELIST=here "$@" &
    pids+=($!)
done
trap 'kill -KILL "${pids[@]}"' TERM
trap 'kill -USR1 "${pids[@]}"' USR1
for pid in "${pids[@]}"; do
    while wait "$pid"; status=$?; kill -0 "$pid" 2>/dev/null; do :; done
done
exit "$status"
"""
FAKE_SCONTROL = "#!/bin/sh\necho 127.0.0.1\n"


def install_fake_slurm(directory, task_count):
    """Write `srun` and `scontrol` to `directory`, and return the environment that uses them."""
    for name, text in dict(srun=FAKE_SRUN, scontrol=FAKE_SCONTROL).items():
        Path(directory, name).write_text(text)
        Path(directory, name).chmod(0o755)
    search_path = f"{directory}:{os.environ['PATH']}"
    return dict(PATH=search_path, GPUS=str(task_count), PORT=find_free_port())


def read_step_values(work_dir, rank, key):
    return [step[key] for step in read_recorded_steps(work_dir, rank)]


def assert_ranks_are_synchronized(work_dir):
    """Assert that both ranks have the same weights and core counts, but saw different images."""
    weights = [torch.load(f"{work_dir}/weights-{rank}.pt") for rank in (0, 1)]
    torch.testing.assert_close(weights[0], weights[1], atol=0, rtol=0)
    core_counts = read_step_values(work_dir, 0, "cores")
    assert core_counts == read_step_values(work_dir, 1, "cores")
    assert len(set(core_counts)) > 1
    assert read_step_values(work_dir, 0, "images") != read_step_values(work_dir, 1, "images")


def test_two_ranks_stay_synchronized_and_score_as_one_rank_in_every_family(
    small_config, converged_run, trained
):
    for family in FAMILIES:
        small_config(family, Path(family).resolve(), **DDP_STRESS_OPTIONS)
        # An untrained model would score 0 even if its results were gathered incorrectly.
        if family in CONVERGED_TASKS:
            run = converged_run(CONVERGED_TASKS[family])
        else:
            run = trained(family)
        config = Path(family, "evaluation.py")
        config.write_text(
            f"_base_ = {str(run.config)!r}\n"
            f"load_from = {str(run.checkpoint)!r}\n"
            "work_dir = 'evaluation'"
        )
        run_command("test", config, run.checkpoint, "--out", f"{family}/one_rank.json")
    Path("script.py").write_text(TRAIN_AND_TEST_SCRIPT)
    run_on_two_ranks("script.py", *FAMILIES, toolboxes=["mmseg", "mmdet", "mmpretrain"])
    for family in FAMILIES:
        assert_ranks_are_synchronized(f"{family}/run")
        expected = read_json(f"{family}/one_rank.json")
        assert next(iter(expected.values())) > 0.3
        assert read_json(f"{family}/two_ranks.json") == pytest.approx(expected)


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun",
        pytest.param("slurm", marks=one_stack),
        pytest.param("reproduce", marks=one_stack),
    ],
)
def test_sigterm_to_a_launcher_saves_and_exits_with_143(small_config, tmp_path, launcher):
    config = small_config("seg", tmp_path, **{"default_hooks.logger.interval": 1})
    command = {
        "torchrun": [TOOLS / "dist_train.sh", config, 2],
        "slurm": [TOOLS / "slurm_train.sh", "cpu", "job", config],
        "reproduce": [sys.executable, TOOLS / "reproduce.py", "ade20k", "--config", config],
    }[launcher]
    flags = ["--work-dir", "run", "--cfg-options", "log_level=WARNING"]
    env = install_fake_slurm(tmp_path, task_count=1) | hide_packages_except("mmseg")
    process = spawn_process(*command, *flags, env=env)
    try:
        wait_until(lambda: any(Path("run").glob("*/vis_data/scalars.json")), process)
    finally:
        process.terminate()
    assert "Traceback" not in wait_for_process(process, 143)
    assert torch.load(*Path("run").glob("iter_*.pth"))["meta"]["iter"] >= 1


@one_stack
def test_launch_scripts_train_on_two_nodes_and_test_under_slurm(small_config, tmp_path):
    config = small_config("seg", tmp_path / "my job", **DDP_STRESS_OPTIONS)
    env = {"PYTHONPATH": str(REPOSITORY_ROOT / "tests"), "PORT": find_free_port(), "NNODES": "2"}
    env.update(hide_packages_except("mmseg"))
    command = [TOOLS / "dist_train.sh", config, 1, "--max-iters", 5]
    nodes = [spawn_process(*command, env={**env, "NODE_RANK": rank}) for rank in "01"]
    assert "2 device(s) x 2 images" in "".join(map(wait_for_process, nodes))
    assert_ranks_are_synchronized("my job/run")

    model_files = [config, "my job/run/iter_5.pth"]
    env.update(install_fake_slurm(tmp_path, task_count=2))
    command = [TOOLS / "slurm_test.sh", "cpu", "job", *model_files]
    log = wait_for_process(spawn_process(*command, "--out", "slurm.json", "--verbose", env=env))
    assert "GPU number: 2" in log
    assert f"port {env['PORT']}" in log
    run_command("test", *model_files, "--out", "one_rank.json")
    assert read_json("slurm.json") == read_json("one_rank.json")


def test_dist_test_passes_its_arguments_to_torchrun():
    """`dist_train.sh` shares the launcher, so the tests above run it with real ranks."""
    Path("python").write_text('#!/bin/bash\nprintf "%q " "$@"\n')
    Path("python").chmod(0o755)
    command = [TOOLS / "dist_test.sh", "my job/a.py", "my job/a.pth", 2, "--out", "a.json"]
    output = wait_for_process(spawn_process(*command, env=dict(PYTHON="./python", PORT="1234")))
    arguments = shlex.split(output)
    script_index = arguments.index(str(TOOLS / "test.py"))
    assert arguments[:2] == ["-m", "mmveca.compat.torchrun"]
    assert {"--nproc-per-node=2", "--master-port=1234"} <= set(arguments[:script_index])
    expected = ["--launcher", "pytorch", "my job/a.py", "my job/a.pth", "--out", "a.json"]
    assert arguments[script_index + 1 :] == expected


def test_launcher_flag_must_match_the_environment(trained, monkeypatch):
    command = ["train", trained("seg").config, "--work-dir", "run"]
    assert "dist_train.sh" in run_failing_command(*command, "--launcher", "pytorch")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "--launcher pytorch" in run_failing_command(*command)
