"""What a run gives for each text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    """A generated text. `passes` is its cost by network, and `settings` is what made it.

    `target` is None if nothing steered it toward labels, and `context` if it had none. `source` is
    the text that it is a rewrite of.
    """

    text: str
    target: dict[str, float] | None
    seed: int
    index: int
    passes: dict[str, int] = field(repr=False)
    settings: Mapping[str, Any] = field(repr=False)
    context: str | None = None
    source: str | None = None

    def record(self) -> dict[str, Any]:
        """The sample as a row of JSON Lines."""
        absent = [name for name in ("context", "source") if getattr(self, name) is None]
        return {name: value for name, value in vars(self).items() if name not in absent}
