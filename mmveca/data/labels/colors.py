"""Masks that encode each class as a color or a gray value, as declared by `class_colors`.

A packed color is the integer 0xRRGGBB.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from mmveca.errors import DataError, OptionError, format_truncated_list, suggest_close_match

IGNORE_INDEX = 255
IGNORE_NAMES = (None, "ignore")  # the values of `class_colors` that map to `IGNORE_INDEX`
OTHER_COLOR = -1  # the packed color of the key "other", which matches every unlisted color
UNMAPPED_LABEL = -1
MAX_REPORTED_COLORS = 20


class ColorMaskError(DataError):
    """Masks contain colors that `class_colors` does not map to a class.

    Args:
        paths: The masks' paths. A string is taken as the finished message, because a data loader
            rebuilds a worker's exception from its message alone.
        color_counts: The pixel count of each packed color.
        advice: The fix. By default, the message ends with a `class_colors` line to paste.
    """

    def __init__(
        self, paths: Sequence[str], color_counts: Counter[int] | None = None, advice: str = ""
    ) -> None:
        self.paths = paths
        self.color_counts = color_counts or Counter()
        self.advice = advice
        if isinstance(paths, str):
            super().__init__(paths)
        else:
            super().__init__(self._format_message())

    @classmethod
    def merge_errors(cls, errors: Sequence[ColorMaskError]) -> ColorMaskError:
        """Return one error with the paths and the summed color counts of `errors`."""
        paths: list[str] = []
        color_counts: Counter[int] = Counter()
        for error in errors:
            paths += error.paths
            color_counts += error.color_counts
        return cls(paths, color_counts, errors[0].advice)

    def _format_message(self) -> str:
        pixel_count = self.color_counts.total()
        reported_counts = dict(self.color_counts.most_common(MAX_REPORTED_COLORS))
        percentages = ", ".join(
            f"{format_hex_color(color)} {100 * count / pixel_count:.3g}%"
            for color, count in reported_counts.items()
        )
        entries = _format_example_entries(reported_counts)
        omitted_count = len(self.color_counts) - len(reported_counts)
        if omitted_count:
            percentages += f", and {omitted_count:,} more, possibly from anti-aliased edges"
            entries += ', "other": "ignore"'
        paths = format_truncated_list(self.paths, 2)
        if self.advice:
            return f"{paths}: the unmapped colors are {percentages}. {self.advice}"
        return (
            f"{paths}: a color mask, with {percentages}. Paste this line into your config, with a "
            'class name or "ignore" for each color:\n'
            f"    class_colors = {{{entries}}}"
        )


def _format_example_entries(colors: Iterable[int]) -> str:
    """Format the entries of a `class_colors` dict, with a placeholder class name for each color."""
    return ", ".join(
        f'"{format_hex_color(color)}": "class_{index}"' for index, color in enumerate(colors)
    )


def format_hex_color(packed_color: int) -> str:
    """Format a packed color as #RRGGBB."""
    return f"#{packed_color:06X}"


def pack_colors(pixels: np.ndarray) -> NDArray[np.int32]:
    """Convert `[..., 3]` 8-bit RGB values to `[...]` packed colors."""
    red, green, blue = np.moveaxis(pixels.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def count_colors(pixels: np.ndarray) -> Counter[int]:
    """Return the pixel count of each packed color in `[..., 3]` RGB values."""
    colors, counts = np.unique(pack_colors(pixels), return_counts=True)
    return Counter(dict(zip(colors.tolist(), counts.tolist(), strict=True)))


def check_palettes(paths_by_entry: Mapping[tuple[int, int], str]) -> None:
    """Raise `DataError` if one palette index has different colors in two masks.

    Args:
        paths_by_entry: For each (palette index, packed color) in use, a mask that uses it.
    """
    colors_by_index: dict[int, int] = {}
    for index, color in sorted(paths_by_entry):
        first_color = colors_by_index.setdefault(index, color)
        if first_color != color:
            all_colors = sorted({entry_color for _, entry_color in paths_by_entry})
            raise DataError(
                f"Palette index {index} is {format_hex_color(first_color)} in "
                f"{paths_by_entry[index, first_color]} and {format_hex_color(color)} in "
                f"{paths_by_entry[index, color]}, so the indices cannot be the labels. Map each "
                "color to a class in your config:\n"
                f"    class_colors = {{{_format_example_entries(all_colors)}}}"
            )


def get_color_class_names(class_colors: object) -> list[str]:
    """Return the distinct class names in a `class_colors` dict, in order. A list has none."""
    if not isinstance(class_colors, Mapping):
        return []
    names = [str(name) for name in class_colors.values() if name not in IGNORE_NAMES]
    return list(dict.fromkeys(names))


def convert_color_list(colors: Sequence[Any], class_names: Sequence[str] | str) -> dict[str, str]:
    """Convert a `class_colors` list, which has one color for each class, to the equivalent dict."""
    names = list(map(str, np.ravel(np.array(class_names, object))))
    class_colors = {}
    for color, label in ColorTable(colors, names).labels_by_color.items():
        class_colors["other" if color == OTHER_COLOR else format_hex_color(color)] = names[label]
    return class_colors


class ColorTable:
    """A lookup table from colors to labels.

    Args:
        class_colors: A dict from colors to class names, or a list with one color for each class.

    Attributes:
        labels_by_color: The label of each packed color.
        palette: The first listed color of each label, as `[red, green, blue]`.
    """

    def __init__(self, class_colors: Any, classes: Sequence[str]) -> None:
        classes = list(classes)
        if isinstance(class_colors, Mapping):
            entries = list(class_colors.items())
        elif len(class_colors) == len(classes):
            entries = list(zip(class_colors, classes, strict=True))
        else:
            raise OptionError(
                f"class_colors has {len(class_colors)} colors for {len(classes)} classes. List one "
                'color for each class, or use a dict, as in {"#FF0000": "roof", "#000000": '
                '"ignore"}.'
            )

        self.labels_by_color: dict[int, int] = {}
        for color, name in entries:
            if str(name) in classes:
                label = classes.index(str(name))
            elif name in IGNORE_NAMES:
                label = IGNORE_INDEX
            else:
                raise OptionError(
                    f"class_colors maps {color!r} to {name!r}, which is not in class_names."
                    f"{suggest_close_match(str(name), classes)} Correct one of the two keys."
                )
            if self.labels_by_color.setdefault(_parse_color(color), label) != label:
                raise OptionError(f"class_colors lists the color {color!r} twice. Remove one.")

        self.palette: dict[int, list[int]] = {}
        for color, label in self.labels_by_color.items():
            if color != OTHER_COLOR:
                self.palette.setdefault(label, list(color.to_bytes(3, "big")))

    def map_pixels_to_labels(
        self, pixels: np.ndarray, palette: np.ndarray | None, path: str
    ) -> NDArray[np.int32]:
        """Return `[H, W]` labels, or raise `ColorMaskError` if a color is unmapped.

        Args:
            pixels: `[H, W, 3]` colors, or `[H, W]` gray values or indices into `palette`.
            path: The mask's path, for error messages.
        """
        if pixels.ndim == 2:
            colors = self._look_up_colors(pixels, palette, path)
        else:
            colors = pack_colors(pixels)
        default_label = self.labels_by_color.get(OTHER_COLOR, UNMAPPED_LABEL)
        labels = np.full(colors.shape, default_label, np.int32)
        for color, label in self.labels_by_color.items():
            labels[colors == color] = label
        unmapped_colors = colors[labels == UNMAPPED_LABEL]
        if unmapped_colors.size:
            advice = 'class_colors lacks them. Add them, or add "other": "ignore".'
            raise ColorMaskError([path], Counter(unmapped_colors.tolist()), advice)
        return labels

    def _look_up_colors(
        self, values: np.ndarray, palette: np.ndarray | None, path: str
    ) -> NDArray[np.int32]:
        """Return the packed colors of `[H, W]` palette indices or, without a palette, of grays."""
        is_byte = (values >= 0) & (values <= 255)
        if not is_byte.all() and OTHER_COLOR not in self.labels_by_color:
            raise DataError(
                f"{path} has values outside 0 to 255, which class_colors cannot list. Save it with "
                '8 bits, or map all such values to one class with the key "other".'
            )
        if palette is None:
            palette = np.repeat(np.arange(256), 3).reshape(-1, 3)
        colors = pack_colors(palette)[np.where(is_byte, values, 0).astype(np.uint8)]
        colors[~is_byte] = OTHER_COLOR
        return colors


def _parse_color(color: Any) -> int:
    """Return the packed color of a gray value, an RGB triple, a CSS color string or "other"."""
    if isinstance(color, str) and color == "other":
        return OTHER_COLOR
    try:
        if isinstance(color, Integral) or str(color).isdecimal():
            red = green = blue = int(color)
        elif isinstance(color, str):
            red, green, blue = ImageColor.getrgb(color)[:3]
        else:
            red, green, blue = color
        return int.from_bytes(bytes((red, green, blue)), "big")
    except (ValueError, TypeError):
        raise OptionError(
            f'{color!r} in class_colors is not a color. Use a hex color such as "#3C1098", or a '
            "gray value from 0 to 255."
        ) from None
