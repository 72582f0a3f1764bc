"""Detections of a simulated drive: a pinhole camera on a road with turns, and signs beside it.

Run as a script, this prints the table of docs/track.md.
"""

import collections
import dataclasses

import numpy as np
from PIL import Image

from tsr_jax import boxes
from tsr_jax.inference.results import Sign
from tsr_jax.inference.tracker.association import MIN_VIEW_COUNT, Tracker
from tsr_jax.inference.tracker.evidence import FrameInfo

IMAGE = Image.new("RGB", (1280, 720))
CLASS_COUNT, FALSE_POSITIVE = 12, -1

# `sign_id` is the ground truth. It travels in `Sign.class_id`, which the tracker does not read.
Detection = collections.namedtuple(
    "Detection", "sign_id box label logit objectness", defaults=[0, 8.0, 0.9]
)


@dataclasses.dataclass
class Drive:
    frame_rate: float = 30
    seconds: float = 20
    speed: float = 14  # Meters per second.
    max_yaw_rate: float = 0.05  # Radians per second.
    miss_probability: float = 0.1
    false_positive_probability: float = 0.1  # For each frame.

    def simulate(self, seed):
        """Returns the detections of each frame, and the label of each sign."""
        rng = np.random.default_rng(seed)
        times = np.arange(0, self.seconds, 1 / self.frame_rate)
        headings = 2 * self.max_yaw_rate * np.sin(times / 2 + rng.uniform(0, 7))
        speeds = self.speed * (1 + 0.25 * np.sin(times / 3 + rng.uniform(0, 7)))
        directions = np.c_[np.sin(headings), np.zeros(len(times)), np.cos(headings)]
        cameras = np.cumsum(directions * speeds[:, None], axis=0) / self.frame_rate
        centers, sizes, labels = self._create_signs(rng, cameras, headings)
        focal_length, mount_yaw = rng.uniform(700, 1500), rng.normal(0, 0.05)
        frames, entered_ids, exited_ids = [], set(), set()
        for time, camera, yaw in zip(times, cameras, headings + mount_yaw, strict=True):
            x, y, z = (centers - camera[None]).T
            x, z = x * np.cos(yaw) - z * np.sin(yaw), x * np.sin(yaw) + z * np.cos(yaw)
            pitch = 0.004 * np.sin(9 * time) + rng.normal(0, 0.001)
            detections = []
            for index in np.flatnonzero((z > 1) & (focal_length * sizes > 14 * z)):
                center = focal_length * np.array([x[index] / z[index], y[index] / z[index] + pitch])
                size = focal_length * sizes[index] / z[index]
                box = _observe_box(rng, center + [640, 360], size)
                if box:
                    entered_ids.add(index)
                elif index in entered_ids:  # It stays hidden, even if a later turn faces it again.
                    exited_ids.add(index)
                if box and index not in exited_ids and rng.random() >= self.miss_probability:
                    is_misread = rng.random() < 0.5 * (14 / size) ** 2
                    label = rng.integers(CLASS_COUNT) if is_misread else labels[index]
                    detections.append(Detection(index, box, label, 4 if is_misread else 8))
            if rng.random() < self.false_positive_probability:
                box = _observe_box(rng, rng.uniform([50, 50], [1230, 500]), rng.uniform(14, 50))
                detections.append(Detection(FALSE_POSITIVE, box, rng.integers(CLASS_COUNT), 4))
            frames.append([detections[index] for index in rng.permutation(len(detections))])
        return frames, labels

    def _create_signs(self, rng, cameras, headings):
        """Poles of one to three signs, some repeated across the road or on the next pole."""
        centers, sizes, labels, pole_labels, time = [], [], [], [0], 2.0
        while (index := int((time := time + rng.uniform(1, 4)) * self.frame_rate)) < len(cameras):
            if rng.random() < 0.7:
                pole_labels = rng.choice(CLASS_COUNT, rng.integers(1, 4), replace=False)
            right = np.array([np.cos(headings[index]), 0, -np.sin(headings[index])])
            size = rng.uniform(0.6, 0.9)
            for offset in [rng.uniform(2.5, 5), -rng.uniform(3, 7)][: rng.integers(1, 3)]:
                for level, label in enumerate(pole_labels):
                    centers.append(
                        cameras[index] + offset * right - [0, 1 + 1.05 * size * level, 0]
                    )
                    sizes.append(size)
                    labels.append(label)
        return np.array(centers), np.array(sizes), labels


def _observe_box(rng, center, size):
    """Adds noise to each edge, and clips. Returns None if under 60% of the box is in the image."""
    edges = np.r_[center - size / 2, center + size / 2] + rng.normal(0, 0.5 + 0.03 * size, 4)
    clipped = edges.clip(0, np.tile(IMAGE.size, 2))
    is_visible = boxes.compute_areas(clipped) > 0.6 * boxes.compute_areas(edges)
    return boxes.convert_to_box(clipped) if is_visible else None


def iter_evidence(frames, times=None):
    """Runs a Tracker on each frame's detections, and yields the tracks as they end."""
    tracker = Tracker(min_objectness=0.5)
    for number, detections in enumerate(frames):
        logits = np.zeros((len(detections), CLASS_COUNT), np.float32)
        for row, detection in zip(logits, detections, strict=True):
            row[detection.label] = detection.logit
        confidences = 0.9 * np.exp(logits).max(axis=1) / np.exp(logits).sum(axis=1)
        signs = [
            Sign(detection.sign_id, "", confidence, True, detection.box, detection.objectness)
            for detection, confidence in zip(detections, confidences.tolist(), strict=True)
        ]
        frame = FrameInfo(number, None if times is None else times[number])
        yield from tracker.add_frame(frame, signs, logits, IMAGE)
    yield from tracker.end_tracks()


def count_errors(drive, seeds):
    """A sign is expected if it was detected in at least MIN_VIEW_COUNT frames."""
    counts = collections.Counter()
    for seed in seeds:
        frames, labels = drive.simulate(seed)
        view_counts = collections.Counter(d.sign_id for frame in frames for d in frame)
        expected_ids = {i for i, count in view_counts.items() if count >= MIN_VIEW_COUNT}
        expected_ids.discard(FALSE_POSITIVE)
        reported_ids = set()
        for evidence in iter_evidence(frames):
            sign_id = evidence.select_best_view().sign.class_id
            if sign_id == FALSE_POSITIVE:
                counts["false_positives"] += 1
            elif sign_id in reported_ids:
                counts["duplicates"] += 1
            else:
                reported_ids.add(sign_id)
                counts["misclassified"] += int(
                    evidence.pool_scores()[1].argmax() != labels[sign_id]
                )
        counts.update(signs=len(expected_ids), missed=len(expected_ids - reported_ids))
    return counts


if __name__ == "__main__":
    for frame_rate in (30, 10, 5, 2):
        for drive in (Drive(frame_rate), Drive(frame_rate, speed=7, max_yaw_rate=0.4)):
            print(drive, dict(count_errors(drive, range(1000, 1008))))
