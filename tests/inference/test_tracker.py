"""The tracker on simulated detections, whose ground truth is known."""

import itertools
import tracemalloc

import numpy as np
import pytest
from drive_simulation import FALSE_POSITIVE, Detection, Drive, count_errors, iter_evidence

from tsr_jax import calibration
from tsr_jax.inference.tracker.association import solve_assignment


def create_box(x, y, size):
    return round(x - size / 2), round(y - size / 2), round(x + size / 2), round(y + size / 2)


def simulate_approach(frame_count, x=3.5, y=-1.5, **fields):
    """A sign of 0.7 m, from 40 m to 7 m away. Returns its detection in each frame."""
    scales = 1000 / np.linspace(40, 7, frame_count)
    fields = {"sign_id": 0} | fields
    return [
        [Detection(box=create_box(640 + x * s, 360 + y * s, 0.7 * s), **fields)] for s in scales
    ]


def combine_frames(*frame_lists):
    return [sum(frames, []) for frames in itertools.zip_longest(*frame_lists, fillvalue=[])]


def drop_frames(frames, numbers):
    return [[] if number in numbers else frame for number, frame in enumerate(frames)]


def list_tracks(frames, times=None):
    """The sign id, first frame, last frame and view count of each track."""
    return sorted(
        (
            e.select_best_view().sign.class_id,
            e.first_frame.number,
            e.last_frame.number,
            e.view_count,
        )
        for e in iter_evidence(frames, times)
    )


@pytest.mark.parametrize(
    ("drive", "seed_count", "max_error_fraction"),
    [
        (Drive(frame_rate=30), 1, 0),
        (Drive(frame_rate=30, speed=7, max_yaw_rate=0.4), 1, 0),
        (Drive(frame_rate=10, speed=35), 2, 0.03),
        (Drive(frame_rate=10, speed=7, max_yaw_rate=0.2), 2, 0.05),
        (Drive(frame_rate=10, miss_probability=0.4), 2, 0.05),
        (Drive(frame_rate=5), 4, 0.03),
        (Drive(frame_rate=2), 8, 0.1),
    ],
)
def test_each_sign_of_a_random_drive_is_reported_once(drive, seed_count, max_error_fraction):
    counts = count_errors(drive, range(100, 100 + seed_count))
    sign_count = counts.pop("signs")
    assert sign_count > 10 and counts.total() <= max_error_fraction * sign_count, counts


@pytest.mark.parametrize("frame_count", [4, 8, 60])
@pytest.mark.parametrize("direction", [1, -1], ids=["front camera", "rear camera"])
def test_equal_signs_on_two_poles_stay_apart(frame_count, direction):
    positions = itertools.product([3.5, -3.5], [-0.5, -1.25, -2])
    signs = [simulate_approach(frame_count, x, y, sign_id=i) for i, (x, y) in enumerate(positions)]
    tracks = list_tracks(combine_frames(*signs)[::direction])
    assert tracks == [(i, 0, frame_count - 1, frame_count) for i in range(6)]


def test_signs_on_one_pole_stay_apart_when_each_is_missed_in_turn():
    lower = drop_frames(simulate_approach(40), range(12, 20))
    upper = drop_frames(simulate_approach(40, y=-2.25, sign_id=1, label=1), range(12))
    assert list_tracks(combine_frames(lower, upper)) == [(0, 0, 39, 32), (1, 12, 39, 28)]


@pytest.mark.parametrize("frame_count", [6, 40])
@pytest.mark.parametrize("delay_fraction", [0.5, 1])
def test_equal_signs_one_after_another_stay_apart(frame_count, delay_fraction):
    delay = int(delay_fraction * frame_count)
    second = [[]] * delay + simulate_approach(frame_count, sign_id=1)
    assert list_tracks(combine_frames(simulate_approach(frame_count), second)) == [
        (0, 0, frame_count - 1, frame_count),
        (1, delay, delay + frame_count - 1, frame_count),
    ]


@pytest.mark.parametrize("gap_start", [3, 10, 23])
def test_a_track_survives_missed_frames(gap_start):
    frames = drop_frames(simulate_approach(40), range(gap_start, gap_start + 15))
    assert list_tracks(frames) == [(0, 0, 39, 25)]


def test_a_track_survives_frames_that_the_video_dropped():
    numbers = [*range(40), *range(57, 60)]
    frames = simulate_approach(60)
    tracks = list_tracks([frames[n] for n in numbers], times=[n / 30 for n in numbers])
    assert tracks == [(0, 0, 42, 43)]


@pytest.mark.parametrize("times", [[0] * 20, [*range(10), *range(10)]], ids=["equal", "reset"])
def test_invalid_timestamps_do_not_split_a_track(times):
    assert list_tracks(simulate_approach(20), times) == [(0, 0, 19, 20)]


@pytest.mark.parametrize("frame_count", [10, 30, 90])
def test_a_box_that_moves_and_grows_linearly_is_one_track(frame_count):
    path = np.linspace([660, 340, 20], [1150, 120, 130], frame_count)
    frames = [[Detection(0, create_box(*row))] for row in path]
    assert list_tracks(frames) == [(0, 0, frame_count - 1, frame_count)]


def test_false_positives_of_one_or_two_frames_are_dropped():
    frames = [[] for _ in range(40)]
    for number in (0, 10, 11, 30, 39):
        frames[number] = [Detection(FALSE_POSITIVE, create_box(200, 200, 40))]
    assert list_tracks(combine_frames(frames, simulate_approach(40))) == [(0, 0, 39, 40)]


@pytest.mark.parametrize(("max_objectness", "expected"), [(0.79, []), (0.81, [(0, 0, 9, 10)])])
def test_a_track_needs_one_strong_detection(max_objectness, expected):
    frames = simulate_approach(10, objectness=0.55)
    frames[6] = [frames[6][0]._replace(objectness=max_objectness)]
    assert list_tracks(frames) == expected


def test_a_long_wait_far_from_a_sign_does_not_outweigh_its_close_views():
    approach = simulate_approach(12, label=2)
    waiting = [[approach[0][0]._replace(label=1)]] * 500
    occluded_waiting = drop_frames(waiting, range(300, 420))
    [evidence] = iter_evidence(occluded_waiting + approach)
    assert evidence.pool_scores()[1].argmax() == 2


def test_the_class_comes_from_all_frames_and_the_best_view_is_whole_and_agrees():
    frames = simulate_approach(60, x=4.4, label=2)
    [last] = frames[-1]
    frames[-1] = [last._replace(box=(*last.box[:2], 1279, last.box[3]))]
    frames[-2] = [frames[-2][0]._replace(label=3)]
    [evidence] = iter_evidence(frames)
    objectness, logits = evidence.pool_scores()
    assert (logits.argmax(), evidence.view_count) == (2, 60)
    assert evidence.select_best_view().frame.number == 57
    assert objectness == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("labels", "logit", "is_known"), [([1], 8, True), ([1], 1, False), ([1, 2, 3, 4], 8, False)]
)
def test_known_needs_confident_views_that_agree(labels, logit, is_known):
    frames = [
        [detection._replace(label=label)]
        for [detection], label in zip(simulate_approach(80, logit=logit), itertools.cycle(labels))
    ]
    [evidence] = iter_evidence(frames)
    assert calibration.Calibration().is_known(evidence.pool_scores()[1][None])[0] == is_known


def test_a_track_is_yielded_soon_after_its_sign_leaves_the_image():
    frames = iter(simulate_approach(60) + [[]] * 100)
    next(iter_evidence(frames))
    assert len(list(frames)) >= 90


def test_memory_does_not_grow_with_the_frame_count():
    passing = itertools.cycle(simulate_approach(20, x=-3.5))
    frames = ([Detection(1, create_box(900, 200, 60)), *frame] for frame in passing)
    tracks = iter_evidence(frames)
    tracemalloc.start()
    try:
        sizes = [tracemalloc.get_traced_memory()[0] for _ in itertools.islice(tracks, 20)]
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[5] < 10_000


@pytest.mark.parametrize("seed", range(20))
def test_the_assignment_has_the_largest_total(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=rng.integers(0, 5, 2)).clip(0)
    columns = solve_assignment(scores)
    padded = np.pad(scores, [(0, 4 - length) for length in scores.shape])
    expected = max(padded[range(4), order].sum() for order in itertools.permutations(range(4)))
    assert len(set(columns.values())) == len(columns)
    assert sum(scores[pair] for pair in columns.items()) == pytest.approx(expected)
