"""Creates a virtual environment that has only the dependencies of some extras, as links to the installed ones."""

import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.environment import REPOSITORY_ROOT


def list_requirements(name, extra):
    """Return what the distribution `name` requires with `extra`, or without any if `extra` is empty."""
    if name == "blockhfl":  # The installed metadata may be older than pyproject.toml.
        project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
        texts = project["optional-dependencies"][extra] if extra else project["dependencies"]
    else:
        texts = metadata.requires(name) or []
    requirements = map(Requirement, texts)
    return [item for item in requirements if not item.marker or item.marker.evaluate({"extra": extra})]


def resolve_distributions(extras):
    """Return the names of the distributions that Block-HFL installs with `extras`."""
    pending, resolved = {("blockhfl", extra) for extra in ("", *extras)}, set()
    while pending:
        resolved.add(entry := pending.pop())
        for requirement in list_requirements(*entry):
            pending |= {(canonicalize_name(requirement.name), extra) for extra in ("", *requirement.extras)} - resolved
    return {name for name, _ in resolved} - {"blockhfl"}


def create_role_environment(directory, *extras):
    """Return the Python executable of a new environment with this checkout and `extras`."""
    venv.create(directory, symlinks=True)
    packages_directory = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    for distribution in map(metadata.distribution, resolve_distributions(extras)):
        for name in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
            if not (packages_directory / name).exists():
                (packages_directory / name).symlink_to(distribution.locate_file(name))
    (packages_directory / "blockhfl.pth").write_text(str(REPOSITORY_ROOT))
    return directory / "bin" / "python"
