"""A sweep's plot and warning, where one point is far ahead of the others."""

from matplotlib.figure import Figure

from twostroke.bench.sweep import pareto

SPEEDS = (568, 28, 21, 17, 16, 12)
POINTS = [
    pareto.Point(f"TP4 to TP8, length {n % 4}", n, 4 * speed, speed, 100 / speed, 1.0, 3.0, True, 0, "")
    for n, speed in enumerate(SPEEDS)
]


def test_the_legend_is_on_the_page_and_the_points_are_apart(monkeypatch, tmp_path):
    pages = []
    monkeypatch.setattr(Figure, "savefig", lambda page, _: pages.append(page))
    pareto.draw(POINTS, "model", tmp_path / "plot.png")
    (page,) = pages
    page.draw_without_rendering()
    assert all(page.bbox.contains(*corner) for corner in page.legends[0].get_window_extent().corners())
    places = [page.axes[0].transData.transform((speed, 0))[0] for speed in SPEEDS]
    assert places[1] - places[-1] > 0.15 * page.axes[0].bbox.width


def test_more_concurrencies_are_advised_only_where_few_were_measured():
    assert ["1 of the 6 measured points" in line for line in pareto.warnings(POINTS)] == [True, True]
    assert ["add concurrencies" in line for line in pareto.warnings(POINTS[:4])] == [True, True]
