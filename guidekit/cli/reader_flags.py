"""The flags of every command that reads a table."""

import click

from guidekit.cli.flags import together

reader = together(
    click.option("--text-column", metavar="NAME|NUMBER", help="The text's column, counted from 1."),
    click.option(
        "--label-column",
        metavar="NAME|NUMBER",
        multiple=True,
        help="The column of the labels. Repeat it for a column of weights for each label.",
    ),
    click.option("--label-names", metavar="FILE|a,b,c", help="Names of the classes 0, 1, 2, ..."),
    click.option("--no-header", is_flag=True, default=None, help="The first row is data."),
    click.option("--encoding", metavar="NAME", help="UTF-8 unless given."),
    click.option("--subset", metavar="NAME", help="A data set's config, or a workbook's sheet."),
    click.option("--split", metavar="NAME", help="A data set's split; train unless given."),
)
