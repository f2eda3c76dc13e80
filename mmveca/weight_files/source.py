"""Parsing of the text that names weights, and access to a model directory's or repository's files.

The text is a path, a URL, `NAME` or `NAME@REVISION`. A file may be followed by `@OPTION=VALUE`.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from mmveca.errors import WeightsError, import_optional
from mmveca.paths import StrPath

HUB_NAME = re.compile(r"(hf-hub:)?(?P<name>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>[\w./-]+))?")
FILE_OPTIONS = ("model", "num_heads", "prefix")
OPTION_START = re.compile(r"@[\w-]+=")
TRAILING_OPTIONS = re.compile(rf"(@({'|'.join(FILE_OPTIONS)})=(timm/)?[^@/]*)*$")
URL_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
CHECKPOINT_SUFFIXES = (".pt", ".safetensors", ".bin", ".ckpt", ".pkl", ".tar")


@dataclass(frozen=True)
class Source:
    """Where weights are stored.

    Attributes:
        location: A path with `~` expanded, a URL, or a name on the Hub or in timm.
        is_name: Whether `location` is a name. The model may not exist.
        revision: The branch, tag or commit of a name, or None for the default branch.
        options: The `@OPTION=VALUE` pairs, which state what a ViT's file does not.
    """

    location: str
    is_name: bool = False
    revision: str | None = None
    options: dict[str, str] = field(default_factory=dict)

    @property
    def is_file(self) -> bool:
        """Whether `location` is a URL or an existing file."""
        return is_url(self.location) or os.path.isfile(self.location)

    def find_file(self, *file_names: str) -> Path | None:
        """Return the path of the first of `file_names` in this directory or Hub repository.

        A repository's file is downloaded to the Hub's cache. Return None if none of them exists,
        and raise `WeightsError` if the repository is missing, gated, or unreachable and not cached.
        """
        if not self.is_name:
            paths = (Path(self.location, file_name) for file_name in file_names)
            return next((path for path in paths if path.is_file()), None)
        hub = import_optional("huggingface_hub", f"Loading {self.location}", extra="distill")
        errors = import_module("huggingface_hub.errors")
        connection_error = None
        for file_name in file_names:
            try:
                return Path(hub.hf_hub_download(self.location, file_name, revision=self.revision))
            except errors.LocalEntryNotFoundError as error:
                # Offline, the cache may record that the file does not exist, or hold a later one.
                if not hub.try_to_load_from_cache(self.location, file_name, revision=self.revision):
                    connection_error = error
            except errors.EntryNotFoundError:
                continue
            except Exception as error:  # The Hub's client has its own exception types.
                raise WeightsError(str(error)) from None
        if connection_error:
            raise WeightsError(str(connection_error))
        return None


def is_url(source: StrPath) -> bool:
    return str(source).startswith(("http://", "https://"))


def parse_source(source: StrPath) -> Source:
    """Parse `source` without using the network. An existing path is taken literally."""
    text = os.path.expanduser(source)
    if os.path.exists(text):
        return Source(text)
    location = _strip_options(text)
    pairs = (pair.partition("=") for pair in text[len(location) :].split("@")[1:])
    options = {name: value for name, _, value in pairs}
    match = HUB_NAME.fullmatch(location)
    if match and not (_is_path(location) or _is_path(match["name"])):
        return Source(match["name"], True, match["revision"], options)
    return Source(location, options=options)


def _strip_options(text: str) -> str:
    """Return the longest existing file that options follow, or `text` without `FILE_OPTIONS`."""
    for match in reversed(list(OPTION_START.finditer(text))):
        if os.path.isfile(text[: match.start()]):
            return text[: match.start()]
    return TRAILING_OPTIONS.sub("", text)


def add_source_options(source: StrPath, /, **options: object) -> str:
    """Return `source` with `@OPTION=VALUE` appended for each of `options` that is not None."""
    pairs = [f"@{name}={value}" for name, value in options.items() if value is not None]
    return "".join([str(source), *pairs])


def _is_path(name: str) -> bool:
    """Return whether `name`, which has the form of a model's name, means a local path."""
    path = Path(name)
    has_checkpoint_suffix = path.suffix.lower().startswith(CHECKPOINT_SUFFIXES)
    is_work_dir = name.startswith("work_dirs/")
    return has_checkpoint_suffix or is_work_dir or path.exists() or Path(path.parts[0]).is_dir()


def read_json_file(path: Path) -> dict[str, Any]:
    """Return the object in a model's JSON file, or raise `WeightsError`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise WeightsError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if not isinstance(content, dict):
        raise WeightsError(f"{path} holds a {type(content).__name__}, not an object. Correct it.")
    return content


def redact_local_path(name: StrPath) -> str:
    """Return what a shared file may say of `name`.

    That is a local path's last component, a URL without credentials or query, or any other name.
    """
    if is_url(name):
        return URL_SECRETS.sub("", str(name))
    source = parse_source(name)
    path = Path(source.location)
    if path.is_absolute() or str(name).startswith(("./", "../")) or os.path.exists(path):
        return add_source_options(os.path.basename(os.path.abspath(path)), **source.options)
    return str(name)
