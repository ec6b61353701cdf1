"""Record the scores of sed_eval on seeded event tables in `scores.json`, which `test_events.py` reads.

sed_eval is not a dependency of the tests. To record the scores again:

    pip install --target /tmp/sed_eval --no-deps sed_eval==0.2.1 dcase_util==0.2.20 six future
    PYTHONPATH=/tmp/sed_eval python tests/results/sed_eval_reference/record_scores.py
"""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

# dcase_util imports these, but the metrics do not use them. setuptools no longer provides pkg_resources.
for module_name in ("pkg_resources", "librosa", "validators", "requests"):
    sys.modules[module_name] = MagicMock()

import sed_eval  # noqa: E402

COLUMNS = ("filename", "onset", "offset", "event_label")
FILENAMES = ("a", "b", "c")
CLASSES = ("common", "rare", "never_estimated", "never_in_reference")


def create_events(generator, count, classes, probabilities):
    onsets = generator.uniform(0, 6, count).round(2)
    offsets = (onsets + generator.uniform(0.1, 3, count)).round(2)
    filenames = generator.choice(FILENAMES, count)
    labels = generator.choice(classes, count, p=probabilities)
    return list(zip(filenames.tolist(), onsets.tolist(), offsets.tolist(), labels.tolist(), strict=True))


def create_case(seed):
    """Return reference events, and estimates that are jittered references or false alarms."""
    generator = np.random.default_rng(seed)
    reference = create_events(generator, 8 + 6 * seed, CLASSES[:3], [0.7, 0.2, 0.1])
    estimated = create_events(generator, seed, [CLASSES[0], CLASSES[3]], [0.5, 0.5])
    for filename, onset, offset, label in reference:
        onset, offset = (np.array([onset, offset]) + generator.normal(0, 0.15, 2)).clip(0).round(2).tolist()
        if onset < offset and label != "never_estimated":
            estimated.append((filename, onset, offset, label))
    return reference, estimated


def compute_scores(reference, estimated):
    # DCASE's settings: a class without estimates scores 0 instead of being left out of the macro average.
    event_metrics = sed_eval.sound_event.EventBasedMetrics(
        list(CLASSES), t_collar=0.2, percentage_of_length=0.2, empty_system_output_handling="zero_score"
    )
    segment_metrics = sed_eval.sound_event.SegmentBasedMetrics(list(CLASSES), time_resolution=1.0)
    segment_metrics.empty_system_output_handling = "zero_score"
    scores = {}
    for name, metrics in {"event": event_metrics, "segment": segment_metrics}.items():
        for filename in FILENAMES:
            tables = [
                [dict(zip(COLUMNS, row, strict=True)) for row in rows if row[0] == filename]
                for rows in (reference, estimated)
            ]
            metrics.evaluate(*tables)
        scores[name] = {
            "micro": metrics.results_overall_metrics()["f_measure"]["f_measure"],
            "macro": metrics.results_class_wise_average_metrics()["f_measure"]["f_measure"],
        }
    return scores


if __name__ == "__main__":
    lines = []
    for seed in range(10):
        reference, estimated = create_case(seed)
        case = {**compute_scores(reference, estimated), "reference": reference, "estimated": estimated}
        lines.append(json.dumps(case, separators=(",", ":")))
    Path(__file__).with_name("scores.json").write_text("[\n" + ",\n".join(lines) + "\n]\n", "utf-8")
