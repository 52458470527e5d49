"""Comparing a release with the current one and drawing its page, as the last step of building it."""

from collections.abc import Mapping

from ucan_dist.errors import debugging, first_line
from ucan_dist.index.shard import Shard
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.request import Request
from ucan_dist.records import PAGE, Report
from ucan_dist.release.manifest import CURVES, PLOT_DATA
from ucan_dist.report.curves import page_curves
from ucan_dist.report.facts import Facts, earlier_facts
from ucan_dist.report.losses import compare_reports
from ucan_dist.report.page import draw_page
from ucan_dist.report.plot_data import PlotData


def with_page(
    request: Request, job: Job, report: Report, shards: Mapping[str, list[Shard]], files: Mapping[str, bytes]
) -> tuple[Report, dict[str, bytes]]:
    """Return the finished report and the page's file. `files` has the release's plot data and curves, if any.

    A release that serves well is not lost for want of its page, so a failure to draw it is only a warning.
    """
    earlier = earlier_facts(request.output, request.output.current())
    if earlier:
        report = report.model_copy(update={"comparison": compare_reports(earlier.report, report)})
    try:
        facts = Facts(
            report,
            job.config.as_json(),
            shards,
            PlotData.model_validate_json(files[PLOT_DATA]) if PLOT_DATA in files else None,
            earlier,
            curves=page_curves(files.get(CURVES)),
        )
        return report.model_copy(update={"has_page": True}), {PAGE: draw_page(facts)}
    except Exception as error:
        if debugging():
            raise
        job.progress.note(
            f"Warning: the release will have no {PAGE}, since drawing it failed. {type(error).__name__}: "
            f"{first_line(error)} `ucan report OUTPUT --html FILE` tries again."
        )
        return report, {}
