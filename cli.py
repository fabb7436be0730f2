"""Run the command line from a checkout: `python cli.py train --model ... --task ...`."""

from zoo.cli import main

if __name__ == "__main__":
    main()
