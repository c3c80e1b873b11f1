"""Sampling from Python: python examples/sample.py"""

import guidekit

for sample in guidekit.sample("joy", guidance="cfg", schedule="stepped", n=3):
    print(sample.text)

model = guidekit.load_model()  # load once, for several calls
mixed = {"sadness": 0.7, "anger": 0.3}
for sample in guidekit.sample(mixed, model=model, template="Zoë ___ because of the ___.", n=3):
    print(sample.text)
