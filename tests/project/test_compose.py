"""docker-compose.yml, checked without a Docker engine."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import redis
import requests
import yaml

from tests.harness import Process, free_port, wait_until
from tests.harness.processes import ROOT


def test_compose_accepts_the_file_and_every_service_is_checked_and_on_loopback():
    if not shutil.which("docker-compose"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("docker-compose is not installed")
    config = subprocess.check_output(["docker-compose", "config"], cwd=ROOT, text=True)
    services = yaml.safe_load(config)["services"]

    assert set(services) == {"redis", "worker", "flower"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    ports = [port for service in services.values() for port in service.get("ports", [])]
    # Compose 1 prints a port as it was written, and later versions as a mapping.
    hosts = [port.split(":")[0] if isinstance(port, str) else port["host_ip"] for port in ports]
    assert hosts == ["127.0.0.1", "127.0.0.1"]


class Local:
    """The file's services as local processes: only the addresses and the folders differ."""

    def __init__(self, folder):
        self.folder, self.redis_port, self.flower_port = folder, free_port(), free_port()
        text = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (ROOT / "docker-compose.yml").read_text())
        here = {
            "0.0.0.0": "127.0.0.1",
            "//redis:": "//127.0.0.1:",
            "6379": str(self.redis_port),
            "5555": str(self.flower_port),
            "/data": str(folder),
        }
        text = re.sub("|".join(map(re.escape, here)), lambda found: here[found[0]], text)
        self.services = yaml.safe_load(text)["services"]

    def env(self, name):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        given = self.services[name].get("environment", {})
        return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT / "examples"), **given}

    def start(self, name):
        command = shlex.split(self.services[name]["command"])
        return Process(name, command, self.folder, self.env(name))

    def exec(self, name, *command):
        return subprocess.run(command, env=self.env(name), capture_output=True, text=True)

    def healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.exec(name, *command).returncode == 0

    def flower(self, method, path):
        login = tuple(self.env("flower")["FLOWER_BASIC_AUTH"].split(":"))
        url = f"http://127.0.0.1:{self.flower_port}/api/{path}"
        return requests.request(method, url, auth=login, timeout=30)


def test_the_services_turn_healthy_and_flower_cancels_an_import(tmp_path):
    local = Local(tmp_path)
    assert not local.healthy("redis")
    assert not local.healthy("flower")
    with contextlib.ExitStack() as exits:
        exits.callback(local.start("redis").teardown)
        wait_until(lambda: local.healthy("redis"))
        for name in ("flower", "worker"):
            exits.callback((process := local.start(name)).teardown)
        wait_until(lambda: " ready." in process.logs(), 90, "the worker")
        wait_until(lambda: local.healthy("flower") and local.healthy("worker"), 60)
        with redis.Redis("127.0.0.1", local.redis_port, decode_responses=True) as client:
            settings = client.config_get("appendonly") | client.config_get("maxmemory-policy")
        assert settings == {"appendonly": "yes", "maxmemory-policy": "noeviction"}

        def saving(state):
            tasks = local.flower("GET", "tasks?taskname=shop.save_orders").json()
            return [task for task in tasks.values() if task["state"] == state]

        last_step = local.exec("worker", "python", "-m", "shop").stdout.strip()
        wait_until(lambda: saving("STARTED"), what="Flower to show step two")
        local.flower("POST", f"task/revoke/{last_step}").raise_for_status()

        wait_until(lambda: saving("REVOKED"), what="Flower to show the cancel")
        assert re.search(r"Took back \d+ orders", process.logs())
