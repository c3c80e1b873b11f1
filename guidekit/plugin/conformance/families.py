"""The checks of families. All but the first need a network of the family."""

import json
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from guidekit.diffusion.masked import MASK
from guidekit.models.hub.source import Source
from guidekit.models.masked import MaskedModel
from guidekit.models.model import Context, Model
from guidekit.models.repository import open_repository
from guidekit.models.weights import CONFIG
from guidekit.plugin.conformance.names import BOTH_SIDES, CLAIMS, INDEPENDENT, Checks
from guidekit.plugin.family import Family
from guidekit.support.errors import GuidekitError, NonFiniteError, plugin_errors

_CAUSAL_CONFIGS: list[dict[str, object]] = [
    {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
    {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
    {"model_type": "llama"},
]


def family_checks(family: Family, model: Model | None) -> Checks:
    def claims() -> str | None:
        for config in _CAUSAL_CONFIGS:
            with tempfile.TemporaryDirectory() as folder, plugin_errors(family.name):
                Path(folder, CONFIG).write_text(json.dumps(config))
                if family.claims(Source(open_repository(folder, "model"))):
                    return f"it claims {config['model_type']}, which is causal"
        return None

    if model is None:
        return {CLAIMS: claims}
    if not isinstance(model, MaskedModel):
        raise GuidekitError(f"a family is checked on a network of its own, not on {model.name}")

    def both_sides() -> str | None:
        same = torch.allclose(
            _first_logits(model, "yes", ["No."]), _first_logits(model, "no", ["No."])
        )
        return "a later word changes nothing, so its attention is causal" if same else None

    def independent() -> str | None:
        longer = ["It rained all day, and the roof leaked."] if model.network.pads else []
        alone, padded = (_first_logits(model, "yes", ["No.", *rest]) for rest in ([], longer))
        same = torch.allclose(alone, padded, atol=2e-3)
        return None if same else "padding changes the logits; pass the mask on, or set pads = False"

    return {CLAIMS: claims, BOTH_SIDES: both_sides, INDEPENDENT: independent}


@torch.no_grad()
def _first_logits(model: MaskedModel, word: str, contexts: list[str]) -> Tensor:
    """The first row's logits at a mask that stands before a word."""
    state = torch.tensor(
        [[MASK, MASK, model.encode(word)[-1]]] * len(contexts), device=model.device
    )
    no_label = torch.zeros(len(contexts), len(model.labels), device=model.device)
    first = state.new_zeros(1)
    logits = model.logits(state, no_label, first, first, [Context(text) for text in contexts])
    if not logits.isfinite().all():
        raise NonFiniteError("the network gave NaN or infinity")
    return logits
