"""The subcommands: option parsing, and calls into the other packages."""
