"""From files to batches. Only this package imports TensorFlow."""
