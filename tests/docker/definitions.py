"""Loads the files in docker/ through Compose and kustomize."""

import json
import subprocess

import yaml

from tests.support.environment import REPOSITORY_ROOT, require_program

DOCKER_DIRECTORY = REPOSITORY_ROOT / "docker"
SITE_NAMES = sorted(path.name for path in (DOCKER_DIRECTORY / "kubernetes" / "sites").iterdir())


def run_program(name, *arguments):
    """Return the program's combined stdout and stderr. Raises CalledProcessError on a nonzero exit code."""
    command = [require_program(name), *arguments]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=120)


def load_compose_project(directory=DOCKER_DIRECTORY):
    options = ["--file", directory / "compose.yaml", "--profile", "*"]
    return json.loads(run_program("docker-compose", *options, "config", "--format", "json"))


def build_manifests(site, directory=DOCKER_DIRECTORY):
    return run_program("kustomize", "build", directory / "kubernetes" / "sites" / site)


def load_stateful_sets(site):
    documents = yaml.safe_load_all(build_manifests(site))
    return {
        document["metadata"]["name"]: document["spec"] for document in documents if document["kind"] == "StatefulSet"
    }


def parse_dockerfile_stage(target):
    """Return the last value of each instruction (ENTRYPOINT, CMD, ENV...) that stage `target` defines or inherits."""
    stages = {}
    for line in (DOCKER_DIRECTORY / "Dockerfile").read_text().splitlines():
        instruction, _, arguments = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = arguments.split()
            stage = stages[name] = dict(stages.get(parent, {}))
        elif instruction.isupper():
            stage[instruction] = arguments
    return stages[target]
