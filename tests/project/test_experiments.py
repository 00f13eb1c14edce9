"""Each experiment's quick mode runs as a script, and shows what it claims to show."""

import itertools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jaxerm as je

FOLDER = Path(__file__).parents[2] / "experiments"


def slope(sizes, values):
    return np.polyfit(np.log(sizes), np.log(values), 1)[0]


def holds(study):
    return np.all(study.failed == 0) and np.all(study.excess < study.rademacher_bound)


def check_propositions(results):
    easy, hard = results["easy_ball"], results["hard_ball"]
    assert holds(easy) and holds(hard)
    assert slope(easy.sizes, easy.excess) < -0.75
    np.testing.assert_allclose(hard.excess / hard.bound, 0.17, atol=0.035)
    easy, hard = results["easy_penalty"], results["hard_penalty"]
    assert holds(easy) and np.all(easy.excess < 0) and np.all(easy.objective_excess > 0)
    assert np.all(easy.objective_excess < easy.objective_bound)
    assert slope(easy.sizes, easy.objective_excess) == pytest.approx(-1, abs=0.2)
    np.testing.assert_allclose(hard.bound / hard.objective_excess, 64, rtol=0.15)


def check_rates(results):
    coin = results["laws"]["biased coin"]
    assert slope(results["sizes"], coin["excess"]) == pytest.approx(-0.5, abs=0.15)
    for slow in results["laws"].values():
        assert np.all(slow["excess"] < slow["bound"]) and not slow["failed"].any()


def check_polynomials(results):
    np.testing.assert_allclose(results["in_sample"], results["in_sample_formula"], rtol=0.1)
    plain, ridge, formulas = results["least_squares"], results["ridge"], results["ridge_formulas"]
    assert plain.bayes_excess[0] > 10 * results["in_sample"][0]
    assert plain.bayes_excess[-1] == pytest.approx(results["in_sample"][-1], rel=0.05)
    np.testing.assert_allclose(ridge.bias[:, 0], formulas["bias"], rtol=0.1, atol=2e-4)
    np.testing.assert_allclose(ridge.variance[:, 0], formulas["variance"], rtol=0.25)


def check_kernel_rates(results):
    smooth, jumps = results["smooth"], results["jumps"]
    assert not any(found["failed"] for found in [*smooth.values(), *jumps.values()])
    assert smooth["exponential"]["slope"] == pytest.approx(-0.8, abs=0.2)
    assert jumps["exponential"]["slope"] == pytest.approx(-0.5, abs=0.25)
    assert smooth["Gaussian"]["excess"][-1] < smooth["exponential"]["excess"][-1]
    assert jumps["Gaussian"]["excess"][-1] > jumps["exponential"]["excess"][-1]


def check_double_descent(results):
    plain, ridge = (results["studies"][name] for name in ("no penalty", "λ = 0.3"))
    error = np.hypot(plain.stderr, plain.risk_stderr)
    assert np.all(np.abs(plain.bayes_excess - results["closed_form"]) < 4 * error)
    assert plain.bayes_excess.argmax() == 1 and plain.bayes_excess.argmin() == 3
    assert not plain.failed.any() and ridge.bayes_excess[1] < plain.bayes_excess[1] / 3


def check_radius(results):
    study = results["study"]
    assert holds(study) and 0 < np.argmin(study.risk) < len(study.risk) - 1
    assert np.all(np.diff(study.train_risk) < 0) and np.all(np.diff(study.optimum) < 1e-9)
    assert np.all(study.optimum > results["bayes_risk"])


def check_dimension(results):
    study = results["study"]
    assert holds(study) and np.all(study.excess > 0)
    np.testing.assert_allclose(study.bound, 2 * stats.logistic.cdf(2 * 1.4) * 2 / 8)
    np.testing.assert_allclose(study.rademacher, 2 / 8, rtol=0.15)


def check_near_tight(results):
    coin, memorizer, means = results["coin"], results["memorizer"], results["means"]
    exact = 2 * means * stats.binom.cdf(50, 101, (1 + means) / 2)
    assert holds(coin) and np.all(np.abs(coin.excess - exact) < 4 * coin.stderr)
    assert holds(memorizer) and 0.4 < memorizer.excess[0] / memorizer.bound[0] < 0.55
    along_first_axis = 5 / 32 * (1 + 0.001 * 32**0.5)
    assert along_first_axis - 1e-3 < memorizer.optimum[0] <= along_first_axis + 1e-8


def check_where_the_bound_loses(results):
    links = results["losses"]["logistic"]
    names = "excess", "deviation", "loss_class", "linear_class", "bound"
    for smaller, larger in itertools.pairwise(links[name] for name in names):
        assert np.all(smaller[0] + smaller[1] < larger[0])
    assert slope(results["sizes"], links["deviation"][0]) == pytest.approx(-0.5, abs=0.15)


def check_surrogates(results):
    for name, excess in results["excess"].items():
        assert 0.1 < np.max(results["psi"][name] / excess) <= 1


def check_best_scores(results):
    best = np.interp(results["centres"], results["x"], results["best"]["logistic"])
    np.testing.assert_allclose(best, 1.6 * results["centres"] + np.log(0.4 / 0.6), atol=1e-9)
    np.testing.assert_allclose(results["fitted"]["logistic"][3:-3], best[3:-3], atol=0.2)


def check_bounds_by_dimension(results):
    assert all(np.all(np.diff(results[name]) > 0) for name in ("finite", "covering", "vc"))
    share = results["measured"] / results["rademacher"]
    assert share[0] == pytest.approx(np.sqrt(2 / np.pi), abs=0.04) and 0.97 < share[-1] < 1.01


def check_sparse_classes(results):
    by_d = results["by_d"]
    chain = by_d["sparse"], by_d["both"], np.minimum(by_d["l1"], by_d["l2"])
    assert all(np.all(a <= b + 1e-9) for a, b in itertools.pairwise(chain))
    assert np.all(by_d["both"] < 2**0.5 * by_d["sparse"])
    assert slope(results["d"], by_d["sparse"]) < 0.4 < slope(results["d"], by_d["l2"])


def check_regression(results):
    study, root = results["study"], np.sqrt(results["study"].sizes)
    np.testing.assert_allclose([study.bound * root / 4, results["direct_bound"] * root / 1.5], 1)
    assert (
        holds(study) and np.all(study.excess > 0) and np.all(study.excess < results["complexity"])
    )
    assert np.all(results["complexity"] < 2 / root)


def check_certificates(results):
    methods = [
        results["breast cancer"][m] for m in ("holdout", "learnt_prior", "pac_bayes", "margin")
    ]
    bounds = [method["bound"].mean() for method in methods]
    assert bounds == sorted(bounds) and bounds[0] < 0.15
    means = results["breast cancer"]["mean_bounds"]
    assert means["compression"] < means["centre"] < means["with_margin"] < means["learnt_prior"]
    assert all(method["test_error"].mean() < method["bound"].mean() for method in methods)


def check_regularization_path(results):
    path, validation = results["path"], results["validation"]
    kept = np.count_nonzero(path.theta, axis=1)
    assert np.all(path.converged) and kept[0] == 0 and kept[1] > 0 and kept[-1] > 5
    assert validation.loss[validation.best] < validation.loss[0] / 2


def check_tuned_penalties(results):
    few, many = results["60 validation rows"], results["2000 validation rows"]
    assert few["failed"] == many["failed"] == 0
    assert many["test"][-1] < many["test"][0] - 0.05
    assert np.median(many["penalties"][:6]) < np.median(many["penalties"][6:]) / 10
    assert few["validation"][-1] < many["validation"][-1] and few["test"][-1] > many["test"][-1]


def check_influence(results):
    predicted, flipped = results["predicted"], results["flipped"]
    assert results["failed"] == 0 and np.corrcoef(predicted, results["refitted"])[0, 1] > 0.97
    assert predicted[flipped].mean() < np.quantile(predicted[~flipped], 0.1)


def check_linear_probes(results):
    untrained, trained = results["probes"]["untrained"], results["probes"]["trained"]
    assert untrained["failed"] == trained["failed"] == 0
    assert trained["error"][-1] < trained["error"][0] / 2 < untrained["error"][-1] / 2
    assert trained["error"][-1] == pytest.approx(results["network_error"], abs=0.03)


def check_few_shot(results):
    error = results["error"]["new images of digits 0 to 6"]
    assert results["failed"] == 0 and error[-1] < 0.6 * error[0]


def check_prediction(results):
    study, prediction = results["study"], results["prediction"]
    assert np.all(np.abs(prediction.risk - study.risk) < 4 * study.stderr)
    assert results["best_lam_by_prediction"][0] > results["best_lam_by_prediction"][1]


def check_sur_candes(results):
    for found in results["inflation"].values():
        for name, value in found["published"].items():
            assert found[name] == pytest.approx(value, rel=0.12)
    none, some = results["existence"].values()
    assert none["undecided"] == some["undecided"] == 0
    assert none["threshold"] == pytest.approx(0.5) and 0.3 < some["threshold"] < 0.35
    np.testing.assert_allclose(none["exists"], none["cover"], atol=0.2)
    narrowest, *_, widest = some["exists"][np.argsort(some["ratio"])]
    assert narrowest > 0.8 and widest < 0.2


def check_published_certificates(results):
    bounds = {name: found["bound"] for name, found in results["ours"].items()}
    assert bounds["randomised, optimised"] < bounds["randomised, around the fit"]
    assert all(found["test_error"] < found["bound"] < 0.5 for found in results["ours"].values())


def check_lasso_against_ridge(results):
    lasso, ridge = results["sparse"]["lasso"], results["sparse"]["ridge"]
    assert lasso["failed"] == ridge["failed"] == 0 and lasso["largest_relative_gap"] < 1e-9
    assert lasso["error"][0] == pytest.approx(results["least_squares"][0], rel=0.3)
    assert lasso["error"][-1] < ridge["error"][-1]
    assert results["rotated"]["lasso"]["error"][-1] > results["rotated"]["ridge"]["error"][-1]


SCRIPTS = sorted({path.stem for path in FOLDER.glob("*.py")} - {"harness", "network"})


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_quick_mode(name, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--seed", "1", "--out", str(tmp_path)])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    record = je.io.restore(tmp_path / f"{name}.json")
    assert record.seed == 1 and record.settings == {"experiment": name, "quick": True}
    printed = capsys.readouterr().out
    assert all(f"{key}:" in printed for key in record.results)
    globals()[f"check_{name}"](record.results)
