import subprocess
import sys

from tests.support.environment import REPOSITORY_ROOT

HELP_SCRIPT = """
import sys
initial_modules = set(sys.modules)
from tools.cli import blockhfl

def print_help(command, *path):
    blockhfl([*path, "--help"], prog_name="blockhfl", standalone_mode=False)
    for name, subcommand in getattr(command, "commands", {}).items():
        print_help(subcommand, *path, name)

print_help(blockhfl)
imported_modules = [name for name in sys.modules.keys() - initial_modules if hasattr(sys.modules[name], "__file__")]
print(*{name.partition(".")[0] for name in imported_modules}, file=sys.stderr)
"""
PROJECT_PACKAGES = {path.parent.name for path in REPOSITORY_ROOT.glob("*/__init__.py")}


def test_help_imports_no_library_except_click():
    result = subprocess.run([sys.executable, "-c", HELP_SCRIPT], cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for command in "blockhfl", "blockhfl detect", "blockhfl label list":
        assert f"Usage: {command} [" in result.stdout
    assert set(result.stderr.split()) - sys.stdlib_module_names - PROJECT_PACKAGES == {"click"}
