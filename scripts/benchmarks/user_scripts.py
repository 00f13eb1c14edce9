"""The scripts whose first answer is timed. Each imports only what a user's script would."""

ONE_CALL = """
import time
import jax
import numpy as np
{imports}

X, y, lam = np.load("X.npy"), np.load("y.npy"), np.load("lam.npy")[()]
start = time.perf_counter()
jax.block_until_ready({call})
print(time.perf_counter() - start)
"""

PREDICT_AND_RISK = """
from jaxerm import L2Penalty, cross_validate, fit, risk, sweep


def used(found):
    return found.predict(X), risk(found, X, y, "logistic")
"""

JAXERM = """
import numpy as np
import jaxerm as je

X, y, lam = np.load("X.npy"), np.load("y.npy"), np.load("lam.npy")[()]


def solve():
    fit = je.{call}(X, y, "logistic", je.L2Penalty(lam), intercept={intercept})
    return np.column_stack([np.atleast_2d(fit.theta), np.atleast_1d(fit.intercept)])


np.save("theta.npy", solve())
"""

SKLEARN = """
import numpy as np
import sklearn
from sklearn.linear_model import LogisticRegression

sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
X, y, lams = np.load("X.npy"), np.load("y.npy"), np.atleast_1d(np.load("lam.npy"))


def solve():
    model = LogisticRegression(
        solver="newton-cholesky", tol={tol}, fit_intercept={intercept}, warm_start=True
    )
    fits = (model.set_params(C=1 / (float(lam) * len(y))).fit(X, y) for lam in lams)
    return [np.append(fit.coef_, fit.intercept_) for fit in fits]


np.save("theta.npy", solve())
"""

AGAIN = """
import timeit

print(np.median(timeit.repeat(solve, number=1, repeat={times})))
"""
"""What follows either of those scripts, to time its fit once warm."""

MANY_SIZES = """
import time
import jax
import numpy as np
import jaxerm as je

events, compiled = [], []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))


def compilations():
    return events.count("/jax/core/compile/backend_compile_duration")


X, y, lam = np.load("X.npy"), np.load("y.npy"), np.load("lam.npy")[()]
start = time.perf_counter()
for n in np.linspace(100, 2000, 200).astype(int):
    before = compilations()
    jax.block_until_ready(je.fit(X[:n], y[:n], "logistic", je.L2Penalty(lam), intercept=True))
    compiled.append(compilations() > before)
    if sum(compiled[-{patience}:]) == {patience}:
        break
print(time.perf_counter() - start, len(compiled), compilations())
"""
"""The sizes rise, so only code that compiles for every n compiles `patience` times running."""
