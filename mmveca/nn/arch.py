"""The architecture of a network: its width, depth and head count."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from mmveca.errors import OptionError, suggest_close_match
from mmveca.option_checks import validate_integer

FEEDFORWARD_RATIO = 2.66667  # the authors' value, since 8 / 3 would round some widths down


@dataclass(frozen=True)
class Arch:
    """The width, depth, head count and feed-forward width, under mmpretrain's names."""

    embed_dims: int
    num_layers: int
    num_heads: int
    feedforward_channels: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            validate_integer(f"arch.{name}", value)
        if self.embed_dims % (4 * self.num_heads):
            raise OptionError(
                f"arch.embed_dims ({self.embed_dims}) must be a multiple of 4 x num_heads "
                f"({self.num_heads}): RoPE rotates pairs of each head's channels along two axes."
            )

    @property
    def head_dims(self) -> int:
        return self.embed_dims // self.num_heads

    def has_shape_of(self, other: Arch) -> bool:
        """Return whether a neck or a head that was built for `other` also fits this one."""
        return (self.embed_dims, self.num_layers) == (other.embed_dims, other.num_layers)

    def __str__(self) -> str:
        name = next((name for name, arch in ARCHS.items() if arch == self), "custom")
        return (
            f"{name} (width {self.embed_dims}, {self.num_layers} layers, "
            f"{self.num_heads} heads, feed-forward {self.feedforward_channels})"
        )

    @classmethod
    def parse(cls, arch: str | Mapping[str, int] | Arch | None) -> Arch:
        """Parse a name in `ARCHS`, or a dict in which `feedforward_channels` is optional.

        None means `base`. A config has None until a checkpoint determines its architecture.
        """
        if arch is None:
            return ARCHS["base"]
        if isinstance(arch, Arch):
            return arch
        if isinstance(arch, str) and arch in ARCHS:
            return ARCHS[arch]
        keys = [field.name for field in fields(cls)]
        if not isinstance(arch, Mapping):
            raise OptionError(
                f"arch must be one of {', '.join(ARCHS)}, or a dict of {', '.join(keys)}; "
                f"got {arch!r}.{suggest_close_match(str(arch), ARCHS)}"
            )
        for key in arch:
            if key not in keys:
                raise OptionError(
                    f"arch has no key {key!r}; its keys are {', '.join(keys)}."
                    + suggest_close_match(key, keys)
                )
        missing_keys = [key for key in keys if key not in arch and key != "feedforward_channels"]
        if missing_keys:
            raise OptionError(
                f"arch lacks {', '.join(missing_keys)}. Add them, or set arch to one of "
                f"{', '.join(ARCHS)}."
            )
        width = validate_integer("arch.embed_dims", arch["embed_dims"])
        return cls(**{"feedforward_channels": int(width * FEEDFORWARD_RATIO), **arch})


ARCHS = {
    "tiny": Arch(128, 6, 4, 341),  # not in the paper; for CPUs and tests
    "small": Arch(384, 12, 6, 1024),
    "small_plus": Arch(384, 12, 6, 1536),
    "base": Arch(768, 12, 12, 2048),
    "large": Arch(1024, 24, 16, 2730),
}
