"""Test the flags for losses and monotonic constraints."""

import numpy as np
import pandas as pd
import pytest

import mlprune

pytestmark = pytest.mark.usefixtures("report_stub")


@pytest.fixture
def claims(cli, rng):
    frame = pd.DataFrame({"Age": rng.uniform(18, 80, 800), "Years": rng.uniform(0.1, 1, 800)})
    frame["claims"] = rng.poisson(frame.Years * 120 / frame.Age)
    frame.to_csv("claims.csv", index=False)
    return frame


def test_counts_suggest_the_poisson_loss(cli, claims, data_path):
    assert "--loss poisson" in cli("fit", "claims.csv", "--target", "claims").stdout
    assert "--loss poisson" not in cli("fit", data_path, "--target", "y").stdout


def test_constrained_rate_model_is_fitted_and_predicts(cli, claims):
    flags = ["--loss", "poisson", "--exposure", "years", "--monotonic-cst", "age=-1"]
    result = cli("fit", "claims.csv", "--target", "claims", "--inputs", "age", *flags, "--out", "m")
    result.assert_success()
    assert "relative Poisson deviance" in result.stdout
    assert mlprune.load("m/model.npz").monotonic_cst == {"Age": -1}
    predictions = cli("predict", "m/model.npz", "claims.csv").parse_csv()["claims"]
    assert predictions.sum() == pytest.approx(claims.claims.sum(), rel=1e-3)
    rates = (predictions / claims.Years)[claims.Age.argsort()]
    assert np.diff(rates).max() < 1e-6


def test_each_quantile_gets_a_column(cli, data_path):
    flags = ["--loss", "quantile", "--quantile", "0.1,0.9", "--json", "--out", "m"]
    record = cli("fit", data_path, "--target", "y", *flags).parse_json()
    assert record["loss"] == "quantile"
    predictions = cli("predict", "m/model.npz", data_path).parse_csv()
    assert predictions.columns.tolist() == ["y q0.1", "y q0.9"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--loss", "gamma"], "needs a positive target"),
        (["--loss", "poisson", "--task", "classification"], "--loss applies only to regression"),
        (["--loss", "poisson", "--exposure", "claims"], "both --target and --exposure"),
        (["--monotonic-cst", "age"], "pairs such as age=-1"),
    ],
)
def test_invalid_flags_are_reported(cli, claims, flags, message):
    cli("fit", "claims.csv", "--target", "claims", *flags).assert_error(message)
