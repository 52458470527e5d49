"""What an API server lets through in k8s/, and that its commands, settings and Serve application really load."""

import re
import shutil
from importlib import metadata

import pytest
import yaml
from deployed import OVERLAYS, container, nightly_entrypoint, objects, only, pods, ray_clusters, words
from paths import ROOT

from ucan_dist import Config
from ucan_dist.cli import parser

pytestmark = [
    pytest.mark.skipif(not shutil.which("kustomize"), reason="kustomize is not on PATH: see docs/kubernetes.md"),
    pytest.mark.parametrize("overlay", OVERLAYS),
]

LONGEST_NAME = {"RayJob": 47, "RayService": 47, "CronJob": 52}


def ucan_commands(entrypoint):
    """KubeRay pastes an entrypoint after `ray job submit --`, where a bare && would end it."""
    line = words(entrypoint)
    assert not {"&&", "||", ";", "|", "&", ">"} & set(line)
    commands = [words(command) for command in line[2].split("&&")] if line[:2] == ["sh", "-c"] else [line]
    assert {command[0] for command in commands} == {"ucan"}
    return [parser().parse_args(command[1:]) for command in commands]


def mounted_settings(overlay, path, folder):
    """The file at `path` in the head's container, where a job's driver runs."""
    head, (mount, _, name) = pods(overlay)["job head"], path.rpartition("/")
    (volume,) = (mounted["name"] for mounted in container(head)["volumeMounts"] if mounted["mountPath"] == mount)
    (source,) = (declared["configMap"]["name"] for declared in head["spec"]["volumes"] if declared["name"] == volume)
    (files,) = (
        config_map["data"] for config_map in objects(overlay, "ConfigMap") if config_map["metadata"]["name"] == source
    )
    (folder / name).write_text(files[name])
    return folder / name


def serve_config(overlay):
    from ray.serve.schema import ServeDeploySchema

    return ServeDeploySchema.model_validate(yaml.safe_load(only(overlay, "RayService")["spec"]["serveConfigV2"]))


def test_the_commands_parse_their_settings_load_and_all_name_one_output(overlay, tmp_path):
    (retrain,) = ucan_commands(only(overlay, "RayJob")["spec"]["entrypoint"])
    refresh, prune = ucan_commands(nightly_entrypoint(overlay))
    first, later = (
        Config.read(mounted_settings(overlay, command.config, tmp_path), command.set) for command in (retrain, refresh)
    )
    (application,) = serve_config(overlay).applications
    assert first.align.reuse is None
    assert first.output == later.output == later.align.reuse == prune.output == application.args["output"]
    assert set(only(overlay, "ConfigMap")["data"]) == {path.name for path in (ROOT / "jobs").glob("*.yaml")}


def test_the_serve_application_builds_and_gives_every_worker_a_replica(overlay):
    """Nothing else listens on a worker, so one with no replica would never be ready."""
    from ray._common.utils import import_attr
    from ray.serve._private.api import call_user_app_builder_with_args_if_necessary as call
    from ray.serve._private.build_app import build_app

    from ucan_dist.serve.guard import PUBLIC_PATHS

    config, (group,) = serve_config(overlay), ray_clusters(overlay)["service"]["workerGroupSpecs"]
    (application,), worker = config.applications, container(group["template"])
    assert (
        config.http_options.port == worker["ports"][0]["containerPort"] == worker["readinessProbe"]["httpGet"]["port"]
    )
    builder = import_attr(application.import_path)
    built = build_app(call(builder, application.args), name=application.name)
    needs = [
        deployment.ray_actor_options["num_cpus"]
        for deployment in built.deployments
        for _ in range(deployment.num_replicas)
    ]
    cpus = int(worker["resources"]["limits"]["cpu"])
    assert sum(needs) == cpus * group["replicas"]
    assert all(cpus % need == 0 for need in needs)
    assert application.args["listen"]
    assert (config.proxy_location, application.route_prefix) == ("Disabled", None)
    assert worker["readinessProbe"]["httpGet"]["path"] in PUBLIC_PATHS
    with pytest.raises(ValueError, match="replica_count"):
        call(builder, application.args | {"replica_count": 2})


def test_what_only_the_operator_would_refuse(overlay):
    for kind, longest in LONGEST_NAME.items():
        assert re.fullmatch(rf"[a-z][-a-z0-9]{{,{longest - 2}}}[a-z0-9]", only(overlay, kind)["metadata"]["name"])
    for cluster in ray_clusters(overlay).values():
        assert cluster["rayVersion"] == metadata.version("ray")
        for group in cluster["workerGroupSpecs"]:
            assert 0 < group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]


def test_the_schedule_runs_daily_and_has_ended_before_the_next_night(overlay):
    schedule, job = only(overlay, "CronJob")["spec"], only(overlay, "RayJob")["spec"]
    minute, hour, *days = schedule["schedule"].split()
    assert (int(minute) in range(60), int(hour) in range(24), days) == (True, True, ["*"] * 3)
    assert schedule["concurrencyPolicy"] == "Forbid"
    assert job["shutdownAfterJobFinishes"]
    longest_run = job["activeDeadlineSeconds"] * (1 + job["backoffLimit"])
    assert longest_run < schedule["jobTemplate"]["spec"]["activeDeadlineSeconds"] < 24 * 3_600


def test_every_pod_is_confined_and_bounded(overlay):
    accounts = {account["metadata"]["name"] for account in objects(overlay, "ServiceAccount")}
    for name, pod in pods(overlay).items():
        spec, main = pod["spec"], container(pod)
        assert spec["securityContext"].items() >= {"runAsNonRoot": True, "runAsUser": 1000}.items(), name
        assert main["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }, name
        assert spec.get("automountServiceAccountToken", True) == (name == "schedule"), name
        assert name == "submitter" or spec["serviceAccountName"] in accounts, name
        assert all(main["resources"][side].keys() >= {"cpu", "memory"} for side in ("requests", "limits")), name
        assert {mount["name"] for mount in main["volumeMounts"]} == {volume["name"] for volume in spec["volumes"]}, name


def test_ray_pods_have_probes_shared_memory_and_somewhere_to_write(overlay):
    for name, pod in pods(overlay).items():
        if name not in ("submitter", "schedule"):
            main, volumes = container(pod), {volume["name"]: volume for volume in pod["spec"]["volumes"]}
            scratch = {mount["mountPath"]: volumes[mount["name"]].get("emptyDir") for mount in main["volumeMounts"]}
            settings = {variable["name"]: variable.get("value") for variable in main.get("env", [])}
            assert scratch["/dev/shm"] == {"medium": "Memory"}, name
            assert scratch["/tmp"] == scratch["/home/ray"] == scratch[settings.get("UCAN_CACHE", "/tmp")] == {}, name
            assert main["startupProbe"]["httpGet"] == main["livenessProbe"]["httpGet"], name
            assert main["readinessProbe"]["httpGet"]["path"] == (
                "/health" if name == "service workers" else "/api/healthz"
            ), name


def test_tokens_are_required_and_no_secret_is_written_down(overlay):
    assert all(cluster["authOptions"] == {"mode": "token"} for cluster in ray_clusters(overlay).values())
    assert not objects(overlay, "Secret")
    for name, pod in pods(overlay).items():
        secret = [
            variable
            for variable in container(pod).get("env", [])
            if re.search("TOKEN|SECRET|KEY|PASS", variable["name"])
        ]
        expected = {"name": "UCAN_TOKEN", "valueFrom": {"secretKeyRef": {"name": "ucan-token", "key": "token"}}}
        assert secret == [expected] * name.startswith("service"), name
    assert "token" not in only(overlay, "RayService")["spec"]["serveConfigV2"].lower()


def test_only_one_group_of_a_runs_workers_has_gpus_and_the_gpu_image(overlay):
    assert ("job gpu" in pods(overlay)) == (overlay == "gpu")
    for name, pod in pods(overlay).items():
        kind = "gpu" if name == "job gpu" else "cpu"
        assert container(pod)["image"] == f"registry.example.com/ucan-dist:{metadata.version('ucan-dist')}-{kind}"
        assert ("nvidia.com/gpu" in container(pod)["resources"]["limits"]) == (kind == "gpu")


def test_who_can_reach_what(overlay):
    own_namespace = {"kubernetes.io/metadata.name": "ucan"}
    targets = {
        name: pod["metadata"]["labels"] | {"ray.io/node-type": "head" if name.endswith("head") else "worker"}
        for name, pod in pods(overlay).items()
    }
    operator = {"app.kubernetes.io/component": "kuberay-operator"}
    callers = {name: (own_namespace, labels) for name, labels in targets.items()} | {
        "operator": ({"kubernetes.io/metadata.name": "ray-system"}, operator),
        "client": ({"ucan-client": "true"}, {}),
        "stranger": ({}, targets["job head"] | operator),
    }

    def selects(selector, labels):
        return selector.get("matchLabels", {}).items() <= labels.items()

    def reaches(caller, target, port):
        namespace, labels = callers[caller]
        policies = [policy["spec"] for policy in objects(overlay, "NetworkPolicy")]
        policies = [policy for policy in policies if selects(policy["podSelector"], targets[target])]
        return not policies or any(
            selects(peer.get("namespaceSelector", {"matchLabels": own_namespace}), namespace)
            and selects(peer.get("podSelector", {}), labels)
            for rule in (rule for policy in policies for rule in policy.get("ingress", []))
            if {"port": port} in rule.get("ports", [{"port": port}])
            for peer in rule["from"]
        )

    run = {"submitter", "job head", "job workers"} | ({"job gpu"} if overlay == "gpu" else set())
    service = {"service head", "service workers"}
    expected = {
        ("job head", 8265): run | {"operator"},
        ("job head", 6379): run,
        ("job workers", 10002): run,
        ("service head", 8265): service | {"operator"},
        ("service head", 8000): service | {"client"},
        ("service workers", 8000): service | {"client"},
        ("service workers", 10002): service,
        ("schedule", 8000): set(),
    }
    assert {place: {caller for caller in callers if reaches(caller, *place)} for place in expected} == expected
