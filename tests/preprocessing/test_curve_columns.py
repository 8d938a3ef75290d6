from surrogates.preprocessing.curve_columns import find_curves, format_step_column


def test_curves_are_found_by_name_and_ordered_by_step():
    names = ["[step]", "sick[10]", 3, "mean [energy] of wolves[0.5]", "sick[2]", "mass [kg]", "sick[0]_sd"]
    assert find_curves(names) == {
        "sick": {2: "sick[2]", 10: "sick[10]"},
        "mean [energy] of wolves": {0.5: "mean [energy] of wolves[0.5]"},
    }
    assert list(find_curves(names)["sick"]) == [2, 10]


def test_a_step_column_uses_fixed_point_notation():
    names = [format_step_column("y", step) for step in (0, 100, 2.0, 0.1 + 0.2, 1e-5, 10**7)]
    assert names == ["y[0]", "y[100]", "y[2]", "y[0.3]", "y[0.00001]", "y[10000000]"]
