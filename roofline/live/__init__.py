"""Builds and times TensorRT engines on this machine's GPU. TensorRT, CUDA and NVML load only here."""
