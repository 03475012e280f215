"""A stand-in for an NVIDIA card, so that the CUDA path runs on a CPU. It shows logic, and nothing about speed."""
