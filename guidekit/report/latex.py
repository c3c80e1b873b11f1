"""The tables of a comparison, as LaTeX."""

import re
from textwrap import wrap
from typing import Any

import jinja2

from guidekit.report import tables, wording
from guidekit.support.terminal import printable

SEEDS_TABLE = "seeds.tex"
_NAME_WIDTH = 32
_SPELT = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    # At the start of a row, these would be read as arguments of the row before.
    | {character: "{" + character + "}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        "−": "$-$",
    }
)
_LIGATURE = re.compile(r"(?<=-)(?=-)|(?<=,)(?=,)")


def escape(text: object) -> str:
    """Text that LaTeX prints as it is, with the two hyphens of a flag kept apart."""
    return _LIGATURE.sub(r"\\/", printable(str(text)).translate(_SPELT))


def render_tables(results: dict[str, Any]) -> dict[str, str]:
    """Each table, by the name of its file."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("guidekit.report"),
        finalize=escape,  # every value, as autoescape does for HTML
        variable_start_string="<<",
        variable_end_string=">>",
        block_start_string="<%",
        block_end_string="%>",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["lines"] = lambda name: wrap(name, _NAME_WIDTH, break_on_hyphens=False)
    render = environment.get_template("table.tex").render

    names, model = tables.headline_names(results), results["settings"]["model"]
    size, warnings = wording.sample_size(results), wording.warnings(results)
    mark = wording.mark(results, tables.reference(results))
    rendered = {
        "table.tex": render(
            rows=tables.cell_rows(results, names),
            caption=[f"Guidance methods on the model {model}:", size, mark, *warnings],
            label="methods",
        ),
        "differences.tex": render(
            rows=tables.difference_rows(results, names),
            caption=["Paired differences:", size, wording.mark(results), *warnings],
            label="differences",
        ),
    }
    if spreads := tables.seed_rows(results, names):
        caption = ["The standard deviation between seeds, with the lowest and the highest value."]
        rendered[SEEDS_TABLE] = render(rows=spreads, caption=caption, label="seeds")
    return rendered
