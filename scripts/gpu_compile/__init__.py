"""The parts of gpu_compile_check.py."""
