"""Question 6: can two models, or two classifiers, steer one state? Give question 5's output."""

from common import arguments, rounded

import guidekit

args = arguments(__doc__, "fine_tune", steps=300)
tuned, classifier = args.fine_tune / "tuned", args.output / "classifier"
guidekit.train_classifier(args.fine_tune / "corpus", classifier, steps=args.steps, resume=True)

# Each text is asked for sadness, and the second steerer for curiosity.
methods = {
    "one model": ["cfg"],
    "two models": ["cfg", {"name": "ensemble", "model": tuned, "target": "curiosity"}],
    "one classifier": ["classifier"],
    "two classifiers": [
        "classifier",
        {"name": "classifier", "path": classifier, "target": "curiosity"},
    ],
}
for name, guidance in methods.items():
    texts = [sample.text for sample in guidekit.sample("sadness", guidance=guidance, n=args.n)]
    print(name)
    for target, judge in [("sadness", args.judge), ("curiosity", args.fine_tune / "judge")]:
        rows = [{"text": text, "target": target} for text in texts]
        result = guidekit.evaluate(rows, judge=judge, metrics=args.metric)
        shown = ["accuracy"] + ["perplexity", "distinct_2"] * (target == "curiosity")
        for measure in shown:
            low, high = result["intervals"][measure]
            found = rounded({"value": result[measure], "low": low, "high": high})
            title = f"{target} on top" if measure == "accuracy" else measure
            print("    {}: {value} ({low} to {high})".format(title, **found))
