"""Which applications of a running Serve stop `rayllm serve`."""

import pytest

from rayllm import SetupError
from rayllm.deployments.cluster.launch import check_nothing_is_replaced

ARGS = {"models": [{"model": "new"}]}
CONFIG = {"applications": [{"name": "llm", "args": ARGS}]}


def serving(name, source, args=None, status="RUNNING"):
    application = {"source": source, "status": status, "deployed_app_config": args and {"args": args}}
    return {"applications": {name: application}}


@pytest.mark.parametrize(
    "details",
    [
        serving("llm", "declarative", {"models": [{"model": "old"}]}),
        serving("llm", "imperative"),
        serving("other", "declarative", ARGS),
    ],
)
def test_one_that_would_be_lost_is_named(details):
    (name,) = details["applications"]
    with pytest.raises(SetupError, match=f"already serves the application '{name}'"):
        check_nothing_is_replaced(CONFIG, details)


def test_the_same_one_an_untouched_one_and_one_that_is_going_are_no_obstacle():
    check_nothing_is_replaced(CONFIG, serving("llm", "declarative", ARGS))
    check_nothing_is_replaced(CONFIG, serving("other", "imperative"))
    check_nothing_is_replaced(CONFIG, serving("llm", "declarative", status="DELETING"))
