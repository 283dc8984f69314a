"""The monitor's arithmetic, and what it makes of Serve's states."""

import random
from contextlib import nullcontext

import pytest

from rayllm import SetupError
from rayllm.deployments.cluster import monitor
from rayllm.deployments.cluster.monitor import IngressLoad, Report, Reports
from rayllm.deployments.cluster.status import DeploymentStatus, http_host, read_status
from rayllm.deployments.executor.placement import fits
from rayllm.deployments.settings import AppSettings
from rayllm.engine.core import Stats

TWO_RUNNING = DeploymentStatus({"RUNNING": 2}, 40, False, "ok", None)


def test_counts_add_up_and_outlast_their_process_and_loads_do_not(monkeypatch):
    reports = Reports()
    for origin, tokens in ("a", 5), ("b", 7), ("a", 6), ("a", 6):
        reports.add(Report(origin, {("tokens", "m"): [tokens]}, engine={"m": Stats(running=1)}))
    assert reports.totals == {("tokens", "m"): [13]} and len(reports.load("m").engines) == 2
    monkeypatch.setattr(monitor, "STALE_S", 0)
    monkeypatch.setattr(monitor, "FORGOTTEN_S", 0)
    reports.forget_old()
    assert reports.totals == {("tokens", "m"): [13]} and not reports.load("m").engines and not reports.latest


@pytest.mark.parametrize("busy", [1, 3, 8])
def test_eight_ingresses_never_admit_more_than_one_would_and_even_one_can_fill_most_of_it(busy):
    rng, reports = random.Random(0), Reports()
    calls, allowances = [0] * 8, [None] * 8

    def report(index):
        load = IngressLoad(calls[index], 0, 20, allowances[index])
        reports.add(Report(str(index), {}, ingress={"m": load}))
        allowances[index] = reports.grant("m", load, TWO_RUNNING).allowance

    for index in [*range(8)] * 3:
        report(index)
    assert min(allowances) > 0
    for _ in range(1000):
        report(rng.randrange(8))
        index = rng.randrange(busy)
        calls[index] = max(calls[index], allowances[index])
        assert sum(calls) <= 100
    assert sum(calls) >= 100 - (8 - busy)


@pytest.mark.parametrize(
    ("status", "trigger", "states", "shortage", "health", "problem"),
    [
        ("HEALTHY", "", [], None, "ok", None),
        ("UPSCALING", "", ["STARTING"], "No room.", "starting", "No room."),
        ("UPDATING", "", ["STARTING"], None, "starting", "The cause."),
        ("UNHEALTHY", "HEALTH_CHECK_FAILED", ["STARTING"], None, "starting", "The cause."),
        ("UNHEALTHY", "REPLICA_STARTUP_FAILED", ["STARTING"], None, "failed", "The cause."),
        ("DEPLOY_FAILED", "", [], None, "failed", "The cause."),
        ("DEPLOY_FAILED", "", ["RUNNING"], None, "ok", None),
    ],
)
def test_health(status, trigger, states, shortage, health, problem):
    details = {
        "status": status,
        "status_trigger": trigger,
        "message": "Traceback\nrayllm.errors.SetupError: The cause.",
    }
    details |= {"replicas": [{"state": state} for state in states], "deployment_config": {"max_ongoing_requests": 1}}
    found = read_status(details, shortage)
    assert (found.health, found.problem) == (health, problem)


@pytest.mark.parametrize(
    ("location", "http", "is_refused"),
    [
        ("EveryNode", {"host": "0.0.0.0"}, True),
        ("HeadOnly", {"host": "::1"}, False),
        ("Disabled", {"host": "::"}, False),
    ],
)
def test_an_ingress_with_no_key_starts_only_on_loopback(location, http, is_refused):
    details = {"proxy_location": location, "http_options": http, "applications": {"llm": {"route_prefix": "/"}}}
    with pytest.raises(SetupError, match="no API key") if is_refused else nullcontext():
        AppSettings.parse({"models": [{"model": "m"}]}).check_exposure(http_host(details, "llm"))


def test_a_bundle_needs_its_gpus_on_one_node():
    assert not fits([{"GPU": 4}], [{"GPU": 2}, {"GPU": 2}]) and fits([{"GPU": 2}] * 2, [{"GPU": 2}, {"GPU": 2}])
