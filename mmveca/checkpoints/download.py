"""Download of the authors' weights from their shared Google Drive directory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from mmveca.checkpoints.authors import AUTHORS_FILES, WEIGHTS_URL
from mmveca.checkpoints.loading import load_backbone
from mmveca.errors import WeightsError, format_truncated_list, import_optional
from mmveca.nn import ARCHS

READ_TIMEOUT_SECONDS = 60  # gdown has no timeout by default.
# These match the architecture in a name like veca_multires_finetune_dinov3vitb16_q64_nested_best.pt
FILE_NAME_PATTERNS = {
    "small": r"vits16(?!_?plus)|small(?!_?plus)",
    "small_plus": r"vits16_?plus|s(mall)?_?plus",
    "base": r"vitb16|base",
    "large": r"vitl16|large",
}


def download_weights(arch_name: str, file_name: str | None = None) -> Path:
    """Download the weights of `arch_name` to the path that the shipped configs name.

    `file_name` selects a file on Google Drive. By default it is inferred from `arch_name`.
    """
    target = Path(AUTHORS_FILES[arch_name])
    if target.exists():
        print(f"{target} is already there. To download it again, move it to another path.")
        return target
    gdown = import_optional("gdown", "Downloading from Google Drive", extra="download")
    options = dict(use_cookies=False, timeout=READ_TIMEOUT_SECONDS)
    with _translate_download_errors(gdown, target):
        listing = gdown.download_folder(url=WEIGHTS_URL, skip_download=True, quiet=True, **options)
    file_ids = {file.path: file.id for file in listing}
    remote_path = _select_file(list(file_ids), arch_name, file_name)
    file_id = file_ids[remote_path]

    # The file is renamed to `target` only after it has loaded as a VECA of this architecture.
    temporary_path = target.with_name(f"{file_id}.download")
    target.parent.mkdir(parents=True, exist_ok=True)
    with _translate_download_errors(gdown, target):
        gdown.download(id=file_id, output=str(temporary_path), resume=True, retries=2, **options)
    try:
        arch = load_backbone(temporary_path).arch
    except WeightsError as error:
        raise WeightsError(f"{error}\nDelete {temporary_path} before you try again.") from None
    if arch != ARCHS[arch_name]:
        raise WeightsError(
            f"{remote_path} is {arch}, not {arch_name}. To use it anyway, add "
            f"--pretrained {temporary_path}."
        )
    return temporary_path.replace(target)


def _select_file(remote_paths: list[str], arch_name: str, file_name: str | None) -> str:
    """Return the one path in `remote_paths` that matches `file_name`, or else `arch_name`."""
    if file_name:
        matches = [path for path in remote_paths if file_name in (path, Path(path).name)]
    else:
        pattern = FILE_NAME_PATTERNS[arch_name]
        checkpoints = [path for path in remote_paths if path.endswith((".pt", ".pth"))]
        matches = [path for path in checkpoints if re.search(pattern, path.lower())]
        # Multi-resolution fine-tuning is the authors' final training stage.
        matches = [path for path in matches if "multires" in path] or matches
    if len(matches) != 1:
        raise WeightsError(
            f"{len(matches)} of the authors' files match {file_name or arch_name}. The files are: "
            f"{format_truncated_list(remote_paths, 20) or 'none'}. Name one with --file."
        )
    return matches[0]


@contextmanager
def _translate_download_errors(gdown: ModuleType, target: Path) -> Iterator[None]:
    """Convert gdown's errors, and those of requests, which are `OSError`s, to `WeightsError`."""
    try:
        yield
    except (gdown.exceptions.DownloadError, OSError) as error:
        reason = " ".join(str(error).split())
        raise WeightsError(
            f"The download from Google Drive failed: {reason}\nRun this again to resume, though "
            f"Drive's quota can block a file for a day. Or download {target} from {WEIGHTS_URL} "
            "in a browser, or use --pretrained facebook/dinov2-base."
        ) from None
