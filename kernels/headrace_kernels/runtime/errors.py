class KernelError(RuntimeError):
    """NVRTC or the CUDA driver refused a kernel. The message holds their own words."""
