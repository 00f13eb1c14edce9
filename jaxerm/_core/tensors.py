"""Arrays of other libraries, such as PyTorch's tensors, taken through DLPack."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CPU = 1
"""DLPack's code for the host's memory."""


def is_tensor(value: Any) -> bool:
    """Tell whether this is an array of a library other than NumPy and JAX."""
    is_own = isinstance(value, np.ndarray | jax.Array)
    return not is_own and hasattr(type(value), "__dlpack__") and hasattr(value, "shape")


def from_tensors(value: Any) -> Any:
    """Turn a tensor, or those in a list, into arrays that share their memory. Leave all else.

    Half precision becomes float32, a sparse tensor a SciPy array, and no gradient flows back.
    """
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if first is not value and is_tensor(first):
        return [from_tensors(part) for part in value]
    if not is_tensor(value):
        return value
    if hasattr(value, "detach"):  # PyTorch exports no tensor that needs a gradient.
        value = value.detach().resolve_conj().resolve_neg()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
        if "sparse" in str(value.layout):
            return _as_scipy(value.cpu().to_sparse_coo().coalesce())
        stays = value.is_cuda and value.itemsize <= 4 and jax.devices()[0].platform == "gpu"
        value = value.contiguous() if stays else value.cpu()
    if value.__dlpack_device__()[0] == _CPU and "bfloat" not in str(getattr(value, "dtype", "")):
        return np.from_dlpack(value)  # JAX would round float64, and copy what is not aligned.
    return jnp.from_dlpack(value)


def _as_scipy(tensor: Any) -> Any:
    from scipy.sparse import coo_array

    return coo_array((tensor.values().numpy(), tuple(tensor.indices().numpy())), tensor.shape)
