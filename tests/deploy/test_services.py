"""The systemd units and the Helm charts, as their own tools check them. Neither is run."""

import json
import re
import subprocess
import sys

import pytest
import typer
import yaml

from tests.deploy.containers import REPOSITORY, program
from wardround_cli.main import app

CHARTS = REPOSITORY / "deploy" / "helm"
REQUIRED = {
    "coordinator": {"image": "registry.example.org/hub:1", "publicUrl": "https://Hub.example.org:8443"},
    "site": {"image": "registry.example.org/site:1", "invitationSecret": "invitation", "data": {"claim": "scans"}},
}
BOTH = {"gpu": {"enabled": True, "runtimeClass": "nvidia"}, "env": [{"name": "HTTPS_PROXY", "value": "http://proxy"}]}
OPTIONS = {
    "coordinator": {
        "databaseSecret": "database",
        "tls": {"secret": "certificate", "privateAuthority": True},
        "signOn": {"settings": 'issuer = "https://id.example.org"\n', "secret": "sign-on"},
        "ingress": {"enabled": True},
    },
    "site": {"proxyCaConfigMap": "proxy", "data": {"claim": "scans", "groups": [1000000001]}},
}


def command_of(*words):
    command = typer.main.get_command(app)
    for word in words:
        command = command.commands[word]
    return command


@pytest.mark.parametrize("side", ["coordinator", "site"])
def test_a_unit_is_valid_and_confined_and_starts_a_command_that_exists(side, tmp_path):
    text = (REPOSITORY / "deploy" / "systemd" / f"wardround-{side}.service").read_text()
    unit = tmp_path / f"wardround-{side}.service"
    unit.write_text(text.replace("/opt/wardround", sys.prefix))
    analyze = program("systemd-analyze")
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    # It only warns of a setting that it does not know.
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=25", unit], check=True)
    assert command_of(*re.search(r"^ExecStart=\S+ (.*)", text, re.MULTILINE)[1].split()).callback


def helm(action, side, values):
    command = [program("helm"), *action.split(), CHARTS / side, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def rendered(side, **more):
    done = helm("template study", side, REQUIRED[side] | more)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def pod_and_container(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    return pod, container


@pytest.mark.parametrize("side", REQUIRED)
def test_a_chart_passes_lint_and_names_each_value_that_it_needs(side):
    linted = helm("lint --strict", side, REQUIRED[side])
    assert linted.returncode == 0, linted.stdout
    for needed in REQUIRED[side]:
        others = {name: value for name, value in REQUIRED[side].items() if name != needed}
        assert f"Set {needed}" in helm("template study", side, others).stderr


@pytest.mark.parametrize(("side", "words"), [("coordinator", ["serve"]), ("site", ["site", "run"])])
def test_a_pod_with_every_option_has_no_root_and_sets_only_what_its_command_reads(side, words):
    pod, container = pod_and_container(rendered(side, **BOTH, **OPTIONS[side]))
    assert (pod["securityContext"]["runAsNonRoot"], container["securityContext"]["readOnlyRootFilesystem"]) == (
        True,
        True,
    )
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    mounts = {mount["name"]: mount for mount in container["volumeMounts"]}
    assert set(mounts) == {volume["name"] for volume in pod["volumes"]}
    assert {name for name, mount in mounts.items() if not mount.get("readOnly")} == {"state", "tmp"}

    variables = {each["name"]: each.get("value", "") for each in container["env"]}
    read = {option.envvar for option in command_of(*words).params}
    read |= {"WARDROUND_DATABASE_URL", "WARDROUND_PROXY_CA_FILE", "WARDROUND_SIGN_ON_SECRET"}
    assert {name for name in variables if name.startswith("WARDROUND_")} <= read
    assert variables["HTTPS_PROXY"] == "http://proxy"
    mounted = tuple(f"{mount['mountPath']}/" for mount in mounts.values())
    assert all(value.startswith(mounted) for value in variables.values() if value.startswith("/"))


def test_tls_passes_through_to_a_coordinator_that_is_probed_over_it():
    objects = rendered("coordinator", **OPTIONS["coordinator"])
    _, container = pod_and_container(objects)
    ingress = objects["Ingress"]["spec"]
    assert (ingress["rules"][0]["host"], "tls" in ingress) == ("hub.example.org", False)
    assert objects["Service"]["spec"]["ports"] == [{"name": "https", "port": 8443, "targetPort": "https"}]
    probes = [container[kind]["httpGet"] for kind in ("startupProbe", "livenessProbe", "readinessProbe")]
    assert [(each["scheme"], each["path"]) for each in probes] == [("HTTPS", "/healthz")] * 2 + [("HTTPS", "/readyz")]
    assert objects["ConfigMap"]["data"] == {"sign-on.toml": OPTIONS["coordinator"]["signOn"]["settings"]}
    assert rendered("coordinator", publicUrl="https://hub")["Service"]["spec"]["ports"][0]["port"] == 443


def test_a_site_takes_no_connection_and_its_state_outlives_the_release():
    objects = rendered("site", **OPTIONS["site"])
    pod, container = pod_and_container(objects)
    assert set(objects) == {"Deployment", "NetworkPolicy", "PersistentVolumeClaim"}
    assert ("ports" in container, "limits" in container["resources"]) == (False, False)
    assert pod["securityContext"]["supplementalGroups"] == [1000000001]
    assert objects["PersistentVolumeClaim"]["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}
