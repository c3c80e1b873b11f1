"""Call any pretrained network as a `MaskedNetwork`.

Hooks on its input and output layers do the work, so nothing here knows a network's own layout.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from guidekit.models.masked import MaskedNetwork
from guidekit.plugin.family import Family
from guidekit.support.errors import plugin_errors


class HubNetwork(MaskedNetwork):
    """`label_input(embeddings, condition)`, if there is one, brings the label in."""

    def __init__(self, base: Any, family: Family, mask_id: int) -> None:
        super().__init__()
        self.base = base.eval()
        self.family = family
        self.mask_id = mask_id
        self.pads = family.pads
        self.label_input: nn.Module | None = None

    def train(self, mode: bool = True) -> "HubNetwork":
        """The base keeps its dropout off: an adapter is too small to need it."""
        super().train(mode)
        self.base.eval()
        return self

    @property
    def blocks(self) -> nn.ModuleList:
        """The transformer's layers, which are its longest list of modules."""
        lists = [module for module in self.base.modules() if isinstance(module, nn.ModuleList)]
        return max(lists, key=len, default=nn.ModuleList())

    def forward(
        self,
        tokens: Tensor,
        attention: Tensor,
        condition: Tensor,
        rows: Tensor,
        places: Tensor,
        skip_layers: tuple[int, ...] = (),
    ) -> Tensor:
        places = (places - self.family.shift).clamp(min=0)
        narrowed = False

        def narrow(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """The output layer is vocabulary-sized, so it gets only the wanted places."""
            nonlocal narrowed
            if inputs[0].shape[:-1] != tokens.shape:
                return inputs
            narrowed = True
            return (inputs[0][rows, places][None], *inputs[1:])

        def add_label(_: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
            assert self.label_input is not None
            return self.label_input(embeddings, condition)

        with ExitStack() as hooks:
            if isinstance(head := self.family.output_layer(self.base), nn.Linear):
                hooks.enter_context(head.register_forward_pre_hook(narrow))
            if self.label_input is not None:
                layer = self.family.input_layer(self.base)
                hooks.enter_context(layer.register_forward_hook(add_label))
            for number in skip_layers:
                hooks.enter_context(self.blocks[number].register_forward_hook(_pass_through))
            with plugin_errors(f"the network does not run as a {self.family.name} model"):
                logits = self.family.logits(self.base, tokens, attention)
        return logits[0] if narrowed else logits[rows, places]


def _pass_through(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
    """Give a layer's input as its output, which skips it."""
    return inputs[0] if isinstance(output, torch.Tensor) else (inputs[0], *output[1:])
