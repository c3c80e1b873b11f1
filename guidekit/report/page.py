"""The report of a comparison: one HTML file that needs no network and runs no script."""

from base64 import b64encode
from html import escape
from pathlib import Path
from typing import Any

from guidekit.evaluation.cells import Cell
from guidekit.report import tables
from guidekit.report.figures import Picture

_TARGETS_SHOWN = 12
_GLOSSARY = {
    "mse": "Mean squared difference between the target and the judge's scores. Lower is better.",
    "cross_entropy": "−Σ target·log score. Lower is better; a soft target keeps it above 0.",
    "accuracy": "Share of texts whose highest score is for the target's highest label.",
    "perplexity": "Of a pretrained language model. Lower is more fluent, or more repetitive.",
    "perplexity_words": "The same, with punctuation removed.",
    "distinct_2": "Unique pairs of neighbouring words, over all pairs. Higher is more varied.",
    "repeated": "Share of words that came earlier in the same text.",
    "doubled": "Share of texts with the same word twice in a row.",
    "words": "Mean length.",
    "drift_x0": "Distance from the guided prediction to the nearest embedding, over all steps.",
    "drift_state": "The same for the noised state.",
}


def report(results: dict[str, Any], cells: list[Cell], figures: list[Picture]) -> str:
    about, main = results["settings"], tables.headline_names(results)
    others = [name for name in tables.measure_names(results) if name not in main]
    style = (Path(__file__).parent / "report.css").read_text(encoding="utf-8")
    summary = (
        f"Each row is {about['n']} texts of the unit {about['unit']} from the model "
        f"{about['model']}, on the same targets and the same noise (seed {about['seed']}). "
        f"Judge: {about['judge']}. Small figures and error bars are 95% bootstrap intervals."
    )
    empty = [f"{c['name']} gave {c['empty']} empty texts" for c in results["cells"] if c["empty"]]
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Guidance methods compared</title><style>{style}</style></head><body>",
        f"<h1>Guidance methods compared</h1><p>{escape(summary)}</p>",
        *(f'<p class="note">{escape(note)}.</p>' for note in about["notes"] + empty),
        _table(tables.cell_rows(results, main)),
        _folded("More measures", _table(tables.cell_rows(results, others))),
        _folded("What the measures mean", _glossary(main + others)),
        *map(_figure, figures[:1]),
        "<h2>Paired differences</h2><p>One is measurable where its interval leaves out 0. ",
        "All pairs are in differences.csv.</p>",
        _table(tables.difference_rows(results, main)),
        *map(_figure, figures[1:]),
        "<h2>Texts side by side</h2><p>The first targets, not a selection.</p>",
        *_side_by_side([cell for cell in cells if cell.file]),
        "</body></html>",
    ]
    return "\n".join(parts)


def _folded(summary: str, body: str, shown: bool = False) -> str:
    return f"<details{' open' * shown}><summary>{summary}</summary>{body}</details>"


def _table(rows: tables.Rows) -> str:
    def cell(tag: str, text: str) -> str:
        value, _, small = text.partition("\n")
        return f"<{tag}>{escape(value)}<small>{escape(small)}</small></{tag}>"

    head = "".join(cell("th", text) for text in rows[0])
    body = "".join(f"<tr>{''.join(cell('td', text) for text in row)}</tr>" for row in rows[1:])
    return f'<div class="wide"><table class="numbers"><tr>{head}</tr>{body}</table></div>'


def _glossary(names: list[str]) -> str:
    known = [name for name in names if name in _GLOSSARY]
    return (
        f"<dl>{''.join(f'<dt>{tables.TITLES[n]}</dt><dd>{_GLOSSARY[n]}</dd>' for n in known)}</dl>"
    )


def _figure(figure: Picture) -> str:
    source = "data:image/svg+xml;base64," + b64encode(figure.svg.encode()).decode()
    return (
        f"<h2>{figure.title}</h2><figure><figcaption>{figure.caption}</figcaption>"
        f'<div class="wide"><img alt="{figure.title}" src="{source}"></div></figure>'
    )


def _side_by_side(cells: list[Cell]) -> list[str]:
    first, blocks = cells[0].judged, []

    def top(vector: Any, most: int) -> str:
        places = [place for place in (-vector).argsort()[:most] if vector[place] >= 0.05]
        return escape(", ".join(f"{first.labels[place]} {vector[place]:.2f}" for place in places))

    for row, target in enumerate(first.targets[:_TARGETS_SHOWN]):
        lines = "".join(
            f"<tr><td>{escape(cell.name)}</td><td>{escape(cell.judged.texts[row])}</td>"
            f"<td>{top(cell.judged.scores[row], 2)}</td></tr>"
            for cell in cells
        )
        head = "<tr><th>Method @ scale</th><th>Text</th><th>Judged</th></tr>"
        table = f'<table class="texts">{head}{lines}</table>'
        blocks.append(_folded(f"Target {row + 1}: {top(target, 4)}", table, row < 3))
    return blocks
