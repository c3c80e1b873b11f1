"""Load the noisy classifier that goes with a model."""

from functools import partial

from guidekit.models.classifiers.base import Classifier
from guidekit.models.classifiers.continuous import ContinuousClassifier
from guidekit.models.classifiers.masked import MaskedClassifier
from guidekit.models.model import Model
from guidekit.models.storage.folder import read_labels
from guidekit.models.storage.repository import open_repository
from guidekit.models.storage.weights import CONFIG, WEIGHTS, load_network
from guidekit.support import files, formats
from guidekit.support.errors import GuidekitError

CLASSIFIERS: dict[str, type[Classifier]] = {
    "continuous": ContinuousClassifier,
    "masked": MaskedClassifier,
}


def classifier_class(model: Model) -> type[Classifier]:
    if model.process not in CLASSIFIERS:
        raise GuidekitError(
            f"{model.name} is a {model.process} model, for which guidekit has no noisy classifier; "
            "steer it with --judge"
        )
    return CLASSIFIERS[model.process]


def load_classifier(name: files.PathLike, model: Model) -> Classifier:
    """`builtin`, a folder from `train_classifier`, or a hub id, on the model's device."""
    cls = classifier_class(model)
    repository = open_repository(str(name), cls.kind)
    folder, header = repository.require(WEIGHTS), repository.config
    if header.get("embeddings", model.fingerprint) != model.fingerprint:
        raise GuidekitError(
            f"the classifier {name} was trained on other embeddings than those of "
            f"{model.name}; make one with guidekit train-classifier, and give it as path=DIR"
        )
    formats.check_header(header, cls.kind, folder / CONFIG)
    with formats.parsing(folder / CONFIG):
        shape = cls.shape_class.create(header["architecture"], str(folder / CONFIG))
        network = load_network(partial(cls, shape, model, read_labels(header)), folder)
    return network.to(model.device).eval().requires_grad_(False)
