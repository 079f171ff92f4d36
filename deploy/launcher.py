"""The Flex Template's entry point, which turns template parameters into a beam-io command.

The service passes each parameter as --name=value, mixed with Beam's own options.
"""

import sys

from beam_io.cli.arguments import OPENER, WRITER
from beam_io.cli.main import main

FLAGS = {"target", "storage_options", "target_options", *OPENER, *WRITER}


def command_line(parameters: list[str]) -> list[str]:
    sources, flags, beam = [], [], []
    for parameter in parameters:
        name, _, value = parameter.removeprefix("--").partition("=")
        if name in ("netcdf_sources", "h5ad_sources"):
            sources = [name.removesuffix("_sources"), value]
        elif name == "qc":
            flags += ["--qc"] if value.lower() == "true" else []
        elif name in FLAGS:
            flags += [f"--{name.replace('_', '-')}={value}"] if value else []
        else:
            beam.append(parameter)
    return [*sources, *flags, "--", *beam]


if __name__ == "__main__":
    sys.exit(main(command_line(sys.argv[1:])))
