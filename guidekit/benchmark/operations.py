"""The count of operations: two for each multiply-add of the denoiser's matrix products.

Softmaxes, norms, the optimiser, and products that are made once a row are left out.
"""

from guidekit.models.continuous.denoiser import Architecture


def forward(shape: Architecture, vocabulary: int, length: float, branches: int = 1) -> float:
    """For one token, from the state to each x0. The branches share what reads the state."""
    ends = _ends(shape, vocabulary)
    own = ends.pop("head") + ends.pop("mean", 0)
    return branches * (_trunk(shape, length) + own) + sum(ends.values())


def training(
    shape: Architecture, vocabulary: int, length: float, self_conditioning: float, frozen: bool
) -> float:
    """For one token. Each gradient of a product costs as much as the product."""
    ends, learned = _ends(shape, vocabulary), not frozen
    if shape.predicts == "x0":
        passes = 3 * ends["head"] + (2 + learned) * 2 * shape.embedding * vocabulary
    else:
        passes = (
            ends["guess"]
            + 2 * ends["read"]
            + 3 * ends["head"]
            + (1 + 2 * learned) * ends["likelihood"]
        )
    shared = ends.get("guess", 0) + ends.get("read", 0)  # a first pass does not read the state anew
    first_pass = forward(shape, vocabulary, length) - shared
    return 3 * _trunk(shape, length) + passes + self_conditioning * first_pass


def _trunk(shape: Architecture, length: float) -> float:
    block = (4 + 2 * shape.mlp) * shape.width**2 + 2 * length * shape.width
    return 2 * (shape.layers * block + 2 * shape.embedding * shape.width)


def _ends(shape: Architecture, vocabulary: int) -> dict[str, int]:
    if shape.predicts == "x0":
        return {"head": 2 * shape.width * shape.embedding}
    narrow, wide = 2 * vocabulary * shape.embedding, 2 * vocabulary * shape.width
    return {"guess": narrow, "read": wide, "head": wide, "likelihood": narrow, "mean": narrow}
