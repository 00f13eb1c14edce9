"""The engine in pure JAX, which serves every call on every device."""
