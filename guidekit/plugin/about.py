"""How a metric's measure is shown."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class About:
    """A `headline` measure is in the main table, as is any that has no `About`.

    `role` puts it into the figures: a loss is plotted against the scale, and the first loss
    against the first measures of fluency, of variety and of similarity.
    """

    title: str
    meaning: str = ""
    headline: bool = True
    role: Literal["loss", "fluency", "variety", "similarity"] | None = None
