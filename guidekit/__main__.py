"""`python -m guidekit` is the command line."""

from guidekit.cli import main

main()
