"""The public data API. Importing this module registers the TFDS builder "traffic_signs"."""

from tsr_jax.data.labeled_images import LabeledImages, load_dataset
from tsr_jax.data.traffic_signs import TrafficSigns

__all__ = ["LabeledImages", "TrafficSigns", "load_dataset"]
