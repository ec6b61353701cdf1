"""Frame groups, compared with Python slices of the same span."""

import numpy as np
import pytest

from hierloss.core.groups import get_span_groups


@pytest.mark.parametrize("frame_count", [1, 6, 7, 1500])
@pytest.mark.parametrize("span", [1, 3, 7, 2**30, 2**70, "clip"])
def test_span_groups_match_slices(span, frame_count):
    size = frame_count if span == "clip" else span
    bounds = [(start, min(start + size, frame_count)) for start in range(0, frame_count, size)]
    mask = np.random.default_rng(0).random((3, frame_count)) < 0.3
    groups = get_span_groups(span, frame_count)
    assert groups.get_bounds() == bounds
    assert groups.index.tolist() == [frame // size for frame in range(frame_count)]
    assert groups.position.tolist() == [frame % size for frame in range(frame_count)]
    assert groups.reduce_any(mask).tolist() == [
        [clip[start:stop].any() for start, stop in bounds] for clip in mask
    ]
    assert groups.get_label_shape(3) == ((3,) if span == "clip" else (3, len(bounds)))
    for frame in (0, 1, frame_count // 2, frame_count, frame_count + 5):
        assert groups.count_groups_before(frame) == sum(start < frame for start, _ in bounds)
