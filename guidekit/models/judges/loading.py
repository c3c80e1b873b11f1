"""Load a judge of any kind."""

import os
from collections.abc import Sequence

from guidekit.models.judges.base import Judge
from guidekit.models.judges.classifier import ClassifierJudge, output_names
from guidekit.models.judges.entailment import EntailmentJudge, entailment_output
from guidekit.models.judges.function import FunctionJudge, ScoreFunction
from guidekit.models.judges.merged import MergedJudge, are_sums
from guidekit.models.judges.network import load_judge_network
from guidekit.support.errors import GuidekitError
from guidekit.support.files import PathLike
from guidekit.support.labels import label_names

JudgeSource = PathLike | Judge | ScoreFunction
Labels = str | Sequence[str] | None


def load_judge(
    name: JudgeSource = "builtin",
    *,
    labels: Labels = None,
    device: str = "auto",
    precision: str = "auto",
) -> Judge:
    """`builtin`, a folder from `train_judge`, a Hugging Face sequence classifier, or a function.

    `labels` is a list or `a,b,c`. It names a classifier's outputs in order, gives an entailment
    model its classes, or adds outputs up, as in `bad=anger+sadness,good=joy`. A loaded judge is
    given back.
    """
    given = label_names(labels, "labels") if labels else []
    judge = _load(name, given, device, precision)
    if isinstance(name, str | os.PathLike):
        judge.arguments = {"judge": os.fspath(name), "labels": given or None}
    return judge


def _load(name: JudgeSource, labels: list[str], device: str, precision: str) -> Judge:
    if are_sums(labels):
        return MergedJudge(_load(name, [], device, precision), labels)
    if isinstance(name, Judge):
        if labels:
            raise GuidekitError("labels cannot rename a judge that is loaded already")
        return name
    if callable(name):
        return FunctionJudge(name, labels)

    network = load_judge_network(str(name), device, precision)
    if labels and (output := entailment_output(network)) is not None:
        return EntailmentJudge(str(name), labels, network, output)
    return ClassifierJudge(str(name), output_names(str(name), network, labels), network)
