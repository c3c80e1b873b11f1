"""The checks of families. All but the first need a network of the family."""

import json
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from guidekit.conformance.names import BOTH_SIDES, CLAIMS, INDEPENDENT, Checks
from guidekit.models.codec import MASK, Context
from guidekit.models.decoder import Decoding, Query
from guidekit.models.hub.family import Family
from guidekit.models.hub.source import Source
from guidekit.models.level import Level
from guidekit.models.model import Model
from guidekit.models.storage.repository import open_repository
from guidekit.models.storage.weights import CONFIG
from guidekit.support.errors import GuidekitError, NonFiniteError, plugin_errors

_CAUSAL_CONFIGS: list[dict[str, object]] = [
    {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
    {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
    {"model_type": "llama"},
]
_MASKED_CONFIG: dict[str, object] = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}


def family_checks(family: Family, model: Model | None) -> Checks:
    def claims() -> str | None:
        for config in [_MASKED_CONFIG] if family.attention == "causal" else _CAUSAL_CONFIGS:
            with tempfile.TemporaryDirectory() as folder, plugin_errors(family.name):
                Path(folder, CONFIG).write_text(json.dumps(config))
                if family.claims(Source(open_repository(folder, "model"))):
                    return f"it claims {config['model_type']}, which is not {family.attention}"
        return None

    if model is None:
        return {CLAIMS: claims}
    if model.family is None:
        raise GuidekitError(f"a family is checked on a network of its own, not on {model.name}")

    def both_sides() -> str | None:
        same = torch.allclose(
            _first_logits(model, "yes", ["No."]), _first_logits(model, "no", ["No."])
        )
        return "a later word changes nothing, so its attention is causal" if same else None

    def independent() -> str | None:
        longer = ["It rained all day, and the roof leaked."] if model.pads else []
        alone, padded = (_first_logits(model, "yes", ["No.", *rest]) for rest in ([], longer))
        same = torch.allclose(alone, padded, atol=2e-3)
        return None if same else "padding changes the logits; pass the mask on, or set pads = False"

    sight = {} if model.attention == "causal" else {BOTH_SIDES: both_sides}
    return {CLAIMS: claims, **sight, INDEPENDENT: independent}


@torch.no_grad()
def _first_logits(model: Model, word: str, contexts: list[str]) -> Tensor:
    """The first row's log-probabilities at a place that stands before a word, in its block."""
    unknown = MASK if model.reads_masks else model.codec.any_word
    rows = [[unknown, unknown, model.encode(word)[-1]]] * len(contexts)
    state = torch.tensor(rows, device=model.device)
    query = Query(
        state=state,
        level=Level(0, 1),
        label=None,
        contexts=[Context(text) for text in contexts],
        places=torch.full_like(state[:, :1], 1),
        counts=[1] * len(contexts),
    )
    block = 1 if model.attention == "causal" else state.shape[1]
    (prediction,) = model.decoder(Decoding(block=block)).predict([query])
    if not prediction.x0.isfinite().all():
        raise NonFiniteError("the network gave NaN or infinity")
    return prediction.x0[0]
