"""The `chart` of a matplotlib figure, and PIL's images."""

import pytest

from immure import Rich, Sandbox

pytestmark = pytest.mark.suite("clients")


@pytest.fixture(scope="module")
def science(module_home):
    pytest.importorskip("matplotlib")
    with Sandbox({"limits": {"output": "256K"}}) as box:
        box.run_code("import datetime, numpy as np, pandas as pd, matplotlib.pyplot as plt")
        box.run_code("plt.rcParams['figure.figsize'] = 2, 2")
        yield box


@pytest.fixture
def chart(science):
    def chart(code):
        result = science.run_code(f"{code};")
        assert result.error is None, result.error
        (figure,) = result.results
        assert figure.png
        return figure.chart

    return chart


def test_a_line_has_its_points_units_and_scales_and_no_guides(chart):
    found = chart("""plt.plot([1, 2, 3], [10, np.nan, 1000], label="up"); plt.plot([1, 2], [5, 5]); plt.axhline(3)
plt.yscale("log"); plt.xlabel("Time (s)"); plt.ylabel("f(x) [m/s]"); plt.title("T")""")
    assert found["elements"] == [
        {"label": "up", "points": [[1, 10], [2, None], [3, 1000]]},
        {"label": "Line 1", "points": [[1, 5], [2, 5]]},
    ]
    names = ("type", "title", "x_unit", "y_unit", "x_scale", "y_scale")
    assert [found[name] for name in names] == ["line", "T", "s", "m/s", "linear", "log"]
    assert len(found["x_ticks"]) == len(found["x_tick_labels"]) > 1


@pytest.mark.parametrize(
    "code",
    [
        "plt.scatter([datetime.date(2024, 3, day) for day in (1, 2)], [1, 2])",
        "pd.Series([1, 2, 3], pd.date_range('2024-03-01', periods=3)).plot()",
    ],
)
def test_dates_come_as_iso_text(chart, code):
    found = chart(code)
    assert (found["x_scale"], found["x_ticks"][0][:5]) == ("datetime", "2024-")
    assert [x[:19] for x, _ in found["elements"][0]["points"][:2]] == ["2024-03-01T00:00:00", "2024-03-02T00:00:00"]


@pytest.mark.parametrize(
    ("code", "bars"),
    [
        ("plt.bar(['a', 'b'], [2, 2], yerr=1, capsize=2)", [("a", "Group 0", 2), ("b", "Group 0", 2)]),
        ("plt.barh(['a', 'b'], [1, -3], label='g')", [("a", "g", 1), ("b", "g", -3)]),
        ("plt.bar([2020, 2030], [1, 2], label='g')", [("2020", "g", 1), ("2030", "g", 2)]),
        ("plt.hist([0, 1, 4], bins=2, label='g')", [("1", "g", 2), ("3", "g", 1)]),
        (
            "pd.DataFrame({'p': [1, 2], 'q': [3, 4]}, ['a', 'b']).plot.bar()",
            [("a", "p", 1), ("b", "p", 2), ("a", "q", 3), ("b", "q", 4)],
        ),
    ],
)
def test_each_bar_has_its_category_group_and_value(chart, code, bars):
    assert [(each["label"], each["group"], each["value"]) for each in chart(code)["elements"]] == bars


@pytest.mark.parametrize(
    "options", ["", "patch_artist=True, notch=True", "orientation='horizontal', showmeans=True, patch_artist=True"]
)
def test_a_box_has_its_quartiles_and_outliers(chart, options):
    found = chart(f"plt.boxplot([[-50, 1, 2, 3, 4, 5, 6, 7, 90], [5, 5]], tick_labels=['a', 'b'], {options})")
    assert found["type"] == "box_and_whisker"
    assert [list(each.values()) for each in found["elements"]] == [
        ["a", 1, 2, 4, 6, 7, [-50, 90]],
        ["b", 5, 5, 5, 5, 5, []],
    ]


def test_several_plots_are_a_superchart(chart):
    found = chart("""figure, (a, b, c) = plt.subplots(1, 3); figure.suptitle("All")
a.pie([3, 1], labels=["x", "y"], shadow=True); figure.colorbar(b.scatter(["p", "q"], [1, 2], c=[1, 2]))
c.imshow([[1]])""")
    pie, scatter, image = found["elements"]
    assert (found["type"], found["title"], image["type"]) == ("superchart", "All", "unknown")
    assert pie["elements"] == [{"label": "x", "angle": 270, "radius": 1}, {"label": "y", "angle": 90, "radius": 1}]
    assert (scatter["x_scale"], scatter["elements"][0]["points"]) == ("categorical", [["p", 1], ["q", 2]])


def test_a_figure_whose_data_is_too_large_keeps_its_image(chart):
    assert chart("plt.plot(np.arange(50_000))") is None


@pytest.mark.parametrize("forged", ["[]", "{", "[" * 100_000, b"{}"], ids=range(4))
def test_a_chart_that_is_no_object_is_none(forged):
    assert Rich({"application/x-chart+json": forged}).chart is None


def test_pils_show_gives_a_result(science):
    shown = science.run_code(
        "from PIL import Image\nimage = Image.new('RGB', (2, 2))\nimage.show(); image.save('a.png')"
    )
    assert [each.png[:4] for each in shown.results] == [b"\x89PNG"]
