"""The base class of families whose networks denoise random tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from guidekit.models.codec import MASK
from guidekit.models.hub.family import Family
from guidekit.models.hub.source import Source
from guidekit.models.uniform.canvas import Canvas


class UniformFamily(Family):
    """It defines these methods in the place of `logits`. A cache is any object that it likes."""

    abstract = True
    processes = ("uniform",)
    attention = "block-causal"

    def canvas(self, network: Any) -> Canvas:
        raise NotImplementedError("a uniform family defines canvas(network)")

    def canvas_layers(self, network: Any) -> nn.ModuleList:
        """The layers that a canvas passes through."""
        raise NotImplementedError("a uniform family defines canvas_layers(network)")

    def encode(self, network: Any, tokens: Tensor, cache: Any | None) -> Any:
        """A new cache for one row: what `cache` holds, and then these (1, length) tokens."""
        raise NotImplementedError("a uniform family defines encode(network, tokens, cache)")

    def canvas_logits(
        self, network: Any, canvas: Tensor, caches: Sequence[Any], memory: Tensor, remembers: Tensor
    ) -> Tensor:
        """(rows, places, vocabulary) logits for a (rows, places) canvas, after each row's cache.

        `memory` has the self-conditioning logits of the rows where `remembers` is True.
        """
        raise NotImplementedError("a uniform family defines canvas_logits")

    def mask_id(self, source: Source, tokenizer: Any) -> int:
        return MASK
