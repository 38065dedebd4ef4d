"""The Grafana dashboard, against the metrics of a real server."""

import json
import re
from collections import defaultdict

import promql_parser
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.programs import ROOT
from tests.service.process import ready

DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
ADDED_BY_PROMETHEUS = {"instance", "job"}


@pytest.fixture(scope="module")
def exposed():
    """The labels of each metric, after a call that works and one that does not."""
    with ready("--demo") as (_, client):
        body = client.get("/v1/modules/digits/methods/forward/example_inputs").content
        assert client.post("/v1/modules/digits/forward", content=body).status_code == 200
        assert client.post("/v1/modules/digits/forward", json={"inputs": []}).status_code == 400
        families = text_string_to_metric_families(client.get("/metrics").text)
    labels = defaultdict(set)
    for sample in (sample for family in families for sample in family.samples):
        labels[sample.name] |= sample.labels.keys() | ADDED_BY_PROMETHEUS
    return dict(labels)


def unknown(query, legend, exposed):
    """The metrics and labels that a query and its legend name, and the server does not expose."""
    metrics, labels = set(), set(re.findall(r"{{(\w+)}}", legend))

    def visit(node):
        selector = getattr(node, "vector_selector", node)
        if isinstance(selector, promql_parser.VectorSelector):
            metrics.add(selector.name)
            labels.update(matcher.name for matcher in selector.matchers.matchers)
        elif isinstance(node, promql_parser.AggregateExpr) and node.modifier:
            labels.update(node.modifier.labels)

    promql_parser.walk(promql_parser.parse(query.replace("$__rate_interval", "1m")), visit)
    assert metrics
    return {name for metric in metrics for name in (labels - exposed[metric] if metric in exposed else [metric])}


def test_the_panels_query_only_what_exists(exposed):
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert targets
    for target in targets:
        assert unknown(target["expr"], target.get("legendFormat", ""), exposed) == set(), target["expr"]


def test_the_variables_query_only_what_exists(exposed):
    (query,) = (variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    assert label in exposed[metric]


def test_a_wrong_name_would_be_caught(exposed):
    query = 'sum by (colour) (rate(torchless_calls_total{size="1"}[1m])) / torchless_nothing'
    assert unknown(query, "{{shape}}", exposed) == {"colour", "size", "shape", "torchless_nothing"}
