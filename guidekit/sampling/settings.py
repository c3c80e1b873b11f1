"""The settings of the sampler itself."""

from typing import Literal

from guidekit.plugin.options import Options, option
from guidekit.support.devices import Precision

MOST_TEXTS = 10_000_000
# A low temperature makes up fewer words, but lets a long text circle around a few.
TEMPERATURES = {"sentence": 0.66, "story": 0.78}


class Settings(Options):
    n: int | None = option(None, "number of texts", low=1, high=MOST_TEXTS)
    unit: Literal["sentence", "story"] | None = option(None, "whose lengths are drawn")
    length: int | None = option(None, "tokens in each text", low=1)
    steps: int = option(32, "denoising steps", low=1, high=2000)
    eta: float = option(1.0, "1 is ancestral sampling, and 0 adds no noise", low=0, high=1)
    temperature: float | None = option(None, "of the network's token prior", low=0.01, high=100)
    seed: int = option(0, "with a text's index, it fixes the text", low=0, high=2**63 - 1)
    batch_size: int | None = option(None, "most texts in a batch", low=1, high=16_384)
    precision: Precision = option("auto", "auto is bf16 on a GPU, and fp32 on a CPU")
    compile: bool = option(False, "compile the denoiser, which pays on long runs")
