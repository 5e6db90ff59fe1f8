"""The `blockhfl` command. Each subcommand imports its libraries when it runs, so `--help` is quick."""

import gc
import logging
import os
import sys
from typing import NoReturn

import click

from chain.errors import ChainError
from models.errors import DataError
from tools.commands import (
    assets,
    backup,
    bench,
    diagnostics,
    federation,
    files,
    fleet,
    kernels,
    labels,
    services,
    site,
    studies,
    users,
    verify,
)
from tools.errors import RunError
from wire.errors import WireError
from wire.extras import describe_missing_extra
from wire.service import shutdown

# The extra that has a command's dependencies. Every other command is told to install "all".
_EXTRA_BY_COMMAND = {"sensor": "sensor", "agent": "agent", "gateway": "gateway", "compile": "training"}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="blockhfl", prog_name="blockhfl")
def blockhfl() -> None:
    """Intrusion detection for IoT sites that learn from each other without sharing traffic."""


_SITE_COMMAND_MODULES = (site, backup, services, labels, assets, users, diagnostics, fleet, verify)
for _module in (*_SITE_COMMAND_MODULES, files, federation, studies, kernels, bench):
    for _command in _module.COMMANDS:
        blockhfl.add_command(_command)


def _exit_with_error(message: object) -> NoReturn:
    shutdown.block_if_requested()
    click.echo(f"blockhfl: {message}", err=True)
    sys.exit(1)


def run_cli() -> None:
    # gRPC's log duplicates errors that the commands report, and idle BLAS threads only consume memory.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    try:
        sys.exit(blockhfl(prog_name="blockhfl", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        raise KeyboardInterrupt from None
    except (ChainError, DataError, RunError, WireError) as error:
        _exit_with_error(error)
    except ModuleNotFoundError as error:
        if not (message := describe_missing_extra(error, _EXTRA_BY_COMMAND.get("".join(sys.argv[1:2]), "all"))):
            raise
        _exit_with_error(message)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}. Check the path." if error.filename else error)
    finally:
        gc.freeze()  # Skips the final garbage collection of the libraries, which takes tenths of a second.
