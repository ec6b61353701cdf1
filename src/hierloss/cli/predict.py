"""`hierloss-predict`: write a trained run's predictions for new files as tables."""

import hydra
from omegaconf import DictConfig

from hierloss.cli.inference import (
    drop_null_options,
    get_inference_arguments,
    open_run,
    resolve_output_directory,
    run_command,
)
from hierloss.errors import InputError
from hierloss.results.table_export import write_table


def main() -> None:
    """Run the command line in `sys.argv`."""
    run_command(write_predictions)


@hydra.main(config_path="pkg://hierloss.configs", config_name="predict", version_base="1.3")
def write_predictions(composed: DictConfig) -> None:
    with open_run(composed, ["totals", "interval", "format"]) as (run, config):
        if config["format"] not in ("csv", "parquet"):
            raise InputError(f"format cannot be {config['format']!r}. Choose from 'csv', 'parquet'.")
        totals = drop_null_options(config["totals"]) or None
        tables = run.predict(**get_inference_arguments(config), totals=totals, interval=config["interval"])
        tables_by_filename = {
            "events.tsv" if name == "events" and "onset" in table else f"{name}.{config['format']}": table
            for name, table in tables.items()
        }
        directory = resolve_output_directory(
            config["output"], run.directory / "predictions", tables_by_filename
        )
        for filename, table in tables_by_filename.items():
            write_table(directory / filename, table)
            print(directory / filename)


if __name__ == "__main__":
    main()
