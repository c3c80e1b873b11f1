"""A classifier of noised texts, for one model's embeddings, and its folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from guidekit.diffusion.continuous.noise import alpha_sigma
from guidekit.diffusion.continuous.update import Level
from guidekit.diffusion.prediction import closeness
from guidekit.models.denoiser import Shape
from guidekit.models.folder import find_folder
from guidekit.models.model import Model
from guidekit.models.transformer import Transformer
from guidekit.models.weights import CARD, CONFIG, WEIGHTS, load_into, save_weights
from guidekit.support import files, formats
from guidekit.support.errors import GuidekitError
from guidekit.support.labels import label_index, target_vector


class Classifier(nn.Module):
    """Reads the state, and the words that it may be by their frequencies alone."""

    embeddings: Tensor
    log_frequency: Tensor

    def __init__(self, shape: Shape, model: Model, labels: list[str]) -> None:
        super().__init__()
        self.shape, self.labels, self.fingerprint = shape, labels, model.fingerprint
        vocabulary, dimensions = model.embeddings.shape
        self.register_buffer("embeddings", model.embeddings, persistent=False)
        self.register_buffer("log_frequency", model.network.log_frequency.clone())
        self.words = nn.Parameter(0.3 * torch.randn(vocabulary, shape.width))
        self.guess_in = nn.Linear(dimensions, shape.width, bias=False)
        self.body = Transformer(shape.width, shape.layers, shape.heads, shape.mlp, model.max_length)
        self.head = nn.Linear(shape.width, len(labels))

    def forward(self, x_t: Tensor, ratio: Tensor) -> Tensor:
        """(rows, labels) logits."""
        alpha, sigma = alpha_sigma(ratio[:, None, None])
        with torch.autocast(x_t.device.type, enabled=False):
            likelihood = (
                closeness(x_t / alpha.clamp(min=1e-6), self.embeddings) * (alpha / sigma) ** 2
            )
        guess = (likelihood + self.log_frequency).softmax(-1)
        table = self.words + self.guess_in(self.embeddings / self.embeddings.std())
        return self.head(self.body(guess @ table, ratio).mean(1))

    def log_probabilities(self, x_t: Tensor, level: Level) -> Tensor:
        """(rows, labels) log p(label | x_t)."""
        return self(x_t, x_t.new_full((len(x_t),), level.ratio)).log_softmax(-1)

    def places(self, labels: Iterable[str], where: str) -> list[int]:
        """The column of the output for each label, matched by name."""
        return [label_index(name, self.labels, f"{where}, for the classifier") for name in labels]

    def condition(self, target: str | Mapping[str, float]) -> Tensor:
        """The (labels,) vector of a label, or of weights by name."""
        vector = target_vector(target, self.labels, "the target")
        return torch.tensor(vector, device=self.embeddings.device)


def save_classifier(folder: Path, network: Classifier, card: str) -> None:
    save_weights(folder, network.state_dict())
    files.write_text(folder / CARD, card)
    header = {
        "labels": network.labels,
        "architecture": network.shape.values(),
        "embeddings": network.fingerprint,
    }
    formats.write_header(folder / CONFIG, "classifier", header)


def load_classifier(name: files.PathLike, model: Model) -> Classifier:
    """`builtin`, a folder from `train_classifier`, or a hub id, on the model's device."""
    folder = find_folder(str(name), "classifier", (CONFIG, WEIGHTS))
    header = formats.read_header(folder / CONFIG, "classifier")
    with formats.parsing(folder / CONFIG):
        if header["embeddings"] != model.fingerprint:
            raise GuidekitError(
                f"the classifier {name} was trained on other embeddings than those of "
                f"{model.name}; make one with guidekit train-classifier, and give it as path=DIR"
            )
        shape = Shape.create(header["architecture"], str(folder / CONFIG))
        network = Classifier(shape, model, [label.strip() for label in header["labels"]])
    load_into(network, folder)
    return network.to(model.device).eval().requires_grad_(False)
