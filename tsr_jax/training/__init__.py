"""The step, the devices, the loop and the checkpoints."""
