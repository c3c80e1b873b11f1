"""Run several groups side by side, so that they share each call of the network."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from guidekit.models.cost import charged_to
from guidekit.sampling.decoders import Decoders
from guidekit.sampling.group import Group
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import Plan
from guidekit.sampling.sampler import Sampler


class Written(NamedTuple):
    tokens: list[int]
    passes: Counter[str]
    flops: int


@torch.no_grad()
def run_batch(sampler: Sampler, plans: Sequence[Plan]) -> list[Written]:
    """What was written for each plan."""
    decoders = Decoders(sampler.run)
    groups = [Group(sampler, alike, decoders) for alike in _grouped(sampler, plans)]
    loops = {group: denoise(group) for group in groups}
    answers: dict[Group, Any] = dict.fromkeys(groups)
    written: dict[tuple[int, int], Written] = {}

    while answers:
        requests = {}
        for group in list(answers):
            try:
                with charged_to(group.meter.charge):
                    requests[group] = loops[group].send(answers.pop(group))
            except StopIteration as finished:
                rows = map(Written, finished.value.tolist(), group.meter.passes, group.meter.flops)
                written.update(zip((plan.name for plan in group.plans), rows, strict=True))
        made = iter(decoders.predict([request for own in requests.values() for request in own]))
        answers = {group: list(islice(made, len(own))) for group, own in requests.items()}
    return [written[plan.name] for plan in plans]


def _grouped(sampler: Sampler, plans: Sequence[Plan]) -> list[list[Plan]]:
    if not sampler.process.texts_keep_pace:
        return [[plan] for plan in plans]
    by_shape: dict[Hashable, list[Plan]] = defaultdict(list)
    for plan in plans:
        by_shape[sampler.shape(plan.tokens, plan.context)].append(plan)
    return list(by_shape.values())
