"""Reading of checkpoint files: invalid files, unsafe pickles and URLs."""

import functools
import http.server
import os
import pickle
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import REFERENCE_CHECKPOINT, STORED_FILES, run_failing_command

import mmveca
from mmveca.checkpoints.reading import read_checkpoint
from mmveca.errors import WeightsError


class PickledCall:
    """An object whose unpickling calls `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.reduction = function, arguments

    def __reduce__(self):
        return self.reduction


def write_truncated_safetensors(path):
    save_file({"weight": torch.zeros(1000)}, path)
    path.write_bytes(path.read_bytes()[:2000])


def write_zip_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(REFERENCE_CHECKPOINT, "download/veca.pt")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (Path.mkdir, "is a directory"),
        (Path.touch, "empty"),
        (lambda path: path.write_bytes(REFERENCE_CHECKPOINT.read_bytes()[:300_000]), "truncated"),
        (write_truncated_safetensors, "truncated"),
        (lambda path: path.write_text("\n<!DOCTYPE html><html>Quota exceeded"), "an HTML page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (write_zip_archive, "Unpack it"),
        (lambda path: torch.jit.save(torch.jit.script(torch.nn.ReLU()), str(path)), "TorchScript"),
        (lambda path: torch.save([1], path), "holds a list"),
        (lambda path: torch.save({"meta": {"mmveca": {"format_version": 2}}}, path), "Upgrade"),
    ],
)
def test_error_identifies_a_file_that_is_not_a_checkpoint(tmp_path, write, message):
    write(tmp_path / "veca_b.pt")
    with pytest.raises(WeightsError, match=rf"veca_b\.pt .*{message}"):
        mmveca.load_backbone(tmp_path / "veca_b.pt")


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        functools.partial(torch.save, _use_new_zipfile_serialization=False),
        lambda content, path: Path(path).write_bytes(pickle.dumps(content)),
    ],
)
@pytest.mark.parametrize(
    "payload",
    [
        PickledCall(os.mkdir, "ran"),
        PickledCall(exec, "open('ran', 'w')"),
        PickledCall(getattr, dict, "__base__"),
        PickledCall(np.dtype, "O"),
    ],
)
def test_reading_a_checkpoint_never_runs_code(write, payload):
    write({"state_dict": {}, "extra": payload}, "malicious.pth")
    with pytest.raises(WeightsError, match=r"could run code|cannot be read safely"):
        read_checkpoint("malicious.pth")
    assert not Path("ran").exists()


def test_commands_never_run_code_from_a_checkpoint(trained):
    config = trained("seg").config
    torch.save({"state_dict": {}, "extra": PickledCall(os.mkdir, "ran")}, "malicious.pth")
    for command in (
        ("test", config, "malicious.pth"),
        ("train", config, "--work-dir", "run", "--resume", "malicious.pth"),
        ("train", config, "--work-dir", "run", "--pretrained", "malicious.pth"),
        ("publish", "malicious.pth"),
    ):
        assert "could run code" in run_failing_command(*command)
    if torch.__version__ < "2.6":  # Later versions of torch reject the file themselves.
        option = "model.decode_head.init_cfg={'type': 'Pretrained', 'checkpoint': 'malicious.pth'}"
        assert "could run code" in run_failing_command(
            "train", config, "--work-dir", "run", "--cfg-options", option
        )
    assert not Path("ran").exists()


def test_url_is_downloaded_and_read_like_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=STORED_FILES)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            assert mmveca.load_backbone(f"{address}/{REFERENCE_CHECKPOINT.name}").max_cores == 16
            with pytest.raises(WeightsError, match="could not be downloaded"):
                mmveca.load_backbone(f"{address}/absent.pt")
        finally:
            server.shutdown()
