"""The model folder: config.json, model.safetensors, tokenizer.json and README.md."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from guidekit.models.denoiser import Architecture, Denoiser
from guidekit.models.model import Model
from guidekit.models.statistics import read_statistics
from guidekit.models.weights import ASSETS, CARD, CONFIG, WEIGHTS, load_into, save_weights
from guidekit.support import files, formats
from guidekit.support.devices import pick_device
from guidekit.support.errors import GuidekitError, reason

TOKENIZER = "tokenizer.json"


def save_model(
    folder: Path,
    network: Denoiser,
    tokenizer: Tokenizer,
    labels: list[str],
    statistics: Mapping[str, Any],
    self_conditioned: bool,
    card: str,
) -> None:
    save_weights(folder, network.state_dict())
    files.write_text(folder / TOKENIZER, tokenizer.to_str())
    files.write_text(folder / CARD, card)
    header = {
        "labels": labels,
        "architecture": network.shape.values(),
        "max_length": network.max_length,
        "self_conditioned": self_conditioned,
        "statistics": statistics,
    }
    formats.write_header(folder / CONFIG, "model", header)


def load_model(name: files.PathLike = "builtin", *, device: str = "auto") -> Model:
    """The bundled model, a model folder, or a hub id. Nothing in it is unpickled or run."""
    place = pick_device(device)
    folder = find_folder(str(name), "model", (CONFIG, WEIGHTS, TOKENIZER))
    header = formats.read_header(folder / CONFIG, "model")
    tokenizer = read_tokenizer(folder)
    with formats.parsing(folder / CONFIG):
        shape = Architecture.create(header["architecture"], str(folder / CONFIG))
        labels, max_length = [label.strip() for label in header["labels"]], header["max_length"]
        statistics = read_statistics(header["statistics"], labels, max_length)
        network = Denoiser(shape, tokenizer.get_vocab_size(), len(labels), max_length)
        self_conditioned = bool(header["self_conditioned"])
    load_into(network, folder)
    return Model(str(name), network.to(place), tokenizer, labels, statistics, self_conditioned)


def read_tokenizer(folder: Path) -> Tokenizer:
    with formats.parsing(folder / TOKENIZER):
        return Tokenizer.from_str((folder / TOKENIZER).read_text(encoding="utf-8-sig"))


def find_folder(name: str, kind: str, needed: tuple[str, ...]) -> Path:
    """The complete folder that a name stands for."""
    folder = ASSETS / kind if name == "builtin" else Path(name).expanduser()
    holds = f"a {kind} folder holds {', '.join(needed)}"
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not folder.parent.exists():
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(name, allow_patterns=list(needed)))
        except Exception as error:  # the hub and the network have their own kinds
            raise GuidekitError(
                f"{name} is no folder ({holds}), and the hub did not give it: {reason(error)}"
            ) from None
    if not folder.is_dir():
        raise GuidekitError(f"{name} is {'a file' if folder.exists() else 'not there'}; {holds}")
    if missing := [file for file in needed if not (folder / file).is_file()]:
        raise GuidekitError(f"{name} has no {missing[0]}; {holds}")
    return folder
