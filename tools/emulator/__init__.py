"""An emulator of NVIDIA and AMD GPUs, behind stand-ins for their drivers."""
