from guidekit import Branch, Guidance


class Fresh(Guidance):
    """Lower each token's logit by its probability at the text's other places."""

    name = "fresh"
    scale: float = 3.0

    def branches(self, step):
        return {"c": Branch(step.condition)} if step.weight else {}

    def edit_prediction(self, step, prediction, predictions):
        if not predictions:
            return None
        c = predictions["c"]
        p = c.logits.softmax(-1)
        edited = c.with_logits(c.logits - step.weight * self.scale * (p.sum(1, keepdim=True) - p))
        return prediction.with_x0(prediction.x0 + edited.x0 - c.x0)


def guidance_methods():
    return [Fresh]
