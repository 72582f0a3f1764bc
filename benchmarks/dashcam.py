"""Prints a classifier's scores on dashcam crops, and its curve of coverage against errors.

    python benchmarks/dashcam.py CROPS [MODEL]

CROPS is a directory or zip with a labels.csv of `file` and `code`. A code is a catalogue number,
or anything else for an outlier.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from tables import format_table

import tsr_jax
from tsr_jax import images, runtime, signs
from tsr_jax.data import archives

THRESHOLDS = (0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7)
HEADER = [
    *("Threshold", "GTSRB's classes, known and correct", "Other classes, known and correct"),
    *("Coverage: signs that are known", "Errors among those", "Outliers refused"),
]


def main(source, model=None):
    runtime.configure_process()
    classifier = tsr_jax.load(model).classifier
    files = {file.basename: file for file in archives.list_files(Path(source))}
    rows = list(csv.DictReader(files["labels.csv"].read().decode().splitlines()))
    pixels = [images.load_resized(files[row["file"]].read(), classifier.image_size) for row in rows]
    logits = classifier.predict_logits(np.array(pixels))

    codes, catalogue = [row["code"] for row in rows], [entry.code for entry in signs.CATALOGUE]
    is_sign, in_gtsrb = np.isin(codes, catalogue), np.isin(codes, catalogue[: len(signs.NAMES)])
    is_correct = np.array(classifier.model.class_codes)[logits.argmax(axis=1)] == codes
    calibration, table = classifier.model.calibration, []
    for threshold in sorted({*THRESHOLDS, calibration.threshold}):
        is_known = calibration._replace(threshold=threshold).is_known(logits)
        columns = [(is_known & is_correct)[mask] for mask in (in_gtsrb, is_sign & ~in_gtsrb)]
        columns += [is_known[is_sign], ~is_correct[is_known & is_sign], ~is_known[~is_sign]]
        title = f"{threshold:.2f}" + ", the model's" * (threshold == calibration.threshold)
        table.append([title, *(f"{column.mean():.1%}" for column in columns)])
    print(format_table(HEADER, table))


if __name__ == "__main__":
    main(*sys.argv[1:])
