"""Tools for an installation of jax_flash."""

import argparse

from jax_flash._cuda.toolchain import CompileError
from jax_flash._tools import cache, doctor, precompile


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_flash", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for tool in doctor, precompile, cache:
        subparser = commands.add_parser(
            tool.__name__.rpartition(".")[2], help=tool.__doc__, description=tool.__doc__
        )
        subparser.set_defaults(run=tool.run)
        if tool is not doctor:
            tool.add_arguments(subparser)
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except (ValueError, OSError, CompileError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
