"""CUDA: generated kernels and templates through NVRTC, with cuBLASLt and cuDNN."""
