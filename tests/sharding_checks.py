"""Run by test_sharding.py in a process with four simulated devices. Saves what it computes."""

import functools
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import sample

import jaxerm as je

X, Y, _ = sample(n=48)
KEY, PENALTIES = jax.random.key(0), np.logspace(0, -3, 50)


def spread_calls():
    """Make each call that spreads its batch, at sizes that four does not divide."""
    penalties, population = je.L2Penalty(PENALTIES[::10]), je.distributions.Empirical(X, Y)

    def total(lam):
        return je.fit_batch(
            X.reshape(3, 16, 5), Y.reshape(3, 16), "square", je.L2Penalty(lam)
        ).theta.sum()

    # Matrices this large go to jaxlib's thread pool in batches, where four devices would deadlock.
    designs = np.random.default_rng(0).normal(size=(101, 100, 80))
    ridges = je.fit_batch(designs, designs[:, :, 0], "square", je.L2Penalty(0.1))
    return {
        "factorisations": ridges.theta,
        "sweep": je.sweep(X, Y, "logistic", je.L2Penalty(PENALTIES)).theta,
        "softmax": je.sweep(X, X[:, :3].argmax(1), "softmax", penalties, tol=1e-14).objective,
        "counts": je.fit_batch(X, np.abs(X.T), "poisson", je.L2Penalty(0.1), tol=1e-14).objective,
        "targets": je.cross_validate_batch(KEY, X, X.T + Y, "square", penalties, folds=3).loss,
        "gradient": jax.jit(jax.grad(total))(0.1),
        "folds": je.cross_validate(KEY, X, Y, "square", penalties, folds=3).loss,
        "draws": je.rademacher(KEY, je.classes.Linear(je.L1Ball(1.0)), X, draws=1000).value,
        "study": je.excess_risk(
            KEY, population, "logistic", je.L2Penalty(0.1), [8], replicates=7
        ).excess,
    }


def own_meshes():
    """Fit rows that are sharded, and fit inside the caller's shard_map."""
    results = {}
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("rows",), (kind,))
        rows, labels = jax.device_put((X, Y), NamedSharding(mesh, P("rows")))
        results[kind.name] = je.fit(rows, labels, "hinge", je.L2Penalty(0.1), intercept=True).theta

    def slope(lam):
        return jax.grad(lambda lam: je.fit(X, Y, "square", je.L2Penalty(lam[0])).theta.sum())(lam)

    mesh = jax.make_mesh((4,), ("members",), (AxisType.Auto,))
    mapped = jax.shard_map(slope, mesh=mesh, in_specs=P("members"), out_specs=P("members"))
    results["shard_map"] = jax.jit(mapped)(PENALTIES[:4])
    results["committed"] = je.sweep(
        jax.device_put(X, jax.devices()[1]), Y, "logistic", je.L2Penalty(PENALTIES)
    ).theta
    rows = jax.device_put(X, NamedSharding(mesh, P("members")))
    linear = je.classes.Linear(je.L1Ball(1.0))
    results["sharded draws"] = je.rademacher(KEY, linear, rows, draws=1000).value
    return results


def bytes_on_each_device():
    """Return the scratch memory that one device needs, as a fraction of the size of X."""
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    shares = {}
    for name, call, shape in [
        ("rows", je.fit, (400_000, 50)),
        ("batch", je.fit_batch, (40_000, 50, 10)),
    ]:
        data = [
            jax.ShapeDtypeStruct(s, "f4", sharding=NamedSharding(mesh, P("a")))
            for s in (shape, shape[:-1])
        ]
        fit = functools.partial(call, loss="square", regularizer=je.L2Penalty(0.1))
        compiled = jax.jit(fit).lower(*data).compile()
        whole = "f32[" + ",".join(map(str, shape))
        shares[f"{name} gathered"] = (
            whole in compiled.as_text() or "f32[50,400000" in compiled.as_text()
        )
        shares[name] = compiled.memory_analysis().temp_size_in_bytes / (4 * np.prod(shape))
    return shares


if __name__ == "__main__":
    np.savez(sys.argv[1], **spread_calls(), **own_meshes(), **bytes_on_each_device())
