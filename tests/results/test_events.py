import itertools
import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

import hierloss as hl
from hierloss.results.events import Detector, evaluate_events, event_f1, segment_f1
from tests.data.media.factories import EVENT_HEADER, load_audio_data, write_audio, write_table

SED_EVAL_CASES = json.loads((Path(__file__).parent / "sed_eval_reference/scores.json").read_text("utf-8"))


def create_table(rows):
    return pl.DataFrame(rows, EVENT_HEADER, orient="row")


def create_random_events(generator, count):
    onsets = generator.uniform(0, 3, count).round(2)
    return pl.DataFrame(
        {
            "filename": generator.choice(["a", "b"], count),
            "onset": onsets,
            "offset": onsets + generator.uniform(0.1, 2, count).round(2),
            "event_label": generator.choice(["x", "y"], count),
        }
    )


@pytest.mark.parametrize("seed", range(10))
def test_event_f1_equals_the_maximum_over_all_matchings(seed):
    generator = np.random.default_rng(seed)
    reference = create_random_events(generator, 6)
    jittered = [(pl.col(name) + generator.normal(0, 0.15, 6)).clip(0) for name in ("onset", "offset")]
    estimated = reference.with_columns(jittered).filter(pl.col("onset") < pl.col("offset"))
    estimated = pl.concat([estimated, create_random_events(generator, 1)])

    def is_match(expected, actual):
        filename, onset, offset, label = expected
        is_close = abs(onset - actual[1]) <= 0.2 and abs(offset - actual[2]) <= max(
            0.2, 0.2 * (offset - onset)
        )
        return is_close and (filename, label) == (actual[0], actual[3])

    reference_rows = reference.rows()
    padded_rows = estimated.rows() + [(None, 0, 0, None)] * (len(reference) - len(estimated))
    match_count = max(
        sum(map(is_match, reference_rows, rows)) for rows in itertools.permutations(padded_rows)
    )
    assert event_f1(reference, estimated) == 2 * match_count / (len(reference) + len(estimated))


@pytest.mark.parametrize("case", SED_EVAL_CASES)
def test_scores_equal_those_of_sed_eval(case):
    tables = create_table(case["reference"]), create_table(case["estimated"])
    for average in ("micro", "macro"):
        assert event_f1(*tables, average=average) == pytest.approx(case["event"][average])
        assert segment_f1(*tables, average=average) == pytest.approx(case["segment"][average])


@pytest.mark.parametrize("compute_f1", [event_f1, segment_f1])
def test_scores_of_tables_without_events(compute_f1):
    events = create_table([("a", 0.0, 1.0, "x")])
    no_events = create_table([("a", None, None, None)])
    assert compute_f1(events, no_events) == compute_f1(no_events, events) == 0
    assert compute_f1(events, no_events, average="macro") == 0
    assert math.isnan(compute_f1(no_events, no_events))
    with pytest.raises(hl.InputError, match="average"):
        compute_f1(events, events, average="weighted")


def test_detector_takes_times_from_row_edges():
    source = SimpleNamespace(
        file_layout=SimpleNamespace(get_row_slice=lambda file: slice(0, 4)),
        mean_row_rates=[1.0],
        filenames=["a"],
        get_row_edges=lambda file: np.array([0.5, 0.6, 3.0, 3.1, 4.5]),
    )
    scores = np.array([[0.0, 0.2], [0.9, 0.2], [0.2, 0.0], [0.0, 0.9]])
    events = Detector().detect_events(scores, ["x", "y"], source, [0])
    assert events.rows() == [("a", 0.6, 3.1, "x"), ("a", 3.1, 4.5, "y")]


class ToneModel(torch.nn.Module):
    """Outputs `probability` for the rows that contain a tone, and about 0 for the others."""

    def __init__(self, probability):
        super().__init__()
        self.logit = torch.nn.Parameter(torch.tensor(probability).logit())

    def forward(self, frames, mask, state):
        return torch.where(frames[:, ::4].amax(-1, keepdim=True) > 1, self.logit, -9.0), None


def evaluate_tone_model(data, probability):
    levels = [hl.Level("frame", torch.nn.functional.binary_cross_entropy_with_logits, span="clip")]
    module = hl.HierLossModule(ToneModel(probability), torch.optim.SGD, levels, temporal=True, stride=4)
    return evaluate_events(module, data)


@pytest.fixture
def load_tones(tmp_path):
    def load_data(file_count, seconds, tones, annotations, **options):
        for index in range(file_count):
            write_audio(tmp_path / f"{index}.wav", [(*tone, "low") for tone in tones], seconds, 4000)
        rows = [(f"{index}.wav", *times, "low") for index in range(file_count) for times in annotations]
        write_table(tmp_path / "strong.tsv", [EVENT_HEADER, *rows])
        paths = {"path": str(tmp_path), "events": str(tmp_path / "strong.tsv")}
        return load_audio_data(**paths, coarse=None, clip_seconds=2, **options)

    return load_data


@pytest.mark.parametrize(("annotated_onset", "expected_f1"), [(1.0, 1), (0.5, 0)])
def test_event_that_spans_several_clips_is_scored_once(load_tones, annotated_onset, expected_f1):
    data = load_tones(10, 8, [(1, 7)], [(annotated_onset, 7)], split={"val": 0.2, "test": 0.3})
    _, metrics = evaluate_tone_model(data, 0.9)
    assert metrics["test/events/f1"] == metrics["test/events/macro_f1"] == expected_f1
    assert metrics["val/events/f1"] == expected_f1
    assert (metrics["test/events/reference_count"], metrics["val/events/reference_count"]) == (3, 2)


def test_event_in_a_divided_recording_belongs_to_the_split_of_its_onset(load_tones):
    tones = [(1, 3), (3.6, 4.8), (5.4, 5.8), (6.6, 7.4)]
    data = load_tones(1, 8, tones, tones)
    data.parts = {"train": np.array([0]), "val": np.array([1]), "test": np.array([2, 3])}
    _, metrics = evaluate_tone_model(data, 0.9)
    assert (metrics["val/events/reference_count"], metrics["test/events/reference_count"]) == (1, 2)
    assert metrics["val/events/f1"] == metrics["test/events/f1"] == 1


def test_detector_is_tuned_on_validation_recordings(load_tones):
    tones = [(1, 2.5), (2.8, 5)]  # The default filter is too narrow for the dropout at 2.5 s.
    data = load_tones(10, 6, tones, [(1, 5)], split={"val": 0.4, "test": 0.2})
    detector, metrics = evaluate_tone_model(data, 0.25)
    assert detector.threshold < 0.25
    assert detector.smoothing > Detector().smoothing
    assert metrics["test/events/f1"] == 1
