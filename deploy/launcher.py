"""The Flex Template's entry point, which turns template parameters into a beam-io command.

The service passes each parameter as --name=value, mixed with Beam's own options.
"""

import sys

from beam_io.cli.arguments import flags
from beam_io.cli.main import main

NOT_PARAMETERS = ("sources", "workers", "dry_run", "wait", "json")
"""The arguments of the command that a template does not pass on under their own names."""
FLAGS = {
    name: flag
    for name, flag in (flags("netcdf") | flags("h5ad")).items()
    if name not in NOT_PARAMETERS
}


def command_line(parameters: list[str]) -> list[str]:
    """The arguments of beam-io. Parameters that are not its own go to Beam, after the --."""
    # A sample sheet needs no sources, and only h5ad takes one.
    sources, own, beam = ["h5ad"], [], []
    for parameter in parameters:
        name, _, value = parameter.removeprefix("--").partition("=")
        flag = f"--{name.replace('_', '-')}"
        if name in ("netcdf_sources", "h5ad_sources"):
            sources = [name.removesuffix("_sources"), *filter(None, [value])]
        elif name in FLAGS and FLAGS[name].nargs == 0:
            own += [flag] if value.lower() == "true" else []
        # Beam has a --label too, for the job. Its values are like key=value, or JSON.
        elif name in FLAGS and not (name == "label" and ("=" in value or value.startswith("{"))):
            own += [f"{flag}={value}"] if value else []
        else:
            beam.append(parameter)
    return [*sources, *own, "--", *beam]


if __name__ == "__main__":
    sys.exit(main(command_line(sys.argv[1:])))
