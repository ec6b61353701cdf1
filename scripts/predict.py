"""Predict with a trained run: `python scripts/predict.py --help`. Installed, this is `hierloss-predict`."""

from hierloss.cli.predict import main

if __name__ == "__main__":
    main()
