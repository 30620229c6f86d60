"""The files that other programs read: Grafana's dashboard and Ray's cluster configs."""

import json
import math
import re
import subprocess
from importlib.metadata import distribution
from urllib.parse import urlencode

import jsonschema
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkout import REPOSITORY
from tests.support.clusters import Server, wait_for
from tests.support.programs import require
from twostroke.cluster.settings import flag_name
from twostroke.deploy.config import FIELDS

DASHBOARD = json.loads((REPOSITORY / "deploy/grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


def test_the_dashboard_names_only_metrics_that_are_exported(cluster):
    exported = {family.name for family in text_string_to_metric_families(cluster.request("/metrics")[1])}
    named = set(re.findall(r"(?:vllm:|twostroke_)\w+", json.dumps(DASHBOARD)))
    assert named and {re.sub("_(total|bucket)$", "", name) for name in named} <= exported


@pytest.fixture
def prometheus(cluster, tmp_path):
    scrape = {"job_name": "twostroke", "static_configs": [{"targets": [cluster.url.removeprefix("http://")]}]}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]})
    )
    command = [
        require("prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]
    with open(tmp_path / "log", "w") as log, subprocess.Popen(command, cwd=tmp_path, stderr=log) as process:
        try:
            found = wait_for(
                lambda: re.search(r"Listening on.* address=(127.0.0.1:\d+)", (tmp_path / "log").read_text())
            )
            wait_for(lambda: "ready to receive" in (tmp_path / "log").read_text())
            yield Server(f"http://{found[1]}", "")
        finally:
            process.terminate()


def test_every_query_of_the_dashboard_has_an_answer_in_prometheus(cluster, prometheus):
    def answered(target):
        query = target["expr"].replace("$model", "tiny").replace("$__rate_interval", "5m")
        series = prometheus.get("/api/v1/query?" + urlencode({"query": query}))["data"]["result"]
        labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        return series and all(math.isfinite(float(one["value"][1])) and labels <= set(one["metric"]) for one in series)

    def unanswered():
        cluster.complete()  # rates need traffic between two scrapes
        return [target["expr"] for target in TARGETS if not answered(target)]

    wait_for(lambda: not unanswered(), unanswered, timeout=60, interval=0.5)


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-aws.yaml"])
def test_a_ray_config_fits_rays_schema_and_our_flags(name):
    config = yaml.safe_load((REPOSITORY / "deploy" / name).read_text())
    jsonschema.validate(
        config, json.loads(distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    )
    assert set(re.findall(r"--\S+", config["head_start_ray_commands"][-1])) <= set(map(flag_name, FIELDS))
