"""A judge whose labels are sums of another's, so that two judges can share their labels."""

import hashlib
from collections.abc import Hashable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from guidekit.models.judges.base import Judge
from guidekit.support.errors import GuidekitError, brief
from guidekit.support.labels import label_names


def are_sums(labels: Sequence[str]) -> bool:
    return bool(labels) and all("=" in label for label in labels)


class MergedJudge(Judge):
    """Each of `sums` reads as `negative=anger+sadness`. A label in none of them counts for none.

    A multi-label judge's probabilities overlap and cannot be added, so a group gets its highest.
    """

    def __init__(self, judge: Judge, sums: Sequence[str]) -> None:
        self._judge, self.name = judge, judge.name
        sides = [text.partition("=") for text in sums]
        self.labels = label_names([name for name, _, _ in sides], "labels")
        self._members = torch.zeros(len(judge.labels), len(sums))
        for column, (_, _, terms) in enumerate(sides):
            self._members[judge.places(terms.split("+"), "labels"), column] = 1
        for label, uses in zip(judge.labels, self._members.sum(1), strict=True):
            if uses > 1:
                raise GuidekitError(f"labels: {brief(label)} is in two sums")
        self.kind, self.files_digest = judge.kind, judge.files_digest
        self.exhaustive = judge.exhaustive and bool(self._members.any(1).all())

    @cached_property
    def digest(self) -> str:
        parts = (self._judge.digest, self.labels, self._members.tolist())
        mark = "" if self.exhaustive else "not scaled up"
        return hashlib.sha256((repr(parts) + mark).encode()).hexdigest()[:16]

    @property
    def source(self) -> Hashable:
        return self._judge.source

    def score(self, texts: Sequence[str]) -> Tensor:
        scores = self._judge.score(texts)
        if self.kind == "multi-label":
            return (scores[:, :, None] * self._members).amax(1)
        return scores @ self._members
