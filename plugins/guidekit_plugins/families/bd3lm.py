"""The decoders that dllm trains by block diffusion, 2503.09573."""

from typing import Any

import torch

from guidekit import Family, Source
from guidekit_plugins.families.qwen import Qwen


class BD3LM(Qwen):
    """dllm's block-causal decoders, such as dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1."""

    name = "bd3lm"
    attention = "block-causal"

    @classmethod
    def claims(cls, source: Source) -> bool:
        return cls.fits(source) and bool(source.is_block_causal())

    def load_network(self, source: Source, dtype: torch.dtype) -> Any:
        self._block = source.trained_block() or 32
        return super().load_network(source, dtype)

    def defaults(self, chat: bool) -> dict[str, Any]:
        return {"order": "confidence", "block": self._block, "temperature": 0.0}


def families() -> list[type[Family]]:
    return [BD3LM]
