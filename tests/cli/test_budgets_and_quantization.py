"""The flags for size and cost budgets, and for quantized export."""

from pathlib import Path


def test_fit_respects_cost_and_parameter_budgets(cli, data_path):
    budget_flags = ["--feature-costs", "A=5,b=2.5", "--max-cost", "6", "--max-parameters", "12"]
    record = cli("fit", data_path, "--target", "y", *budget_flags, "--json").parse_json()
    assert record["kept"] == ["a", "color"]
    assert record["after"]["price"] == 6
    assert record["after"]["n_parameters"] <= 12


def test_feature_cost_without_value_is_rejected(cli, data_path):
    cli("fit", data_path, "--target", "y", "--feature-costs", "a").assert_error("pairs such as")


def test_quantized_export_requires_data_and_reports_flash_size(cli, model_path, data_path):
    arguments = ["export", model_path, "--dtype", "int8", "--out", "model.c"]
    cli(*arguments).assert_error("requires --data")
    assert "bytes of flash" in cli(*arguments, "--data", data_path).stdout
    assert "MLPRUNE_COLOR_RED 1" in Path("model.h").read_text()
