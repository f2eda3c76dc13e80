import functools
import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import support
import torch
from convergence import CONVERGENCE_RUNS
from filelock import FileLock
from hypothesis import settings

MAX_HUB_TIMEOUT_SECONDS = 86_400  # httpcore2 2.19 raises OverflowError above about 2,000,000
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > MAX_HUB_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)

# Heartbeat lines depend on the machine's load, and tests compare output.
os.environ["MMVECA_HEARTBEAT_SECONDS"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # the default scans the toolboxes' objects too often
# A loader that is collected as garbage cannot end its workers, and waits this long for each.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.05
# torch caches its set of factory functions on first use. transformers' `from_pretrained` and one
# test replace `torch.linspace` for a while, and the cache must hold the real one.
with torch.device("meta"):
    torch.empty(0)


def pytest_configure(config):
    """Download each model once. The tests, and the processes that they start, read the cache."""
    if hasattr(config, "workerinput") or os.environ.get("HF_HUB_OFFLINE"):
        return
    if config.option.markexpr == "gpu":  # those tests download nothing
        return
    command = [sys.executable, Path(__file__).with_name("fetch_models.py")]
    if subprocess.run(command, capture_output=True).returncode == 0:  # or those tests say why not
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def seed_and_change_directory(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    yield
    from mmengine.logging import MessageHub

    MessageHub.get_current_instance().pop_info("loop_stage")  # a run that a test made fail
    # mmengine collects garbage for each dataset, which is slow unless old objects are frozen.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def sample_data_root():
    """A directory with real samples in ade/, coco/, camvid/ and imagenette/."""
    if not os.environ.get("MMVECA_TEST_DATA"):
        pytest.skip("MMVECA_TEST_DATA is not set")
    return Path(os.environ["MMVECA_TEST_DATA"])


@pytest.fixture(scope="session")
def small_config(tmp_path_factory):
    """A function that writes a small version of a shipped config, on generated data."""
    root = tmp_path_factory.mktemp("data")
    data = {
        "mmseg": support.write_segmentation_dataset(root / "seg"),
        "mmdet": support.write_coco_dataset(root / "det"),
        "mmpretrain": support.write_classification_dataset(root / "cls"),
    }

    def write_config(name, directory, **overrides):
        name = support.FAMILIES.get(name, name)
        if name.startswith("distill"):
            pytest.importorskip("transformers")
            if not (root / "teacher").exists():
                support.write_random_vit(root / "teacher")
            overrides.setdefault("model.teacher", str(root / "teacher"))
        scope = support.mmveca.load_config(name).default_scope
        if scope == "mmdet":
            overrides.setdefault("class_names", support.OBJECT_CLASSES)
        return support.write_small_config(name, directory, data[scope], **overrides)

    write_config.data = data
    return write_config


@pytest.fixture(scope="session")
def converged_run(tmp_path_factory):
    """A function that gives a task's converged tiny model, shared by all pytest workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get_run(task):
        pickle_path = root / f"{task}.pickle"
        with FileLock(pickle_path.with_suffix(".lock")):
            if not pickle_path.exists():
                pickle_path.write_bytes(pickle.dumps(CONVERGENCE_RUNS[task](root / task)))
        return pickle.loads(pickle_path.read_bytes())

    return get_run


class TrainedRun(NamedTuple):
    config: Path
    checkpoint: Path
    log: str


@pytest.fixture(scope="session")
def trained(small_config, tmp_path_factory):
    """A function that trains a family for four steps, once. Tests must not change its files."""

    @functools.cache
    def get_run(family):
        config = small_config(family, tmp_path_factory.mktemp(family))
        log = support.run_command("train", config, "--max-iters", 4)
        return TrainedRun(config, config.parent / "run" / "iter_4.pth", log)

    return get_run


@pytest.fixture
def experimental():
    """Act as `MMVECA_EXPERIMENTAL=1` does."""
    from mmveca.nn.runtime import enable_experimental

    with enable_experimental():
        yield


@pytest.fixture
def mmseg_scope():
    """A head built with no config takes its loss from the toolbox that the last test used."""
    from mmengine.registry import DefaultScope

    with DefaultScope.overwrite_default_scope("mmseg"):
        yield
