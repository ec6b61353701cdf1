"""Score a trained run: `python scripts/evaluate.py --help`. Installed, this is `hierloss-evaluate`."""

from hierloss.cli.evaluate import main

if __name__ == "__main__":
    main()
