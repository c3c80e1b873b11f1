"""How a metric's measure is shown."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class About:
    """A `headline` measure is in the main table, as is any that has no `About`.

    `role` puts it into the figures: a loss is plotted against the scale, and the first loss
    against the first measures of fluency, of variety and of similarity. The first measure of
    control and the first loss are plotted against compute. `better` lets `--by` choose by it.
    """

    title: str
    meaning: str = ""
    headline: bool = True
    role: Literal["loss", "control", "fluency", "variety", "similarity"] | None = None
    better: Literal["lower", "higher"] | None = None  # its role's usual way, unless given
