"""Models with random weights, which take as long as trained ones and need no download."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from guidekit.models.continuous.denoiser import Denoiser
from guidekit.models.continuous.model import ContinuousModel
from guidekit.models.model import Model
from guidekit.models.storage.quiet import quiet_transformers
from guidekit.training.presets import Recipe

_MARKERS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_JSON_WORDS = [*'{}:,"7', '"name"', '"age"', '"mood"', '"sad"']  # for the schema that is timed


def continuous_model(recipe: Recipe, bundled: Model) -> ContinuousModel:
    """A model of a preset's size, with the bundled one's labels and lengths."""
    labels = bundled.labels
    network = Denoiser(recipe.model, recipe.data.vocabulary, len(labels), recipe.data.max_length)
    network.table.requires_grad_(not recipe.training.freeze_embeddings)
    return ContinuousModel("bench", network, bundled.tokenizer, labels, bundled.statistics, True)


def write_modernbert(folder: Path) -> None:
    """A Hugging Face folder. The defaults of `transformers` are ModernBERT-base's sizes."""
    import transformers

    config = transformers.ModernBertConfig()
    with quiet_transformers():
        transformers.ModernBertForMaskedLM(config).to(torch.bfloat16).save_pretrained(folder)
    roles = {f"{role}_token": marker for role, marker in _MARKERS.items()}
    words = _numbered_words(config.vocab_size)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(folder)


def _numbered_words(size: int) -> Tokenizer:
    """It reads every real word as one unknown token."""
    words = ["word", *_MARKERS.values(), *_JSON_WORDS]
    words += [f"word{number}" for number in range(size - len(words))]
    ids = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(ids, _MARKERS["unk"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [(marker, ids[marker]) for marker in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    return tokenizer
