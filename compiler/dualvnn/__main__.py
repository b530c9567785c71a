"""The entry point of `python -m dualvnn`."""

from dualvnn.cli.main import main

main()
