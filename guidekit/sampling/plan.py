"""What is settled before a text is denoised: its target, context, length and given tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np

from guidekit.hooks.noise import key
from guidekit.hooks.run import Run
from guidekit.sampling.requests import Requests
from guidekit.sampling.sampler import Sampler
from guidekit.support.errors import GuidekitError

_CHECKED_FIRST = 1000  # plans that are enough to meet the shortest text and the longest


@dataclass(frozen=True)
class Plan:
    """`tokens` are negative where free. `target` is empty if there are no labels.

    `typed` has the text of each run of given tokens. Plans of one text differ in their noise if
    they differ in `variant`.
    """

    index: int
    target: list[float]
    tokens: list[int]
    context: str = ""
    typed: Sequence[str] = ()
    variant: int = 0

    @property
    def name(self) -> tuple[int, int]:
        return self.index, self.variant


def plans(sampler: Sampler, requests: Requests) -> Iterator[Plan]:
    """Each text's plan. One that cannot be written, as for lack of room, is refused at once."""
    run = sampler.run
    choices_for = cache(lambda label: requests.labels.vectors_for(label, run.unit))

    def plan(index: int) -> Plan:
        target = requests.target(index)
        if isinstance(target, str):
            choices = choices_for(target)
            target = choices[plan_rng(run, index, "target").integers(len(choices))]

        rng = plan_rng(run, index, "tokens")
        tokens = run.layout(rng) if run.layout else [-1] * run.draw_length(rng)

        location, context = requests.context(index)
        try:
            sampler.shape(tokens, context)
        except GuidekitError as error:
            raise GuidekitError(f"{location}: {error}" if location else str(error)) from None
        return Plan(index, list(target), tokens, context, run.typed)

    for index in islice(range(requests.count), max(len(requests.contexts), _CHECKED_FIRST)):
        plan(index)
    return map(plan, range(requests.count))


def plan_rng(run: Run, index: int, use: str) -> np.random.Generator:
    return np.random.default_rng(key(run.settings.seed, index, use) % 2**64)
