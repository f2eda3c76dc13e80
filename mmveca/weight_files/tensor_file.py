"""Reading of a `torch.save` or safetensors file, without running any code from it."""

from __future__ import annotations

import hashlib
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mmveca.errors import WeightsError
from mmveca.paths import StrPath
from mmveca.weight_files import unpickler
from mmveca.weight_files.source import is_url

HEADER_BYTES = 512
ZIP_SIGNATURE = b"PK\x03\x04"
REDOWNLOAD_ADVICE = "Download or copy it again."
# DistributedDataParallel, torch.compile and activation checkpointing add these parts to keys.
WRAPPER_NAME = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module)\.")


def read_tensor_file(source: StrPath) -> dict[str, Any]:
    """Read the dict in the file at the path or URL `source` onto the CPU.

    For any other kind of file, `WeightsError` says what it is.
    """
    path = _download_to_cache(str(source)) if is_url(source) else Path(source).expanduser()
    if not path.is_file():
        problem = "is a directory" if path.is_dir() else "does not exist"
        raise WeightsError(f"{source} {problem}. Give the path of a checkpoint file.")
    content = _read_file(path)
    if not isinstance(content, dict):
        raise WeightsError(
            f"{path} holds a {type(content).__name__}, not a checkpoint. Save a state dict."
        )
    return content


def flatten_tensors(content: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors in nested dicts under dotted keys, without the names of wrappers."""
    tensors = {}
    for key, value in content.items():
        if isinstance(value, Mapping):
            tensors.update(flatten_tensors(value, f"{prefix}{key}."))
        elif isinstance(value, Tensor):
            tensors[WRAPPER_NAME.sub("", f"{prefix}{key}")] = value
    return tensors


def _read_file(path: Path) -> object:
    """Deserialize `path` in the format that its first bytes identify."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if header.startswith(ZIP_SIGNATURE):
        return _read_torch_archive(path)
    if not _is_safetensors(header):
        raise WeightsError(f"{path} {_describe_unsupported_file(header)}")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise WeightsError(
            f"{path} is truncated or damaged ({error}). {REDOWNLOAD_ADVICE}"
        ) from None


def _is_safetensors(header: bytes) -> bool:
    """Return whether `header` is a little-endian 64-bit length followed by a JSON object."""
    return header[6:9] == b"\0\0{"


def _read_torch_archive(path: Path) -> object:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2].lower() for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError):
        raise WeightsError(
            f"{path} is truncated: it ends after {path.stat().st_size:,} bytes. {REDOWNLOAD_ADVICE}"
        ) from None
    if "constants.pkl" in members:  # torch.load would pass the file to torch.jit.load.
        raise WeightsError(f"{path} is a TorchScript program, not weights. Save a state dict.")
    if "data.pkl" not in members:
        raise WeightsError(f"{path} is a zip archive, not a checkpoint. Unpack it first.")
    try:
        with path.open("rb") as file:  # Given a path, torch would choose a reader by its suffix.
            return torch.load(file, "cpu", pickle_module=unpickler, weights_only=False)
    except unpickler.ForbiddenGlobalError as error:
        raise WeightsError(
            f"{path} was not loaded: it refers to {error}, which is not plain data and could run "
            "code. If you trust the file, load it yourself and save only its state dict."
        ) from None
    except Exception as error:  # A damaged pickle can raise nearly any exception.
        raise WeightsError(f"{path} is damaged ({error!r}). {REDOWNLOAD_ADVICE}") from None


def _describe_unsupported_file(header: bytes) -> str:
    """Return the rest of an error message that starts with the file's path."""
    text = header.decode("utf-8-sig", "replace").lstrip().lower()
    if len(header) < 9:
        return f"is empty or truncated ({len(header)} bytes). {REDOWNLOAD_ADVICE}"
    if text.startswith("<"):
        return (
            "is an HTML page, not weights. Google Drive returns such a page to wget and curl; "
            "download the file in a browser."
        )
    if text.startswith("version https://git-lfs"):
        return "is a Git LFS pointer, not weights. Run `git lfs pull`."
    if header.startswith(b"\x80"):
        return (
            "is a bare pickle or in torch's format from before 1.6, which cannot be read safely. "
            "If you trust the file, load it yourself and save it again with torch.save."
        )
    return "is not a checkpoint. Give a file written by torch.save, or a safetensors file."


def _download_to_cache(url: str) -> Path:
    """Return the path of `url`'s file in torch.hub's cache, and download it if it is not there."""
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:8]  # Two URLs can share a file name.
    path = Path(torch.hub.get_dir(), "checkpoints", f"{url_hash}-{Path(urlparse(url).path).name}")
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path))
        except OSError as error:
            raise WeightsError(
                f"{url} could not be downloaded ({error}). Download it yourself and give its path."
            ) from None
    return path
