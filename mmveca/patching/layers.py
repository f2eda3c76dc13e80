"""The hooks and the replaced `forward` methods that patch one encoder.

They are methods and instances rather than closures, so that copying or pickling the model gives
the copy its own.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from mmveca.errors import OptionError
from mmveca.nn.runtime import is_tracing
from mmveca.patching.discovery import Encoder
from mmveca.patching.interception import GatheringMode, should_gather
from mmveca.patching.pass_state import (
    PassState,
    PassStates,
    Settings,
    is_recomputing,
    may_be_recomputed,
)

PATCH_ATTRIBUTE = "_mmveca_patch"  # An attention module's `PatchedEncoder`


class PatchedEncoder:
    """One ViT with gathered attention. Creating this patches it, in place of any earlier patch."""

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        for attention in encoder.attentions:
            if hasattr(attention, PATCH_ATTRIBUTE):
                getattr(attention, PATCH_ATTRIBUTE).remove()
        self.settings = settings
        self.states = PassStates()
        self.is_removed = False
        hook = encoder.projection.register_forward_hook(self._begin_pass)
        # A hook's handle cannot be copied once its module is gone, so this keeps the modules.
        self._hooks = [(encoder.projection, hook)]
        self.layers: list[PatchedForward] = []
        for block, attention in zip(encoder.blocks, encoder.attentions, strict=True):
            layer = PatchedForward(self, attention, len(self.layers))
            self.layers.append(layer)
            # transformers reruns a checkpointed block without its hooks. The block's input goes
            # either to its first normalization or to its attention, so both track theirs.
            norms = [child for child in block.children() if "Norm" in type(child).__name__]
            if norms:
                hook = norms[0].register_forward_pre_hook(layer.track_norm_input)
                self._hooks.append((norms[0], hook))

    def _begin_pass(self, projection: nn.Module, inputs: object, patches: Tensor) -> None:
        if getattr(projection, "_is_replica", False):
            raise OptionError(
                "patch_attention does not work under nn.DataParallel, whose replicas would share "
                "one device's attention weights. Use DistributedDataParallel, as torchrun does."
            )
        batch_size, _, rows, columns = patches.shape
        is_dense = not should_gather(self.settings, rows * columns, patches)
        self.states.current = PassState(batch_size, rows, columns, self.settings, is_dense)

    def remove(self) -> None:
        """Restore the modules."""
        if self.is_removed:
            return
        self.is_removed = True
        for _, hook in self._hooks:
            hook.remove()
        for layer in self.layers:
            layer.remove()


class PatchedForward:
    """The `forward` of one attention module. Creating this installs it.

    Attributes:
        last_mode: `dense` or `gathered`, or None before the first call.
    """

    def __init__(self, encoder: PatchedEncoder, module: nn.Module, index: int) -> None:
        self.encoder = encoder
        self.module = module
        self.index = index
        self.name = f"the {type(module).__name__} of block {index}"
        self.last_mode: str | None = None
        self._previous_forward = vars(module).get("forward")  # accelerate installs one
        vars(module).update({"forward": self, PATCH_ATTRIBUTE: encoder})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.encoder.is_removed:  # Another library wrapped this, and still calls it.
            return self._call_original(*args, **kwargs)
        tokens = (*args, *kwargs.values())[0]
        state = self.encoder.states.current
        # Inference on a small image is bound by Python's speed, so there only the first layer
        # checks that `state` belongs to this pass.
        is_dense = state is not None and state.is_dense
        if is_dense and self.index > 0 and not may_be_recomputed(tokens):
            self.last_mode = "dense"
            return self._call_original(*args, **kwargs)
        self._track_input(tokens)
        state = self._get_state(tokens)
        clusters = None
        if state is not None and not state.is_dense:
            output, clusters = self._call_with_gathering(state, args, kwargs)
        else:
            output = self._call_original(*args, **kwargs)
        self.last_mode = "dense" if clusters is None else "gathered"
        if state is not None:
            next_state = state._replace(layer_index=self.index + 1, clusters=clusters)
            self.encoder.states.current = next_state
        return output

    def track_norm_input(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Track the input of the block's first normalization, as a forward pre-hook."""
        self._track_input(inputs[0])

    def _track_input(self, tokens: Tensor) -> None:
        if isinstance(tokens, Proxy):
            raise OptionError(
                "torch.fx cannot trace a model with patch_attention. For the features of inner "
                "layers, use timm's features_only=True or transformers' output_hidden_states=True."
            )
        if not may_be_recomputed(tokens):
            return
        states = self.encoder.states
        state = states.current
        if is_tracing() and state is not None and state.is_dense:
            return  # Tracking would break the compiled graph.
        states.track_input(tokens, self.index)

    def _get_state(self, tokens: Tensor) -> PassState | None:
        """Return the state of the calling pass, or None if it has none and can stay dense."""
        state = self.encoder.states.current
        if state is not None and state.layer_index == self.index:
            return state
        if state is not None and state.layer_index < self.index and not is_recomputing():
            return state  # The model skipped a block.
        if not should_gather(self.encoder.settings, tokens.shape[1], tokens):
            return None
        if is_recomputing():
            raise OptionError(
                f"patch_attention cannot recompute {self.name}, because activation checkpointing "
                "did not keep the block's input in place. Checkpoint whole blocks, and do not "
                "offload their inputs."
            )
        raise OptionError(
            f"patch_attention does not know the image's size, because {self.name} did not run "
            "directly after the patch embedding. Run the blocks once after each embedding. If "
            "you replaced one of the model's modules, call patch_attention again."
        )

    def _call_with_gathering(
        self, state: PassState, args: Any, kwargs: Any
    ) -> tuple[Any, Tensor | None]:
        mode = GatheringMode(state, self.name)
        with mode:
            output = self._call_original(*args, **kwargs)
        if not mode.call_count:
            raise OptionError(
                f"No attention was replaced in {self.name}, because it does not call torch's "
                "scaled_dot_product_attention. Load a transformers model with "
                "attn_implementation='sdpa', and call it without output_attentions."
            )
        return output, mode.clusters

    def _call_original(self, *args: Any, **kwargs: Any) -> Any:
        if self._previous_forward is not None:
            return self._previous_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def remove(self) -> None:
        """Restore the module's `forward`, unless another library has wrapped this one."""
        attributes = vars(self.module)
        del attributes[PATCH_ATTRIBUTE]
        if attributes.get("forward") is not self:
            return
        del attributes["forward"]
        if self._previous_forward is not None:
            attributes["forward"] = self._previous_forward
