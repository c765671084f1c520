"""What TensorRT recorded (trtexec's files) -> the same layers that the analysis predicts, with their times."""
