"""Classification and detection with a stored model, on images and video, and ONNX export."""
