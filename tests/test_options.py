"""An option is a field of its format's `Options` and a keyword of the writer.

This checks that the other transforms, the manifest, the command, the Flex Template and the
reference have it too, and says what is missing where.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Sequence
from typing import Literal, get_args, get_origin

import pytest

import beam_io
from beam_io import recipes
from beam_io.cli.arguments import flags
from beam_io.h5ad.combiner import AtlasCombiner
from beam_io.h5ad.options import Options as AtlasOptions
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.options import Options as DatasetOptions
from tests.support import ROOT

FORMATS = {
    "netcdf": (DatasetOptions, beam_io.OpenNetCDF, beam_io.WriteToZarr),
    "h5ad": (AtlasOptions, beam_io.OpenH5AD, beam_io.WriteToAnnDataZarr),
}
KEYWORD_OF_FIELD = {"concat_dims": "concat_dim", "sharded": "zarr_format"}
OF_EVERY_WRITER = {
    *("target", "scratch", "zarr_format", "compressor", "max_memory"),
    *("if_exists", "icechunk", "storage_options"),
}
EXEMPT = {
    beam_io.WriteReferences: {"chunks", "shards", "encoding"},
    beam_io.Rechunk: {"shards", "encoding", "attrs"},
    # These have pangeo-forge's own arguments for the dimensions and the chunks.
    recipes.StoreToZarr: {"concat_dim", "chunks", "shards"},
    recipes.WriteCombinedReference: {"concat_dim", "chunks", "shards", "encoding", "attrs"},
}
"""The other transforms that combine datasets, each with the options that it does not take."""
# Credentials do not belong in a template's parameters, which the console shows.
NOT_IN_TEMPLATES = {
    *("sources", "workers", "dry_run", "wait", "json"),
    *("storage_options", "target_options"),
}


def keywords(transform):
    return inspect.signature(transform).parameters


def home(thing):
    return f"{thing.__name__} in {thing.__module__.replace('.', '/')}.py"


def options_of(kind):
    """The fields of the format's `Options` by their keywords, but for those of every writer."""
    named = {KEYWORD_OF_FIELD.get(f.name, f.name): f for f in dataclasses.fields(FORMATS[kind][0])}
    return {name: field for name, field in named.items() if name not in OF_EVERY_WRITER}


def choices_of(annotation):
    return list(get_args(annotation)) if get_origin(annotation) is Literal else None


def in_signatures(kind):
    options, _, writer = FORMATS[kind]
    for name in keywords(writer).keys() - options_of(kind).keys() - OF_EVERY_WRITER:
        yield f"Add the field {name}, with its default and a docstring, to {home(options)}."
    for transform in (writer, *(EXEMPT if kind == "netcdf" else ())):
        for name, field in options_of(kind).items():
            keyword, plain = keywords(transform).get(name), isinstance(field.default, str | int)
            if name in EXEMPT.get(transform, ()):
                continue
            if keyword is None:
                exempt = " If it does not apply, list it in EXEMPT in tests/test_options.py."
                unless = "" if transform is writer else exempt
                yield f"Add the keyword {name} to {home(transform)}, and pass it on.{unless}"
            elif plain and keyword.default != field.default:
                yield f"Give {name} the default {field.default!r} in {home(transform)}."
            elif not is_used(name, transform):
                yield f"Pass on {name}={name} in {home(transform)}."
            elif not re.search(rf"^ +(\w+, )*{name}(, \w+)*:", transform.__doc__, re.M):
                yield f"Describe {name} under Args in the docstring of {home(transform)}."


def is_used(name, transform):
    body = inspect.getsource(transform.__init__).partition(") -> None:")[2]
    return re.search(rf"\b{name}\b(?!=)", body)


def in_the_manifest(kind):
    options, combiner = FORMATS[kind][0], DatasetCombiner if kind == "netcdf" else AtlasCombiner
    for field in options_of(kind).values():
        changed = combiner(options())
        # The value is set after the checks, so that one of any type will do.
        other = {"a": {}} if field.name == "encoding" else ["other"]
        object.__setattr__(changed.options, field.name, other)
        if changed.settings() == combiner(options()).settings():
            yield f"Record {field.name}, if it is set, in `settings` of {home(combiner)}."


def in_the_command(kind):
    _, opener, writer = FORMATS[kind]
    reference = (ROOT / "docs/reference.md").read_text()
    for name, keyword in (dict(keywords(opener)) | dict(keywords(writer))).items():
        choices, flag = choices_of(keyword.annotation), flags(kind).get(name)
        switch = ", **_SWITCH" if keyword.annotation is bool else ""
        # Without `_NAMES`, the flag for a list of names would pass on one string.
        names = ", **_NAMES" if keyword.annotation in (Sequence[str], Iterable[str]) else ""
        details = f", choices={json.dumps(choices)}" if choices else switch or names
        line = f'add("--{name.replace("_", "-")}"{details}, help="...")'
        # Both formats share the flag --materialize, though only netCDF has "ranges".
        offered = flag and (
            not choices or name == "materialize" or list(flag.choices or ()) == choices
        )
        if not offered or flag.default is not None:
            yield f"Put this in _add_{kind} in beam_io/cli/arguments.py, with no default: {line}"
        if name != "target" and f"`{name}`" not in reference:
            yield f"Add a row for `{name}` to a table of options in docs/reference.md."


def in_the_template(kind):
    path = f"deploy/{kind}.metadata.json"
    have = {p["name"]: p for p in json.loads((ROOT / path).read_text())["parameters"]}
    wanted = {name: flag for name, flag in flags(kind).items() if name not in NOT_IN_TEMPLATES}
    for name in have.keys() ^ wanted.keys() ^ {f"{kind}_sources"}:
        if name in have:
            yield f"Remove {name} from {path}, since the command has no such flag."
            continue
        flag = wanted.get(name) or flags(kind)["sources"]
        line = {"name": name, "label": name.replace("_", " ").capitalize()}
        line |= {"helpText": f"{flag.help[0].upper()}{flag.help[1:]}.", "isOptional": True}
        if choices := ("true", "false") if flag.nargs == 0 else flag.choices:
            line["regexes"] = [f"^({'|'.join(map(str, choices))})$"]
        yield f"Add this to the parameters in {path}: {json.dumps(line)}"
    for name, field in options_of(kind).items():
        regexes = [f"^({'|'.join(map(str, choices_of(field.type) or ()))})$"]
        if name in have and choices_of(field.type) and have[name].get("regexes") != regexes:
            yield f'Give {name} "regexes": {json.dumps(regexes)} in {path}.'


@pytest.mark.parametrize("kind", FORMATS)
def test_every_option_is_offered_and_recorded_wherever_it_applies(kind):
    places = in_signatures, in_the_manifest, in_the_command, in_the_template
    if missing := [line for place in places for line in place(kind)]:
        pytest.fail("\n".join(missing), pytrace=False)
