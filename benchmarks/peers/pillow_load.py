"""Loads and resizes every image of a Kaggle-layout GTSRB, and prints the time as JSON."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    paths, size = json.loads(Path(job["files"]).read_text()), (job["size"], job["size"])
    start_time = time.perf_counter()
    images = [np.asarray(Image.open(path).resize(size, Image.Resampling.BICUBIC)) for path in paths]
    print(json.dumps({"seconds": time.perf_counter() - start_time, "count": len(images)}))
