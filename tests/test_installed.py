"""mmveca as an installed package, in new virtual environments outside the repository.

Each environment links to this one's third-party packages, so that nothing is downloaded.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from support import (
    FAMILIES,
    REFERENCE_CHECKPOINT,
    REPOSITORY_ROOT,
    SLOW_OPTIONAL_PACKAGES,
    assert_console_is_brief,
    one_stack,
    require_packages,
    spawn_process,
    wait_for_process,
)

pytestmark = require_packages("build")
OFFLINE_FLAGS = ("--no-deps", "--no-index", "--no-build-isolation")
RESOURCE_DIRECTORIES = ("configs", "tools")
# These overrides shrink the shipped ADE20K config, for a command that takes it by name.
SMALL_ADE20K_OPTIONS = (
    "model.backbone.arch=tiny",
    "model.backbone.out_indices=0,0,1,1",
    "model.neck.embed_dim=128",
    "model.decode_head.in_channels=128,128,128,128",
    "model.auxiliary_head.in_channels=128",
    "model.decode_head.channels=8",
    "model.auxiliary_head.channels=8",
    "model.data_preprocessor.size=64,64",
    "train_dataloader.dataset.pipeline.3.crop_size=(64,64)",
    "val_dataloader.dataset.pipeline.1.scale=(64,64)",
    "test_dataloader.dataset.pipeline.1.scale=(64,64)",
    "train_dataloader.num_workers=0",
    "val_dataloader.num_workers=0",
    "test_dataloader.num_workers=0",
    "default_hooks.curves=None",
)


def run_isolated(*command, status=0):
    """Run `command` without the repository on `PYTHONPATH`, and return its output."""
    env = {"PYTHONPATH": "", "MMCV_BASE_URL": "file:///nowhere"}
    return wait_for_process(spawn_process(*command, env=env), status)


def list_other_packages(toolbox):
    return tuple(name for name in SLOW_OPTIONAL_PACKAGES if name != toolbox)


def create_environment(directory, excluded_prefixes=()):
    """Create a virtual environment without mmveca, and return its interpreter."""
    venv.create(directory, symlinks=True)
    site_packages = next(directory.glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "mmveca" not in entry.name and not entry.name.startswith(excluded_prefixes):
            (site_packages / entry.name).symlink_to(entry)
    return directory / "bin" / "python"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository of the current sources, with a wheel and an sdist in dist/."""
    directory = tmp_path_factory.mktemp("checkout")
    for name in ("mmveca", *RESOURCE_DIRECTORIES):
        shutil.copytree(
            REPOSITORY_ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for path in REPOSITORY_ROOT.iterdir():
        if path.is_file() and path.name != ".git":  # In a git worktree, `.git` is a file.
            shutil.copy(path, directory)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Sources"]):
        subprocess.run(["git", *command], cwd=directory, check=True, capture_output=True)
    run_isolated(sys.executable, "-m", "build", "--no-isolation", directory)
    return directory


def test_wheel_contains_the_resources_and_requires_no_toolbox(checkout):
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        names = wheel.namelist()
        dist_info = zipfile.Path(wheel, names[-1].split("/")[0] + "/")
        for requirement in metadata.PathDistribution(dist_info).requires:
            assert "extra" in requirement or not requirement.startswith("mm")
    expected = {"model-index.yml"}
    for directory in RESOURCE_DIRECTORIES:
        for path in filter(Path.is_file, (checkout / directory).rglob("*")):
            expected.add(str(path.relative_to(checkout)))
    assert {name.removeprefix("mmveca/.mim/") for name in names if "/.mim/" in name} == expected


@pytest.mark.parametrize(
    ("source", "toolbox", "family"),
    [
        ("wheel", "mmdet", "det"),
        pytest.param("sdist", "mmpretrain", "cls", marks=one_stack),
        pytest.param("git", "mmseg", "seg", marks=one_stack),
    ],
)
def test_package_from_each_source_trains_with_a_single_toolbox(
    checkout, small_config, tmp_path, source, toolbox, family
):
    python = create_environment(tmp_path / "env", (*list_other_packages(toolbox), "pkg_resources"))
    requirement = {
        "wheel": next(checkout.glob("dist/*.whl")),
        "sdist": next(checkout.glob("dist/*.tar.gz")),
        "git": f"git+{checkout.as_uri()}",
    }[source]
    run_isolated(python, "-m", "pip", "install", *OFFLINE_FLAGS, requirement)
    executable = python.with_name("mmveca")

    overrides = small_config(family, tmp_path).read_text()
    overrides = overrides.replace("arch=dict(", "arch=dict(_delete_=True,")
    Path("child.py").write_text(f'_base_ = "mmveca::{FAMILIES[family]}.py"\n{overrides}')
    console = run_isolated(executable, "train", "child.py", "--max-iters", 2)
    assert_console_is_brief(console, "run")
    assert "start random" in console
    if toolbox == "mmdet":
        message = run_isolated(executable, "train", "upernet_veca_b_ade20k", status=1)
        assert message.endswith(
            "needs mmseg, which is not installed. "
            'In mmveca\'s source directory, run `pip install ".[seg]"`.\n'
        )


def test_import_error_of_a_toolbox_is_reported(small_config, tmp_path):
    """mmengine swallows that error, and then finds none of the toolbox's classes."""
    python = create_environment(tmp_path / "env", ("modelindex",))
    command = [python, "-m", "mmveca", "train", small_config("cls", tmp_path)]
    message = wait_for_process(spawn_process(*command, env={"PYTHONPATH": REPOSITORY_ROOT}), 1)
    assert "mmpretrain, which is installed but fails to import" in message
    assert "modelindex" in message.splitlines()[-1]


def test_load_backbone_needs_no_openmmlab_package(checkout, tmp_path):
    python = create_environment(tmp_path / "env", ("mm",))
    run_isolated(python, "-m", "pip", "install", *OFFLINE_FLAGS, *checkout.glob("dist/*.whl"))
    code = (
        f"import mmveca, torch; model = mmveca.load_backbone({str(REFERENCE_CHECKPOINT)!r}); "
        "print(model(torch.zeros(1, 3, 16, 24))[0].shape)"
    )
    assert "[1, 64, 2, 3]" in run_isolated(python, "-c", code)


@one_stack
@require_packages("mim")
def test_mim_installs_searches_trains_and_tests(checkout, small_config, tmp_path):
    python = create_environment(tmp_path / "env", list_other_packages("mmseg"))
    mim = [python, "-m", "mim"]
    name = "upernet_veca_b_ade20k"
    run_isolated(*mim, "install", *OFFLINE_FLAGS, checkout)
    assert "mmveca" in run_isolated(*mim, "list")
    assert name in run_isolated(*mim, "search", "mmveca", "--config", name)

    flags = ["--data-root", small_config.data["mmseg"], "--work-dir", "run"]
    flags += ["--cfg-options", *SMALL_ADE20K_OPTIONS]
    train = [*mim, "train", "mmveca", f"{name}.py", "--pretrained", "none", "--max-iters", 1]
    log = run_isolated(*train, *flags)
    assert str(tmp_path / "env") in log
    test = [*mim, "test", "mmveca", f"{name}.py", "--checkpoint", "run/iter_1.pth"]
    validation_scores = re.search(r"aAcc: \S+ +mIoU: \S+", log)[0]
    assert validation_scores in run_isolated(*test, *flags)
    # This tool imports a package of its own from `tools/`, and its usage error needs no torch.
    assert "--contenders" in run_isolated(*mim, "run", "mmveca", "benchmark", "--device", status=1)


def test_config_inherits_from_a_shipped_config_under_plain_mmengine():
    base = '__import__("mmveca").config_path("upernet_veca_s_ade20k.py")'
    Path("child.py").write_text(f"_base_ = {base}\nmodel = dict(backbone=dict(active_cores=16))")
    code = "from mmengine import Config; print(Config.fromfile('child.py').model.backbone)"
    assert "'arch': 'small', 'active_cores': 16" in run_isolated(sys.executable, "-c", code)
