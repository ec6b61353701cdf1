"""Train a model: `python scripts/train.py --help`. Installed, this is `hierloss-train`."""

from hierloss.cli.train import main

if __name__ == "__main__":
    main()
