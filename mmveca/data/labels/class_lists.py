"""The files in which a labeling tool declares its class names and colors, such as `data.yaml`."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import yaml

from mmveca.config_tree import Options
from mmveca.data.pixels.listing import normalize_name, read_lines, read_text
from mmveca.errors import DataError
from mmveca.paths import StrPath

NAME_LIST_FILES = ("class_names.txt", "classes.txt", "obj.names", "_darknet.labels")
COLOR_TABLE_FILE = "labelmap.txt"  # from CVAT
VALUE_TABLE_FILE = "_classes.csv"  # from Roboflow
CLASS_LIST_FILES = (*NAME_LIST_FILES, COLOR_TABLE_FILE, VALUE_TABLE_FILE)
MAX_SEARCH_DEPTH = 3  # directories, such as labels/train, labels and the dataset's root
CSV_DELIMITERS = ",;\t"  # spreadsheets choose one by locale
MAX_CLASS_COUNT = 100_000


class ClassList(NamedTuple):
    """The classes that one file declares: `names` by class index, and RGB `colors` by name."""

    path: Path
    names: dict[int, str]
    colors: dict[str, tuple[int, ...]]

    def get_name(self, class_index: int, label_path: str) -> str:
        """Return the name of a class that `label_path` uses, or raise `DataError`."""
        if class_index in self.names:
            return self.names[class_index]
        if 0 <= class_index < max(self.names, default=0):
            problem = "has a blank line or a gap at that index. Delete it, or name the class there"
        else:
            problem = f"names only {len(self.names)} classes. List them all"
        raise DataError(f"{label_path} has the class {class_index}, and {self.path} {problem}.")


class DatasetYaml(NamedTuple):
    """A YOLO dataset description: any YAML file with a `names` key, usually `data.yaml`."""

    path: Path
    content: Options


def normalize_class_name(name: object) -> str:
    """Return the form in which class names are compared: NFC, stripped, without no-break spaces."""
    return normalize_name(str(name).replace("\N{NO-BREAK SPACE}", " ").strip())


def find_class_list(label_directory: StrPath, root: StrPath | None = None) -> ClassList | None:
    """Return the nearest class list at or above `label_directory`, and not above `root`.

    Lists of names must agree, and the longest is returned. Tables of colors or pixel values
    number their classes differently, so they are not compared.
    """
    name_lists: list[ClassList] = []
    for class_list in _iter_class_lists(label_directory, root):
        if class_list.path.name not in (COLOR_TABLE_FILE, VALUE_TABLE_FILE):
            for previous_list in name_lists:
                _check_agreement(previous_list, class_list)
            name_lists.append(class_list)
        elif not name_lists:
            return class_list
    return max(name_lists, key=lambda name_list: len(name_list.names), default=None)


def has_keypoints(label_directory: StrPath) -> bool:
    """Return whether the nearest dataset YAML file declares YOLO pose labels."""
    for directory in _iter_search_directories(label_directory):
        dataset_yaml = find_dataset_yaml(directory)
        if dataset_yaml is not None:
            return bool(dataset_yaml.content.get("kpt_shape"))
    return False


def find_dataset_yaml(directory: Path) -> DatasetYaml | None:
    """Return the first dataset YAML file in `directory`, in alphabetical order."""
    return next(_iter_dataset_yamls(directory), None)


def _iter_search_directories(directory: StrPath, root: StrPath | None = None) -> Iterator[Path]:
    """Yield `directory` and its parents, up to `root` or to `MAX_SEARCH_DEPTH` directories."""
    start = Path(directory).absolute()
    for candidate in [start, *start.parents][:MAX_SEARCH_DEPTH]:
        yield candidate
        if root and candidate == Path(root).absolute():
            return


def _iter_class_lists(label_directory: StrPath, root: StrPath | None) -> Iterator[ClassList]:
    """Yield the class lists, nearest first, up to the directory of the dataset's YAML file."""
    for directory in _iter_search_directories(label_directory, root):
        for file_name in CLASS_LIST_FILES:
            path = directory / file_name
            if path.is_file():
                class_list = _read_class_list(path)
                if class_list.names:
                    yield class_list
        dataset_yamls = list(_iter_dataset_yamls(directory))
        for dataset_yaml in dataset_yamls:
            yield _parse_yaml_names(dataset_yaml)
        if dataset_yamls:
            return


def _check_agreement(first: ClassList, second: ClassList) -> None:
    for index in sorted(first.names.keys() & second.names.keys()):
        if normalize_class_name(first.names[index]) != normalize_class_name(second.names[index]):
            raise DataError(
                f"The class {index} is {first.names[index]!r} in {first.path}, but "
                f"{second.names[index]!r} in {second.path}. Correct or remove the file that does "
                "not describe these labels."
            )


def _iter_dataset_yamls(directory: Path) -> Iterator[DatasetYaml]:
    if not directory.is_dir():
        return
    for path in _list_yaml_files(directory, directory.stat().st_mtime_ns):
        if path.is_file():
            content = _parse_yaml(path, read_text(path))
            if isinstance(content, dict) and isinstance(content.get("names"), list | dict):
                yield DatasetYaml(path, content)


@lru_cache(maxsize=16)
def _list_yaml_files(directory: Path, _modification_time: int) -> list[Path]:
    """List the YAML files in `directory`. It is cached, because each label file triggers a call."""
    return sorted(directory.glob("[!.]*.y*ml"))


@lru_cache(maxsize=16)
def _parse_yaml(path: Path, text: str) -> object:
    try:
        # `BaseLoader` keeps every scalar a string, so a class named "no" does not become False.
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML ({error}). Correct it.") from None


def _parse_yaml_names(dataset_yaml: DatasetYaml) -> ClassList:
    """Parse the `names` key, which is a list or a dict from class indices to names."""
    path, content = dataset_yaml
    entries = content["names"]
    if isinstance(entries, list):
        entries = dict(enumerate(entries))
    names = {_parse_integer(path, index): str(name) for index, name in entries.items() if name}
    return ClassList(path, names, {})


def _read_class_list(path: Path) -> ClassList:
    if path.name == VALUE_TABLE_FILE:
        return _read_value_table(path)
    if path.name == COLOR_TABLE_FILE and ":" in read_text(path):
        return _read_color_table(path)
    return _read_name_list(path)


def _read_value_table(path: Path) -> ClassList:
    """Read `value,name` rows, with an optional header row."""
    lines = [line for line in read_lines(path) if line.strip(CSV_DELIMITERS)]
    if not lines:
        return ClassList(path, {}, {})
    delimiter = max(CSV_DELIMITERS, key=lines[0].count)
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    has_header = not rows[0][0].strip().isdecimal()
    if has_header:
        rows = rows[1:]
    if any(len(row) < 2 for row in rows):
        raise DataError(f"Each row of {path} needs a value, a comma and a name. Correct it.")
    return ClassList(path, {_parse_integer(path, row[0]): row[1].strip() for row in rows}, {})


def _read_color_table(path: Path) -> ClassList:
    """Read `name:red,green,blue` lines. Further colon-separated fields are ignored."""
    colors: dict[str, tuple[int, ...]] = {}
    for line in read_lines(path):
        if line.startswith("#"):
            continue
        name, _, other_fields = line.partition(":")
        channels = other_fields.partition(":")[0].split(",")
        color = tuple(_parse_integer(path, channel) for channel in channels)
        if len(color) != 3 or max(color) > 255:
            raise DataError(
                f"In {path}, {name.strip()!r} needs a color such as 250,50,83. Correct it."
            )
        colors[name.strip()] = color
    return ClassList(path, dict(enumerate(colors)), colors)


def _read_name_list(path: Path) -> ClassList:
    """Read one name per line. A blank line keeps its index, so it shifts no later class."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    if lines and lines[0] == "__ignore__":  # labelme gives this entry the index -1
        lines = lines[1:]
    return ClassList(path, {index: name for index, name in enumerate(lines) if name}, {})


def _parse_integer(path: Path, text: str | int) -> int:
    if not str(text).strip().isdecimal() or int(text) >= MAX_CLASS_COUNT:
        raise DataError(
            f"{path} has {text!r} where a class index or a color value is expected. Correct it."
        )
    return int(text)
