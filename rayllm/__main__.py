"""`python -m rayllm` is the `rayllm` command."""

from rayllm.cli import main

main()
