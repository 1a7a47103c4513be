"""NVIDIA GPUs from sm_80 on."""
