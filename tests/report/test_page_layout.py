"""Checks the page's layout in a real browser, on made-up plot data."""

from ucan_dist import Config
from ucan_dist.records import SNAPSHOTS, DomainReport, Report, RowCounts
from ucan_dist.report.facts import Facts
from ucan_dist.report.page import draw_page
from ucan_dist.report.plot_data import DomainPlot, Plane, PlotData


def page_with(num_domains, dimension):
    verdicts = ["target"] + ["verified"] * (num_domains - 1)
    domains = {
        f"city{number}": DomainReport(rows=1, verdict=verdict, reason="", start="")
        for number, verdict in enumerate(verdicts)
    }
    report = Report(
        release="R",
        aligned="aligned",
        target="city0",
        dimension=dimension,
        ranking="cosine",
        rows=RowCounts(read=num_domains, indexed=num_domains, rejected=0),
        rejected={},
        domains=domains,
        seconds={},
        traffic={},
    )
    frames = len(SNAPSHOTS) + 3
    plot = DomainPlot(points=[[0, 0]] * frames, labels=[], means=[[1] * dimension] * 2)
    plot_data = PlotData(
        columns=[],
        dimensions=list(range(dimension)),
        planes=[Plane(centre=[], axes=[], variance=1, at_home=0)] * frames,
        mixed=0,
        domains=dict.fromkeys(domains, plot),
    )
    return draw_page(Facts(report, Config(input="in", output="out").as_json(), {}, plot_data))


def test_the_heatmaps_rows_line_up_with_the_domains_names(look, tmp_path):
    for num_domains, dimension in [(3, 8), (3, 256), (40, 16), (40, 256)]:
        file = tmp_path / f"{num_domains}-{dimension}.html"
        file.write_bytes(page_with(num_domains, dimension))
        page = look(file)
        name_height = page.locator("#means button").first.bounding_box()["height"]
        heights = [canvas.bounding_box()["height"] for canvas in page.locator("#means canvas").all()]
        assert heights == [num_domains * name_height] * 2
