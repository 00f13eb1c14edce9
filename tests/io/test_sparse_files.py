"""Files are read, and the commands run, on the nonzeros alone."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

import jaxerm as je
from jaxerm._core import arrays
from jaxerm.cli import main

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 40)) * (RANDOM.random((60, 40)) < 0.03)
X[:, 0], X[:, 5], X[0, -1] = 1e6 + RANDOM.normal(size=60), 0, 1
Y = np.sign(X[:, 0] - 1e6 + RANDOM.normal(size=60))
TABLE = "a,colour,b,y\n0,red,1,u\n2,blue,0,v\n0,,3,v\n5,green,,u\n0,green,0,u\n1,red,1,v\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXERM_NO_CACHE", "1")
    monkeypatch.setattr(arrays, "_FEW_ENTRIES", 0)
    dump_svmlight_file(X, Y, path := str(tmp_path / "data.svm"), zero_based=False)
    return path


def test_each_format_gives_its_dense_values(file, tmp_path):
    (table := tmp_path / "table.csv").write_text(TABLE)
    np.savez(archive := tmp_path / "data.npz", X=X, y=Y)
    for path, options in {file: {"drop": "3"}, table: {"missing": "drop"}, archive: {}}.items():
        dense, found = (je.io.load(path, path, sparse=each, **options) for each in (False, True))
        assert isinstance(found[2], sp.csr_array)
        assert found[2].nnz == np.count_nonzero(dense[2])
        assert_array_equal(found[2].toarray(), dense[2])
        assert_array_equal(found[3], dense[3])
    with pytest.raises(ValueError, match="line 4, column 'colour': the value is missing"):
        je.io.load(table, sparse=True)


def test_the_limit_is_on_the_form_that_is_stored(tmp_path):
    (path := tmp_path / "data.svm").write_text("1 1:2\n-1 900:1\n" * 500)
    assert je.io.load(path, sparse=None, limit=10**6)[0].nnz == 1000
    with pytest.raises(ValueError, match="as a dense array"):
        je.io.load(path, limit=10**6)
    path.write_text("1 1:2\n-1 2000000000:1\n")
    with pytest.raises(ValueError, match="as a sparse array"):
        je.io.load(path, sparse=True)


def test_only_full_columns_are_centred():
    found = je.features.standardize(sp.csr_array(X))(sp.csr_array(X)).toarray()
    assert_allclose(found.std(0), X.any(0))
    assert_allclose(found[:, 0].mean(), 0, atol=1e-9)
    assert_array_equal(found[:, 1:] == 0, X[:, 1:] == 0)


def run(command, file, folder, *options):
    assert main([command, file, "--out", str(folder), "--dtype", "float64", *options]) == 0
    return je.io.restore(folder / "results.json").results


@pytest.mark.slow
def test_a_sweep_does_not_depend_on_the_form(file, tmp_path, capsys):
    found = run("sweep", file, tmp_path / "sparse", "--count", "4")
    assert "sparse with" in capsys.readouterr().out
    dense = run("sweep", file, tmp_path / "dense", "--count", "4", "--no-sparse")
    assert_allclose(found["coefficients"], dense["coefficients"], rtol=1e-3)
    assert_allclose(found["intercept"], dense["intercept"], rtol=1e-4)


@pytest.mark.slow
def test_certify_reports_the_classifier_that_it_bounds(file, tmp_path):
    found = run("certify", file, tmp_path, "--lam", "0.01")
    rows = found["rows"]["holdout"]
    errors = np.sign(X[rows] @ found["coefficients"] + found["intercept"]) != Y[rows]
    assert_allclose(found["holdout"].empirical_error, errors.mean())


@pytest.mark.slow
def test_a_study_that_was_begun_dense_resumes_dense(file, tmp_path, capsys):
    options = "--sizes", "64", "--replicates", "4"
    dense = run("study", file, tmp_path / "dense", *options, "--no-sparse")
    again = run("study", file, tmp_path / "dense", *options)
    assert "Resuming: 2 of 2" in capsys.readouterr().out
    assert again["data"]["scaling"] == dense["data"]["scaling"]
    found = run("study", file, tmp_path / "sparse", *options)
    assert "not centred" in found["data"]["scaling"]
    assert_allclose(found["proposition4"].R, 1)
