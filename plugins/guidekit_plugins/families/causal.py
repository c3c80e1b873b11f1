"""Autoregressive models: the baseline that a comparison needs."""

from typing import Any

import torch
from torch import Tensor

from guidekit import Family, Source
from guidekit_plugins.families._decoder import Decoder

_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "seq_length")
_UNSTATED_LIMIT = 2048


class Causal(Decoder):
    """Any decoder that `transformers` loads, such as GPT-2, SmolLM2 or Qwen3."""

    name = "causal"
    attention = "causal"
    fallback = True
    shift = 1

    @classmethod
    def claims(cls, source: Source) -> bool:
        from transformers.models.auto import modeling_auto

        config, known = source.config, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if config.get("is_encoder_decoder") or config.get("is_causal") is False:
            return False
        if source.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return bool(config.get("is_decoder"))
        saved_as_causal = not source.architecture or source.architecture.endswith(_CAUSAL_CLASSES)
        # A diffusion model often keeps the class of the causal one that it was trained from.
        looks_masked = "mask_token_id" in config or "auto_map" in config
        return source.model_type in known and saved_as_causal and not looks_masked

    def load_tokenizer(self, source: Source) -> Any:
        from transformers import AutoTokenizer

        return source.load_tokenizer(AutoTokenizer)

    def load_network(self, source: Source, dtype: torch.dtype) -> Any:
        from transformers import CONFIG_MAPPING, AutoModelForCausalLM

        if self.own_code or source.model_type not in CONFIG_MAPPING:
            return source.load_with_own_code(dtype, auto_class="AutoModelForCausalLM")
        return source.load_network(AutoModelForCausalLM, dtype)

    def logits(self, network: Any, tokens: Tensor, attention: Tensor) -> Tensor:
        """No token sees the padding on its right, so it needs no mask."""
        return network(input_ids=tokens, use_cache=False).logits

    def late_layers(self, network: Any) -> list[Any]:
        return []

    def positions(self, source: Source, network: Any) -> int:
        config = network.config.get_text_config()
        limits = [getattr(config, name, None) for name in _POSITION_LIMITS]
        return next(filter(None, limits), _UNSTATED_LIMIT)

    def start_tokens(self, source: Source, tokenizer: Any) -> list[int]:
        choices = (
            tokenizer.bos_token_id,
            source.config.get("bos_token_id"),
            tokenizer.eos_token_id,
        )
        return [token for token in choices if token is not None][:1]

    def end_tokens(self, source: Source, tokenizer: Any, chat: bool) -> set[int]:
        self._generation = source.read_json("generation_config.json")
        stated = self._generation.get("eos_token_id")
        ends = stated if isinstance(stated, list) else [stated]
        return super().end_tokens(source, tokenizer, chat) | {
            end for end in ends if end is not None
        }

    def defaults(self, chat: bool) -> dict[str, Any]:
        """It samples as its generation_config.json says, where that samples at all."""
        stated = self._generation if self._generation.get("do_sample") else {}
        own = {name: stated[name] for name in ("temperature", "top_p", "top_k") if stated.get(name)}
        return {"order": "left", "block": 1, "temperature": 0.7} | own


def families() -> list[type[Family]]:
    return [Causal]
