"""The `compile` command."""

import click


@click.command("compile")
def compile_kernels() -> None:
    """Compile the sensor and the trainer now, so that their first start does not wait for it."""
    from tools.compilation import compile_all_kernels

    click.echo("Compiling the kernels that are not cached. The first time takes a minute or two.", err=True)
    compile_all_kernels()


COMMANDS = (compile_kernels,)
