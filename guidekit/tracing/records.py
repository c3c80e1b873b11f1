"""What a trace holds. It is plain data, with no tensors."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# A guess is a continuous model's token that may still change. `end` is all that follows the text.
Kind = Literal["given", "mask", "guess", "written", "end"]
GUIDED = "guided"  # stands among the branches' names for the prediction that the step used


class Choice(NamedTuple):
    """A token that a branch favours. A prediction with no logits gives no probability."""

    name: str
    probability: float | None


@dataclass(frozen=True, slots=True)
class Token:
    """One place of a text, after one step.

    `text` is what it adds to the text, and `name` is the token by itself. They differ where a
    character takes several tokens. `push` is what guidance has added to its log-probability.
    `instead_of` names what a masked step had drawn here, if a method then wrote this token.
    `choices` and its own `probabilities` are by branch, as of the step `predicted_at`.
    """

    text: str
    name: str
    kind: Kind
    push: float = 0.0
    instead_of: str | None = None
    predicted_at: int | None = None
    choices: dict[str, list[Choice]] = field(default_factory=dict, repr=False)
    probabilities: dict[str, float] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Frame:
    """A text after the step with this index. `weight` is the schedule's, and `slot` its row."""

    step: int
    weight: float
    slot: int
    tokens: list[Token] = field(repr=False)

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens if token.kind != "end").strip()


@dataclass(frozen=True)
class TracedText:
    """One way from noise to a text. `attempt` counts from 0 the ways that share an `index`."""

    index: int
    attempt: int
    target: dict[str, float] | None
    context: str | None
    steps: int
    frames: list[Frame] = field(repr=False)

    @property
    def text(self) -> str:
        return self.frames[-1].text

    @property
    def finished(self) -> bool:
        return self.frames[-1].step == self.steps - 1

    @property
    def size(self) -> int:
        """The tokens in all its frames."""
        return len(self.frames) * len(self.frames[0].tokens)


@dataclass(frozen=True)
class About:
    """The run that was traced. `roles` says of each known branch what it sees of the condition."""

    model: str
    process: str
    methods: list[str]
    seed: int
    slots: int
    limit: int
    has_condition: bool
    roles: dict[str, str]
