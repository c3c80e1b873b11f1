import click

import guidekit


@click.command("new-plugin")
@click.argument("name")
def command(name: str) -> None:
    """Write an installable package with a working method, in the folder NAME."""
    folder = guidekit.new_plugin(name)
    click.echo(
        f"Wrote {folder}. Next:\n  pip install -e ./{folder}\n  guidekit check-plugin {name}"
    )
