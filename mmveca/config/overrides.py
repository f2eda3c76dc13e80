"""The two rules that prevent the resolver from silently replacing a user's values.

1. A value from `--cfg-options` is never replaced.
2. A value from a file is replaced only by a flag, or with a warning if it equals the value that
   the file would inherit from a benchmark's config.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from mmengine.config import Config, ConfigDict

from mmveca.config_tree import KeyPath, get_nested_value, get_type_name, to_comparable
from mmveca.console import warn_once
from mmveca.errors import OptionError

ANY_KEY = "."  # a pattern that matches every key


def get_override_paths(cfg: Config) -> set[KeyPath]:
    """Return the mutable set of the key paths that `--cfg-options` set. A deep copy keeps it."""
    return vars(cfg).setdefault("_override_paths", set())


@contextmanager
def preserve_overrides(
    cfg: Config, cause: str, conflict_pattern: str | None = None
) -> Iterator[None]:
    """Restore each value of `--cfg-options` that the block changes in `cfg`.

    Args:
        cause: The flag or key that the block applies, for the error message.
        conflict_pattern: A regular expression of the dotted keys that must agree with `cause`.

    Raises:
        OptionError: If the block changes such a key, or removes an overridden value.
    """
    snapshots = []
    for key_path in sorted(get_override_paths(cfg)):
        if key_path[0] != cause:
            parent_type = get_type_name(get_nested_value(cfg, key_path[:-1]))
            snapshots.append((key_path, get_nested_value(cfg, key_path), parent_type))
    yield
    for key_path, old_value, old_parent_type in snapshots:
        new_value = get_nested_value(cfg, key_path)
        if old_value is None or repr(to_comparable(old_value)) == repr(to_comparable(new_value)):
            continue
        key = ".".join(key_path)
        parent = get_nested_value(cfg, key_path[:-1])
        # If the block removed a list item, the same index now refers to another item.
        is_in_list_item = len(key_path) > 1 and key_path[-2].isdecimal()
        has_shifted = is_in_list_item and get_type_name(parent) != old_parent_type
        is_conflict = conflict_pattern is not None and re.search(conflict_pattern, key)
        if new_value is None or has_shifted or is_conflict:
            raise _make_conflict_error(key, old_value, cause, new_value)
        if isinstance(parent, list):
            parent[int(key_path[-1])] = old_value
        else:
            parent[key_path[-1]] = old_value


def set_derived_value(
    cfg: Config, key_path: KeyPath, value: object, cause: str, stock: Collection[object] = ()
) -> None:
    """Set `key_path` to the `value` that the key `cause` implies.

    Raise `OptionError` unless the current value is None, equal to `value`, or in `stock`, the
    values inherited from benchmark configs. A value of `--cfg-options` never counts as inherited.
    """
    parent: ConfigDict = get_nested_value(cfg, key_path[:-1])
    old_value = parent.get(key_path[-1])
    if old_value is not None and to_comparable(old_value) != to_comparable(value):
        key = ".".join(key_path)
        is_stock_value = to_comparable(old_value) in map(to_comparable, stock)
        if key_path in get_override_paths(cfg) or not is_stock_value:
            raise _make_conflict_error(key, old_value, cause, value)
        warn_once(
            f"{key} is set to {old_value!r}, but {cause} would make it {value!r}. "
            f"The value from {cause} is used."
        )
    parent[key_path[-1]] = value


def _make_conflict_error(key: str, value: object, cause: str, implied_value: object) -> OptionError:
    effect = "remove it" if implied_value is None else f"make it {implied_value!r}"
    return OptionError(
        f"{key} is set to {value!r}, but {cause} would {effect}. Remove one of the two, or make "
        "them agree."
    )
