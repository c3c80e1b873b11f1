"""Negation, as in Liu et al., 2206.01714."""

from guidekit import Branch, Guidance, Prediction, Run, Step, option


class Negative(Guidance):
    """Classifier-free guidance that also steers away from a target: u + s·(c − u) − f·w·(n − u)."""

    name = "negative"
    example = "avoid=sadness"
    avoid: str = option(..., "a label, or weights as in anger=0.5/sadness=0.5")
    scale: float = option(3.0, "s, as in cfg")
    strength: float = option(2.0, "w, the push away")

    def start(self, run: Run) -> None:
        self.avoided = run.model.condition(self.avoid)

    def branches(self, step: Step) -> dict[str, Branch]:
        if not step.weight:
            return {}
        return {"c": Branch(step.condition), "u": Branch(None), "n": Branch(self.avoided)}

    def combine(self, step: Step, predictions: dict[str, Prediction]) -> Prediction:
        c, u, n = (predictions[name].x0 for name in "cun")
        x0 = u + step.scale(self.scale) * (c - u) - step.weight * self.strength * (n - u)
        return predictions["c"].with_x0(x0)


def guidance_methods() -> list[type[Guidance]]:
    return [Negative]
