"""Times a warm classifier. Ours and the peer's go through this same code."""

import statistics
import time


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_warm_speeds(predict, inputs):
    crops, photos = inputs["crops"], inputs["photos"]
    for paths in [crops, photos, *[crops[:1]] * 3]:  # No shape is left to compile.
        predict(paths)
    return {
        "latency": 1000
        * statistics.median(measure_seconds(predict, [path]) for path in crops[:100]),
        "crops": len(crops) / measure_seconds(predict, crops),
        "photos": len(photos) / measure_seconds(predict, photos),
    }


def measure_rate(function, items):
    """Items per second, after a call that warms up."""
    function(items[:8])
    return len(items) / measure_seconds(function, items)
