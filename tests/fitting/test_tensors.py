"""PyTorch's tensors and other DLPack arrays give what their values give as NumPy arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxerm as je
from jaxerm._core.tensors import from_tensors
from jaxerm.estimators import ERMClassifier, ERMRegressorCV

RANDOM, KEY, RIDGE = np.random.default_rng(0), jax.random.key(0), je.L2Penalty(0.125)
# Sixteenths below 8 are exact in every dtype.
X = np.float32(RANDOM.integers(-40, 40, (40, 3)) / 16)
Y, W = X[:, 0] + X[:, 1] / 2 + np.float32(RANDOM.integers(-9, 9, 40) / 16), np.abs(X[:, 2]) + 1
SIGNS, THETA, LAMS = np.where(Y > 0, 1, -1).astype("f4"), X[0], np.float32([1, 0.25])


def fitted():
    return je.fit(X, SIGNS, "logistic", RIDGE)


CALLS = {
    "fit": lambda t: je.fit(t(X), t(Y), "square", weights=t(W), offset=t(W), init=t(THETA)).theta,
    "classes": lambda t: je.fit(t(X), t(SIGNS), "softmax", RIDGE).predict(t(X)),
    "bounds": lambda t: je.fit(X, Y, "square", je.L1Penalty(t(W[:3])), lower=t(-W[:3])).theta,
    "sweep": lambda t: je.sweep(X, Y, je.losses.Huber(t(LAMS)), je.L2Ball(t(LAMS))).theta,
    "batch": lambda t: je.fit_batch([t(X), t(X)], [t(Y), t(W)], "square", RIDGE).theta,
    "groups": lambda t: je.fit(X, Y, "square", je.GroupL1Penalty(0.1, t(SIGNS[:3]))).theta,
    "risk": lambda t: je.risk(t(THETA), t(X), t(SIGNS), "hinge", weights=t(W)),
    "loss": lambda t: je.losses.Square()(t(Y), t(W)),
    "gap": lambda t: je.duality_gap(t(THETA), t(X), t(Y), "square", RIDGE),
    "folds": lambda t: (
        je.cross_validate(
            KEY, t(X), t(SIGNS), "logistic", je.L2Penalty(t(LAMS)), groups=t(W), weights=t(W)
        ).loss
    ),
    "errors": lambda t: je.standard_errors(t(X), t(Y), "square").stderr,
    "bootstrap": lambda t: je.bootstrap(KEY, t(X), t(Y), "square", RIDGE, replicates=2).theta,
    "largest": lambda t: je.largest_l1_penalty(t(X), t(Y), "square"),
    "maps": lambda t: je.features.standardize(t(X)).then(je.features.unit_norm())(t(X)),
    "holdout": lambda t: je.certify.holdout(fitted(), t(X), t(SIGNS), delta=0.05).value,
    "population": lambda t: je.distributions.Empirical(t(X), t(Y)).risk(t(THETA), "square"),
    "classifier": lambda t: ERMClassifier().fit(t(X), t(SIGNS), t(W)).score(t(X), t(SIGNS), t(W)),
    "regressor": lambda t: ERMRegressorCV(lams=[0.01]).fit(t(X), t(Y)).score(t(X), t(Y)),
}


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", CALLS)
def test_half_precision_that_needs_gradients_is_taken_as_float32(torch, name):
    def tensor(array):
        return torch.tensor(array, dtype=torch.bfloat16, requires_grad=True)

    found, wanted = (np.asarray(CALLS[name](each)) for each in (tensor, np.asarray))
    assert found.dtype == wanted.dtype
    assert_allclose(found, wanted, rtol=1e-5)


def test_tensors_are_not_copied_and_sparse_ones_stay_sparse(torch):
    for tensor in (torch.tensor(X, requires_grad=True).T, torch.tensor(X).double()[::2]):
        assert np.shares_memory(from_tensors(tensor), tensor.detach().numpy())
    sparse = torch.tensor(X).to_sparse()
    assert from_tensors(sparse).nnz == np.count_nonzero(X)
    assert_allclose(je.fit(sparse, SIGNS, "logistic", RIDGE).theta, fitted().theta, rtol=1e-5)


@pytest.mark.parametrize("convert", [np.float16, np.float32, jnp.bfloat16])
def test_any_dlpack_array_is_taken(convert):
    fit = je.fit(Foreign(convert(X)), Foreign(convert(SIGNS)), "logistic", RIDGE)
    assert fit.theta.dtype == np.float32
    assert_allclose(fit.theta, fitted().theta, rtol=1e-5)
