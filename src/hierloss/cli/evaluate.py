"""`hierloss-evaluate`: score a trained run on labelled files, and write `metrics.json`."""

import hydra
from omegaconf import DictConfig

from hierloss.cli.inference import (
    check_output_files,
    get_inference_arguments,
    open_run,
    resolve_output_directory,
    run_command,
)
from hierloss.cli.printing import print_scores
from hierloss.training.run_directory import RunFile, write_metrics


def main() -> None:
    """Run the command line in `sys.argv`."""
    run_command(write_evaluation)


@hydra.main(config_path="pkg://hierloss.configs", config_name="evaluate", version_base="1.3")
def write_evaluation(composed: DictConfig) -> None:
    with open_run(composed) as (run, config):
        check_output_files(config["output"], [RunFile.METRICS])  # Fail before the model runs.
        metrics = run.evaluate(**get_inference_arguments(config))
        directory = resolve_output_directory(
            config["output"], run.directory / "evaluation", [RunFile.METRICS]
        )
        write_metrics(directory, metrics)
        print_scores([metrics])
        print(directory / RunFile.METRICS)


if __name__ == "__main__":
    main()
