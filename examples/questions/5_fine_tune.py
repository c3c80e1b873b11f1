"""Question 5: can a model be fine-tuned for new labels? Against as many steps from scratch."""

import shlex

from common import NEW_LABELS, arguments, compare, goemotions

import guidekit

args = arguments(__doc__, "goemotions", steps=300)
data = goemotions(args.goemotions, args.output / "new.jsonl", NEW_LABELS)
corpus, tuned, fresh, judge = (args.output / name for name in ("corpus", "tuned", "fresh", "judge"))
if not corpus.exists():
    guidekit.prepare(data, corpus, model="builtin")
run = {"steps": args.steps, "resume": True}
guidekit.train(corpus, tuned, init="builtin", freeze_embeddings=True, **run)
alike = {"layers": guidekit.load_model().layers}
config = {"model": alike, "training": {"accumulate": 1, "decay": 0.5}}
guidekit.train(corpus, fresh, config=config, **run)
guidekit.train_judge(data, judge, **run)
methods = {
    folder.name: f"cfg --scale 2 --model {shlex.quote(str(folder))}" for folder in (fresh, tuned)
}
compare(args, methods, model=tuned, judge=judge)
