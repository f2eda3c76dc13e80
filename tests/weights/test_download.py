"""`mmveca download`, with the real gdown and a mocked HTTP adapter."""

import io
from pathlib import Path

import pytest
import torch
from support import MICRO_ARCH, build_perturbed_network, run_command, run_failing_command

import mmveca
from mmveca.checkpoints import download
from mmveca.nn import Arch

requests = pytest.importorskip("requests")
pytest.importorskip("gdown")
BASE_FILE = "veca_multires_finetune_dinov3vitb16_q64_nested_best.pt"


@pytest.fixture
def drive_files(monkeypatch):
    """Mock Google Drive, and return its files' content by name. None drops the connection."""
    buffer = io.BytesIO()
    torch.save(build_perturbed_network().state_dict(), buffer)
    files = {"veca_dinov3vitb16_stage1.pt": b"", BASE_FILE: buffer.getvalue(), "notes.txt": b""}
    monkeypatch.setattr(download, "ARCHS", dict(base=Arch(**MICRO_ARCH)))

    def send_request(_adapter, request, timeout=None, **_options):
        assert timeout
        response = requests.Response()
        response.url = request.url
        response.request = request
        response.status_code = 200
        names_by_id = {str(index).rjust(28, "x"): name for index, name in enumerate(files)}
        if "embeddedfolderview" in request.url:
            links = (
                f'<a href="https://drive.google.com/file/d/{file_id}/view">{name}</a>'
                for file_id, name in names_by_id.items()
            )
            body = f"<html><title>VECA</title>{''.join(links)}</html>".encode()
        else:
            (name,) = (name for file_id, name in names_by_id.items() if file_id in request.url)
            body = files[name]
            if body is None:
                raise requests.ConnectionError("connection reset")
            response.headers["Content-Disposition"] = 'attachment; filename="weights.pt"'
        response.headers["Content-Length"] = str(len(body))
        response.raw = io.BytesIO(body)
        return response

    monkeypatch.setattr("requests.adapters.HTTPAdapter.send", send_request)
    monkeypatch.setattr("time.sleep", lambda _: None)
    return files


def test_final_stage_checkpoint_is_saved_at_the_configs_path(drive_files):
    assert "pretrain/veca_b.pt" in run_command("download")
    assert [path.name for path in Path("pretrain").iterdir()] == ["veca_b.pt"]
    assert mmveca.load_backbone("pretrain/veca_b.pt").arch == Arch(**MICRO_ARCH)
    drive_files.clear()
    assert "already there" in run_command("download")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"<html>Quota exceeded</html>", "an HTML page"), (None, "in a browser")],
)
def test_failed_download_does_not_create_the_target_file(drive_files, content, message):
    drive_files[BASE_FILE] = content
    assert message in run_failing_command("download")
    assert not Path("pretrain/veca_b.pt").exists()


def test_unavailable_architecture_lists_the_available_files(drive_files):
    assert "notes.txt. Name one with --file" in run_failing_command("download", "large")
