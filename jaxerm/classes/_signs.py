"""Blocks of random sign vectors, and fast products with them."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import matmul
from jaxerm._core.module import Module, static

_RADIX_BITS = 4
"""The transform is a few products with Hadamard matrices of at most 2⁴ rows."""
Rows = Callable[[Array], Array]


class Signs(Module):
    """The sign vectors σ of length n with draw numbers `first` to `first + size - 1`.

    A draw depends on the key and its number only, so results do not depend on the block size.
    """

    key: Array
    first: Array
    size: int = static()
    n: int = static()
    dtype: np.dtype = static()
    cores: int = static(default=1)
    """How many cores should share a pass over the rows that XLA would leave to one."""

    def numbers(self) -> Array:
        """Return the draw numbers."""
        return self.first + jnp.arange(self.size, dtype=jnp.uint32)

    def keys(self) -> Array:
        """Return a key for each draw."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.numbers())

    def matrix(self) -> Array:
        """Return the vectors as the rows of a (size, n) array."""
        raise NotImplementedError

    def times(self, X: Array) -> Array:
        """Return Xᵀσ for each draw, as a (size, d) array."""
        return matmul(self.matrix(), X)

    def quadratic_form(self, rows: Rows, height: int) -> Array:
        """Return σᵀKσ for each draw, where `rows(indices)` gives up to `height` rows of K."""
        signs = self.matrix()

        def add(total: Array, indices: Array, panel: Array) -> Array:
            return total + jnp.sum(signs[:, indices] * matmul(signs, panel.T), -1)

        return self._over_panels(add, rows, height)

    def _over_panels(
        self, add: Callable[[Array, Array, Array], Array], rows: Rows, height: int
    ) -> Array:
        """Accumulate over panels of K, which is never held whole."""
        count = math.ceil(self.n / max(height, 1))
        height = math.ceil(self.n / count)

        @jax.checkpoint
        def step(total: Array, start: Array) -> tuple[Array, None]:
            wanted = start + jnp.arange(height, dtype=start.dtype)
            indices = jnp.minimum(wanted, self.n - 1)
            return add(
                total, indices, jnp.where((wanted < self.n)[:, None], rows(indices), 0)
            ), None

        starts = height * jnp.arange(count, dtype=jnp.int32)
        return lax.scan(step, jnp.zeros(self.size, self.dtype), starts)[0]


class Independent(Signs):
    """Independent uniform signs."""

    def matrix(self) -> Array:
        words = jax.vmap(lambda key: jax.random.bits(key, (-(-self.n // 32), 1), jnp.uint32))
        bits = words(self.keys()) >> jnp.arange(32, dtype=jnp.uint32) & 1
        return 1 - 2 * bits.reshape(self.size, -1)[:, : self.n].astype(self.dtype)


class Gaussian(Signs):
    """Independent standard normal numbers in place of signs."""

    def matrix(self) -> Array:
        return jax.vmap(lambda key: jax.random.normal(key, (self.n,), self.dtype))(self.keys())


class Hadamard(Signs):
    """Pairwise independent signs: σᵢ in draw j is the parity of the bits shared by j and a code.

    Each row has a random 32-bit code, whose top bit is a sign common to all draws. `size` is a
    power of two that divides `first`, so within a block the high bits give each row one sign and
    the low bits a bucket. All the vectors Xᵀσ are then the Walsh-Hadamard transform of the signed
    bucket sums, which takes O(nd + size d log size) work instead of O(size n d).
    """

    def codes(self) -> Array:
        """Return the code of each row."""
        return jax.random.bits(self.key, (self.n,), jnp.uint32)

    def _parity(self, numbers: Array) -> Array:
        return lax.population_count((numbers | jnp.uint32(2**31)) & self.codes()) & 1

    def matrix(self) -> Array:
        return 1 - 2 * self._parity(self.numbers()[:, None]).astype(self.dtype)

    def _slots(self) -> Array:
        """Give rows of sign -1 buckets of their own, which saves a signed copy of the data."""
        buckets = self.codes() & jnp.uint32(self.size - 1)
        return (buckets | self._parity(self.first) * jnp.uint32(self.size)).astype(jnp.int32)

    def _bucket_sums(self, slots: Array, values: Array, parts: int = 1) -> Array:
        """Add up the values in each slot, in `parts` scatters that can run side by side.

        Each drops the others' rows, since XLA would copy a slice. Each also fills a table of its
        own with zeros that XLA cannot see are the same, which starts it on a thread of its own.
        """
        shape, tables = (2 * self.size, *values.shape[1:]), []
        owners = jnp.arange(len(slots), dtype=jnp.int32) // math.ceil(len(slots) / parts)
        for part in range(parts):
            empty = jnp.full(shape, slots[part] < 0, values.dtype)
            own = empty.at[jnp.where(owners == part, slots, -1)]
            tables.append(own.add(values, mode="drop", wrap_negative_indices=False))
        sums = functools.reduce(jnp.add, tables)
        return sums[: self.size] - sums[self.size :]

    def times(self, X: Array) -> Array:
        return _walsh_hadamard(self._bucket_sums(self._slots(), X, self.cores))

    def quadratic_form(self, rows: Rows, height: int) -> Array:
        slots = self._slots()

        # σᵢσⱼ is the sign of a row whose code is the exclusive or of the two codes.
        def add(total: Array, indices: Array, panel: Array) -> Array:
            return total + self._bucket_sums((slots[indices, None] ^ slots).ravel(), panel.ravel())

        return _walsh_hadamard(self._over_panels(add, rows, height)[:, None])[:, 0]


class Every(Hadamard):
    """All 2ⁿ sign vectors: σᵢ in draw j is bit i of j."""

    def codes(self) -> Array:
        return jnp.uint32(1) << jnp.arange(self.n, dtype=jnp.uint32)


def _walsh_hadamard(sums: Array) -> Array:
    """Multiply a (2ᵏ, d) array by Sylvester's Hadamard matrix, a few index bits at a time."""
    shape, done = sums.shape, 1
    while done < shape[0]:
        index = np.arange(min(2**_RADIX_BITS, shape[0] // done))
        factor = np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(sums.dtype)
        # A factor without the batch axis would have XLA transpose the sums twice.
        factors = jnp.broadcast_to(factor, (done, *factor.shape))
        sums = matmul(factors, sums.reshape(done, len(index), -1))
        done *= len(index)
    return sums.reshape(shape)
