"""scripts/install-environment, with stub interpreters and installers as the only ones on PATH."""

import shutil
import subprocess
import sys

import pytest

from tests.support.environment import REPOSITORY_ROOT

VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
SYSTEM_COMMANDS = ("bash", "cat", "cksum", "cp", "dirname", "flock", "mkdir", "rm")

# The script's version check runs on the real interpreter, with sysconfig reporting the stub's version.
PYTHON_STUB = """
case "$1 $2 $3" in
"-c import pip ") ;;
-c*) exec {executable} -Sc "import sysconfig; sysconfig.get_python_version = lambda: '{version}'$2" "$3" ;;
"-m venv --clear") rm -rf "$4"; mkdir -p "$4/bin"; cp "$STUBS/python-{version}" "$4/bin/python"
    echo "venv $0" >>"$CALL_LOG" ;;
"-m pip config") echo "$PIP_CONFIGURATION" ;;
"-m pip install")
    [[ $FAILING != *pip* ]] || exit 1
    if [[ $7 == --target ]]; then mkdir -p "$8/bin"; cp "$STUBS/uv" "$8/bin"
    else echo pip >>"$CALL_LOG"; fi ;;
esac
"""
UV_STUB = f"""
case "$1 $2" in
"python install")
    [[ $FAILING != *download* ]] || exit 1
    mkdir -p "$UV_PYTHON_INSTALL_DIR/cpython/bin"
    cp "$STUBS/python-{VERSION}" "$UV_PYTHON_INSTALL_DIR/cpython/bin/python$3" ;;
"pip install") [[ $FAILING != *uv* ]] && echo uv >>"$CALL_LOG" ;;
esac
"""
MICROMAMBA_STUB = f'mkdir -p "$5/bin"; cp "$STUBS/python-{VERSION}" "$5/bin/python{VERSION}"'


def write_executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{shutil.which('bash')}\n{body}\n")
    path.chmod(0o755)
    return path


def write_python(path, version=VERSION):
    return write_executable(path, PYTHON_STUB.format(executable=sys.executable, version=version))


@pytest.fixture(autouse=True)
def checkout(tmp_path):
    """Create a checkout, and a PATH whose python3 is 3.99."""
    shutil.copytree(REPOSITORY_ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(REPOSITORY_ROOT / ".python-version", tmp_path)
    (tmp_path / "constraints.txt").write_text("numpy==1\n")
    for version in (VERSION, "3.99"):
        write_python(tmp_path / "stubs" / f"python-{version}", version)
    write_executable(tmp_path / "stubs" / "uv", UV_STUB)
    write_python(tmp_path / "bin" / "python3", "3.99")
    for name in SYSTEM_COMMANDS:
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))


@pytest.fixture
def interpreter(tmp_path):
    return write_python(tmp_path / "bin" / f"python{VERSION}")


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs the script, and returns the stubs' call log and the standard error."""

    def run_with_variables(expected_status=0, **variables):
        (call_log := tmp_path / "calls.log").write_text("")
        variables |= {"PATH": f"{tmp_path}/shims:{tmp_path}/bin", "STUBS": tmp_path / "stubs"}
        result = subprocess.run(
            ["bash", tmp_path / "scripts" / "install-environment", ".venv", "-c", "constraints.txt"],
            env={**variables, "CALL_LOG": call_log},
            capture_output=True,
            text=True,
        )
        assert result.returncode == expected_status, result.stderr
        return call_log.read_text().splitlines(), result.stderr

    return run_with_variables


def test_failing_shim_is_skipped(tmp_path, interpreter, run_script):
    write_executable(tmp_path / "shims" / f"python{VERSION}", "exit 127")
    assert run_script() == ([f"venv {interpreter}", "uv"], "")


def test_python_variable_has_priority(tmp_path, interpreter, run_script):
    expected = write_python(tmp_path / "custom" / "python")
    assert run_script(PYTHON=expected) == ([f"venv {expected}", "uv"], "")


def test_pyenv_version_is_found(tmp_path, run_script):
    write_executable(tmp_path / "bin" / "pyenv", f"echo {tmp_path}/pyenv")
    expected = write_python(tmp_path / "pyenv" / "versions" / f"{VERSION}.2" / "bin" / "python")
    assert run_script() == ([f"venv {expected}", "uv"], "")


@pytest.mark.parametrize(
    ("stubs", "directory"),
    [({"uv": UV_STUB}, "cpython"), ({"micromamba": MICROMAMBA_STUB}, "conda-forge"), ({}, "cpython")],
    ids=["uv", "micromamba", "uv from PyPI"],
)
def test_missing_interpreter_is_downloaded(tmp_path, run_script, stubs, directory):
    for name, body in stubs.items():
        write_executable(tmp_path / "bin" / name, body)
    assert run_script() == ([f"venv {tmp_path}/.tools/python/{directory}/bin/python{VERSION}", "uv"], "")


def test_failed_download_prints_one_line_and_preserves_the_environment(tmp_path, run_script):
    old_interpreter = write_python(tmp_path / ".venv" / "bin" / "python", "3.99")
    _, error_output = run_script(expected_status=1, FAILING="download")
    (line,) = error_output.splitlines()
    assert line.startswith(f"Install Python {VERSION}")
    assert old_interpreter.exists()


def test_environment_of_another_version_is_rebuilt(tmp_path, interpreter, run_script):
    run_script()
    write_python(tmp_path / ".venv" / "bin" / "python", "3.99")
    assert run_script() == ([f"venv {interpreter}", "uv"], "")


def test_environment_of_a_failed_installation_is_rebuilt(interpreter, run_script):
    run_script(expected_status=1, FAILING="uv pip")
    assert run_script() == ([f"venv {interpreter}", "uv"], "")


def test_packages_are_reinstalled_only_when_constraints_change(tmp_path, interpreter, run_script):
    run_script()
    assert run_script() == ([], "")
    (tmp_path / "constraints.txt").write_text("numpy==2\n")
    assert run_script() == (["uv"], "")


@pytest.mark.parametrize(
    "variables", [{"FAILING": "uv"}, {"PIP_CONFIGURATION": "global.index-url='https://example.org'"}]
)
def test_pip_installs_when_uv_fails_or_an_index_is_configured(interpreter, run_script, variables):
    assert run_script(**variables) == ([f"venv {interpreter}", "pip"], "")
