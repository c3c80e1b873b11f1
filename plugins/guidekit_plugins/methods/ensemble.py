"""An open question of Hobe-Gelting, Classifier free language diffusion, 2022."""

from guidekit import Branch, Guidance, GuidekitError, Prediction, Run, Step, label_key, option


class Ensemble(Guidance):
    """Add another model's guidance, s·(c − u), at the same state.

    Give it once for each further model. After cfg, the whole is u + Σ s·(c − u).
    """

    name = "ensemble"
    processes = ("continuous", "masked", "uniform")
    example = "model=builtin,target=joy"
    model: str = option(..., "one trained with --init, and if continuous, --freeze-embeddings")
    target: str | None = option(None, "its own target, in place of the text's")
    scale: float = option(3.0, "0 is off", by_process={"masked": 1})

    def start(self, run: Run) -> None:
        self.partner = run.load_partner(self.model)
        self.fixed = None if self.target is None else self.partner.condition(self.target)
        own, models = (list(map(label_key, m.labels)) for m in (self.partner, run.model))
        if self.fixed is None and own != models:
            labels = ", ".join(self.partner.labels)
            raise GuidekitError(f"its labels are not the model's; give target=, one of {labels}")
        weights = None if self.fixed is None else self.fixed.tolist()
        run.steer_by(dict(zip(self.partner.labels, weights, strict=True)) if weights else None)

    def branches(self, step: Step) -> dict[str, Branch]:
        if not step.weight * self.scale:
            return {}
        target = step.condition if self.fixed is None else self.fixed
        # With a target of its own, it adds that label's effect alone.
        c = Branch(target, model=self.partner, context=self.fixed is None)
        return {"c": c, "u": Branch(None, model=self.partner)}

    def edit_prediction(
        self, step: Step, prediction: Prediction, predictions: dict[str, Prediction]
    ) -> Prediction | None:
        if not predictions:
            return None
        d = predictions["c"].x0 - predictions["u"].x0
        return prediction.with_x0(prediction.x0 + step.weight * self.scale * d)


def guidance_methods() -> list[type[Guidance]]:
    return [Ensemble]
