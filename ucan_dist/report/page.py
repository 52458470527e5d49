"""A release's report as one HTML page that needs nothing else."""

from html import escape

from ucan_dist.report.facts import Facts
from ucan_dist.report.text import render


def draw_page(facts: Facts) -> bytes:
    report = facts.report.model_copy(update={"reused": None})
    return f'<!doctype html><meta charset="utf-8"><pre>{escape(render(report, full=True))}</pre>'.encode()
