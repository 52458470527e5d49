"""Lists a finished search as a table, with a row for each trial of each domain."""

from collections.abc import Mapping
from typing import Any

from ucan_dist.align.training.search import SuccessiveHalving
from ucan_dist.records import DomainReport


def chosen_trial(search: SuccessiveHalving, domain: str, report: DomainReport) -> int | None:
    """Return the trial that the domain's map comes from, or None if it kept a start that was not among the trials.

    A winner that is in the end not trained, or whose training goes wrong, gives way to the start.
    """
    if report.alpha is not None:
        return search.winner(domain)
    return next((trial for trial, candidate in enumerate(search.candidates) if not candidate.trains), None)


def trial_rows(search: SuccessiveHalving, reports: Mapping[str, DomainReport]) -> list[dict[str, Any]]:
    """Return the rows of the release's table of trials. A row has the trial's scores at the last rung it reached."""
    rows = []
    for domain in sorted(search.domains):
        chosen = chosen_trial(search, domain, reports[domain])
        for trial, candidate in enumerate(search.candidates):
            results = search.results(trial, domain)
            last = results[-1] if results else None
            state = "finished" if len(results) == len(search.schedule.rung_steps) else "stopped"
            state = "skipped" if domain in search.skipped else state
            rows.append(
                {
                    "domain": domain,
                    "trial": trial,
                    "params": candidate.params(),
                    "objective": last and last.objective,
                    "chosen": trial == chosen,
                    "state": (last and last.fault) or state,
                    "step": last and last.step,
                    "rungs": [{"step": result.step, "objective": result.objective} for result in results],
                    **(last.metrics if last else {}),
                }
            )
    return rows
