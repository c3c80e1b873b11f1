"""An open question of Hobe-Gelting, Classifier free language diffusion, 2022."""

from guidekit import Branch, Guidance, GuidekitError, Prediction, Run, Step, option


class Ensemble(Guidance):
    """Add another model's guidance, s·(c − u), at the same state.

    Give it once for each further model. After cfg, the whole is u + Σ s·(c − u).
    """

    name = "ensemble"
    example = "model=builtin,target=joy"
    model: str = option(..., "a model trained with --init and --freeze-embeddings")
    target: str | None = option(None, "its own target, in place of the text's")
    scale: float = option(3.0, "0 is off")

    def start(self, run: Run) -> None:
        self.partner = run.load_partner(self.model)
        self.fixed = None if self.target is None else self.partner.condition(self.target)
        ours, theirs = ([x.casefold() for x in y.labels] for y in (self.partner, run.model))
        if self.fixed is None and ours != theirs:
            labels = ", ".join(self.partner.labels)
            raise GuidekitError(f"its labels are not the model's; give target=, one of {labels}")

    def branches(self, step: Step) -> dict[str, Branch]:
        if not step.weight * self.scale:
            return {}
        target = step.condition if self.fixed is None else self.fixed
        return {"c": Branch(target, model=self.partner), "u": Branch(None, model=self.partner)}

    def edit_prediction(
        self, step: Step, prediction: Prediction, predictions: dict[str, Prediction]
    ) -> Prediction | None:
        if not predictions:
            return None
        d = predictions["c"].x0 - predictions["u"].x0
        return prediction.with_x0(prediction.x0 + step.weight * self.scale * d)


def guidance_methods() -> list[type[Guidance]]:
    return [Ensemble]
