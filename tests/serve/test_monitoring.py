"""What an operator sees: the metrics, the alert rules in the docs, and the log of refused requests."""

import asyncio
import re
import shutil
import subprocess
import time

import pytest
import stub_releases
import yaml
from local_front import QUERY, with_front
from paths import ROOT
from served import twin

import ucan_dist
from ucan_dist.serve import refusal_log

PAGE = (ROOT / "docs/monitoring.md").read_text()
RULES = re.search(r"```yaml\n(groups:.*?)```", PAGE, re.DOTALL)[1]
SECRET = "s3cr3t"


def test_the_metrics_describe_the_release_in_use_and_those_held_back_since(stored):
    stub_releases.build(stored.output, held_back=["Worse."])
    before = time.time()
    name = twin(stored.folder, stored.old)
    report = ucan_dist.load(stored.folder, name).report

    async def test(front):
        await front.switch(name)
        assert 0 < await front.metric("ucan_release_age_seconds") < time.time() - before + 0.001
        assert await front.metric("ucan_release_info", release=name, space=report.space) == 1
        assert await front.metric("ucan_release_rows") == report.rows.indexed
        assert await front.metric("ucan_release_rows", verdict="verified") == report.domains["south"].rows
        verdicts = ("target", "verified", "unverified", "failed")
        assert [await front.metric("ucan_release_domains", verdict=verdict) for verdict in verdicts] == [1, 1, 0, 0]
        stub_releases.build(stored.output)
        for count in (0, 1):
            while await front.metric("ucan_releases_held_back") != count:
                await asyncio.sleep(0.01)
            if not count:
                stub_releases.build(stored.output, held_back=["Worse."])

    with_front(stored.folder, test, poll_seconds=0.005)


def test_the_docs_name_every_metric_and_their_rules_select_live_series(stored):
    async def test(front):
        await front.search()
        return await front.samples()

    samples = with_front(stored.folder, test)
    families = {re.sub(r"_(bucket|count|sum)$", "", sample.name) for sample in samples}
    assert set(re.findall(r"`(ucan_\w+)", PAGE)) == families
    expressions = " ".join(rule["expr"] for rule in yaml.safe_load(RULES)["groups"][0]["rules"])
    for name, selector in re.findall(r"(ucan_\w+)(\{.*?\})?", expressions):
        series = [sample.labels for sample in samples if sample.name == name]
        equal, labels = dict(re.findall(r'(\w+)="(.*?)"', selector)), set(re.findall(r"(\w+)[=!]", selector))
        assert any(equal.items() <= found.items() and labels <= found.keys() for found in series), name + selector


def test_promtool_finds_that_each_alert_fires_on_its_fault_and_no_other(tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("There is no promtool on PATH to check the alert rules with.")
    rows, failed = 'ucan_release_rows{verdict="verified"}', 'ucan_release_domains{verdict="failed"}'
    served, errors = (f'ucan_requests_total{{route="/search",status="{status}"}}' for status in (200, 503))
    healthy = {
        "ucan_ready": "1x60",
        "ucan_release_age_seconds": "86400+60x60",
        "ucan_releases_held_back": "0x60",
        "ucan_release_refused": "0x60",
        "ucan_store_reachable": "1x20 0 1x38",
        failed: "0x60",
        rows: "1000x20 950x39",
        served: "0+600x60",
        errors: "0+1x60",
    }
    faults = {
        "UcanNotReady": {"ucan_ready": "0x60"},
        "UcanNotScraped": {"ucan_ready": "stale"},
        "UcanReleaseStale": {"ucan_release_age_seconds": "180000+60x60"},
        "UcanReleaseHeldBack": {"ucan_releases_held_back": "1x60"},
        "UcanReleaseRefused": {"ucan_release_refused": "1x60"},
        "UcanStoreUnreachable": {"ucan_store_reachable": "0x60"},
        "UcanDomainsFailed": {failed: "2x60"},
        "UcanRowsLost": {rows: "1000x20 700x39"},
        "UcanRequestsFailing": {errors: "0+60x60"},
    }
    assert faults.keys() == {rule["alert"] for rule in yaml.safe_load(RULES)["groups"][0]["rules"]}
    tests = [
        {
            "input_series": [{"series": name, "values": values} for name, values in (healthy | fault).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "55m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
            "interval": "1m",
        }
        for alert, fault in (faults | {None: {}}).items()
    ]
    (tmp_path / "rules.yaml").write_text(RULES)
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", "tests.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_refusal_is_logged_with_nothing_that_its_caller_wrote(stored, monkeypatch):
    monkeypatch.setenv("UCAN_TOKEN", f"{SECRET}-right")
    right, wrong = ([(b"authorization", f"Bearer {SECRET}-{word}".encode())] for word in ("right", "wrong"))

    async def test(front):
        await front.call(f"/search?token={SECRET}", QUERY, headers=wrong)
        await front.call("/search", QUERY | {"id": SECRET}, headers=right, client=(f"fe80::1%{SECRET}", 1))
        await front.call("/search", QUERY | {"release": SECRET}, headers=right, client=(f"{SECRET}\nRefused", 1))
        await front.call(f"/{SECRET}\nRefused", method=SECRET, headers=right, client=None)
        await front.call("/search", QUERY, headers=right)
        return (await front.status())[2]

    assert with_front(stored.folder, test) == [
        "Refused POST /search from 127.0.0.1: status 401, the token is missing or wrong.",
        "Refused POST /search from fe80::1: status 400, the request is invalid.",
        "Refused POST /search from an unknown address: status 409, the release or space is not the one asked for.",
        "Refused a request to an unknown path from an unknown address: status 404, there is no such route.",
    ]


def test_a_flood_of_refusals_is_counted_in_few_lines(stored, monkeypatch):
    monkeypatch.setattr(refusal_log, "SUMMARY_SECONDS", 0)

    async def test(front):
        stranger = [(b"host", b"example.test")]
        for number in range(500):  # None of these waits, so they all come before the summary.
            await front.call(f"/{number}", headers=stranger, client=(f"10.0.{number // 256}.{number % 256}", 1))
        while front._log._further:
            await asyncio.sleep(0)
        return (await front.status())[2], await front.metric("ucan_requests_total", status="403")

    (first, summary), count = with_front(stored.folder, test)
    assert (count, "from 10.0.0.0" in first) == (500, True)
    assert summary.startswith("Refused 499 more requests to an unknown path, the last from 10.0.1.243: status 403")
