"""JetAstra's SDAR, 2510.06303, which computes what Qwen3 does."""

from typing import Any

from guidekit import Family, Source
from guidekit_plugins.families._decoder import BlockDecoder, config_like


class SDAR(BlockDecoder):
    """JetLM/SDAR-1.7B-Chat, its larger siblings and their fine-tunes."""

    name = "sdar"
    usual_block = 4

    @classmethod
    def claims(cls, source: Source) -> bool:
        return source.model_type in ("sdar", "sdar_moe")

    def native_config(self, source: Source) -> Any:
        has_experts = "moe_intermediate_size" in source.config
        return config_like(source, "qwen3_moe" if has_experts else "qwen3")

    def defaults(self, chat: bool) -> dict[str, Any]:
        return {"order": "threshold:above=0.85", "block": self._block, "temperature": 1.0}


def families() -> list[type[Family]]:
    return [SDAR]
