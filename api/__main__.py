"""`python -m tilewright`."""

from .cli.main import main

main()
