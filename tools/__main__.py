"""The entry point. It installs the signal handlers before any slow import."""

import sys

_INTERRUPTED_EXIT_STATUS = 130
# A shutdown request is the normal end of these commands, so their exit status is then 0.
_SERVICE_COMMANDS = ("run", "sensor", "agent", "gateway", "demo")


def main() -> None:
    exit_status = 0 if sys.argv[1:] and sys.argv[1] in _SERVICE_COMMANDS else _INTERRUPTED_EXIT_STATUS
    try:
        from wire.service import shutdown

        shutdown.install_handlers(exit_status)
    except KeyboardInterrupt:  # from the interpreter's own handler, until `install` replaces it
        raise SystemExit(exit_status) from None
    try:
        from tools.cli import run_cli

        run_cli()
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED_EXIT_STATUS) from None
    finally:
        shutdown.block_if_requested()


if __name__ == "__main__":
    main()
