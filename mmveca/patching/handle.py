"""`patch_attention`, and the handle that it returns."""

from __future__ import annotations

from torch import nn

from mmveca.errors import OptionError
from mmveca.patching.discovery import find_encoders
from mmveca.patching.layers import PatchedEncoder
from mmveca.patching.pass_state import Settings


def patch_attention(
    model: nn.Module, cores: int | None = None, window: int | None = None
) -> AttentionHandle:
    """Replace the self-attention of every plain ViT in `model` with gathered core tokens.

    The model is changed in place, and its weights are not. Any earlier patch is removed. With
    neither `cores` nor `window`, a layer stays dense at the image sizes where that is faster.

    Args:
        model: A model of transformers or timm, with or without a head.
        cores: The number of core tokens. None is 64.
        window: The side of each attention window, in patches. None is 8.
    """
    settings = Settings.validate(cores, window)
    encoders = find_encoders(model)
    return AttentionHandle([PatchedEncoder(encoder, settings) for encoder in encoders])


class AttentionHandle:
    """The settings of a patched model. A change applies from the next forward pass on."""

    __slots__ = ("_encoders",)  # A misspelled setting is an error.

    def __init__(self, encoders: list[PatchedEncoder]) -> None:
        self._encoders = encoders

    @property
    def cores(self) -> int:
        """The number of core tokens. Assign a number, or None for the default."""
        return self._settings.core_count

    @cores.setter
    def cores(self, count: int | None) -> None:
        self._apply_settings(Settings.validate(count, self._settings.window))

    @property
    def window(self) -> int:
        """The side of each attention window, in patches. Assign a number, or None."""
        return self._settings.window_side

    @window.setter
    def window(self, side: int | None) -> None:
        self._apply_settings(Settings.validate(self._settings.cores, side))

    @property
    def last_modes(self) -> list[str | None]:
        """What each layer's latest call ran: `gathered`, `dense`, or None before any call."""
        return [layer.last_mode for encoder in self._encoders for layer in encoder.layers]

    @property
    def _settings(self) -> Settings:
        return self._encoders[0].settings

    def _apply_settings(self, settings: Settings) -> None:
        if any(encoder.is_removed for encoder in self._encoders):
            raise OptionError(
                "This patch was removed or replaced. Call patch_attention on the model again, "
                "and use the handle that it returns."
            )
        for encoder in self._encoders:
            encoder.settings = settings

    def remove(self) -> None:
        """Restore the model's own attention."""
        for encoder in self._encoders:
            encoder.remove()

    def __repr__(self) -> str:
        modes = self.last_modes
        return (
            f"AttentionHandle(cores={self.cores}, window={self.window}; of {len(modes)} layers, "
            f"{modes.count('gathered')} last ran gathered and {modes.count('dense')} dense)"
        )
