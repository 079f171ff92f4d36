"""A compressor as a small value. Only those that every Zarr reader has are taken."""

import functools
import gzip
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numcodecs
import numpy as np

from beam_io.errors import InvalidArgument
from beam_io.text import KiB
from beam_io.values import JSON

_DEFAULT = numcodecs.Blosc("zstd", 1, numcodecs.Blosc.SHUFFLE)
_NAMED = {
    "zstd": _DEFAULT,
    "lz4": numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE),
    "none": None,
}
_LEVELS = {"blosc": range(10), "zstd": range(-(2**17), 23), "gzip": range(10), "zlib": range(10)}
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")

# Blosc's threads order blocks by chance, and a task that runs twice must write the same bytes.
numcodecs.blosc.use_threads = False


@dataclass(frozen=True)
class Compression:
    """One Blosc, Zstd, GZip or Zlib codec, or none, in a form that can be hashed and saved."""

    config: str
    """The numcodecs configuration as JSON, which is null for no compression."""

    @classmethod
    def of(cls, value: object) -> Self:
        """Takes a name, None, a numcodecs or zarr codec or its JSON, or a list of at most one."""
        if isinstance(value, list | tuple) and len(value) < 2:
            value = value[0] if value else None
        try:
            codec = _NAMED[value] if isinstance(value, str) else value
            return cls(json.dumps(None if codec is None else _checked(codec), sort_keys=True))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InvalidArgument(
                f'The compressor {value!r} cannot be used. Give "zstd", "lz4", "none", or one '
                "Blosc, Zstd, GZip or Zlib codec of numcodecs or zarr with valid settings."
            ) from None

    def codec(self) -> numcodecs.abc.Codec | None:
        config = json.loads(self.config)
        return config and numcodecs.get_codec(config)

    def in_zarr(self, zarr_format: int) -> "Compression":
        """Replaces zlib, which Zarr 3 lacks, by gzip: the same stream under another header."""
        if zarr_format == 3 and isinstance(codec := self.codec(), numcodecs.Zlib):
            return Compression.of(numcodecs.GZip(codec.level))
        return self

    def as_zarr_3(self, item_bytes: int) -> dict[str, JSON] | None:
        """Describes the codec as Zarr 3 metadata does, for values of that size."""
        if (config := json.loads(self.in_zarr(3).config)) is None:
            return None
        if (name := config.pop("id")) == "blosc":
            automatic = 2 if item_bytes == 1 else 1
            shuffle = _SHUFFLES[automatic if config["shuffle"] < 0 else config["shuffle"]]
            config |= {"shuffle": shuffle, "typesize": item_bytes}
        return {"name": name, "configuration": config}

    def encode(self, flat: np.ndarray) -> bytes:
        """Compresses values to the same bytes each time, so gzip gets no timestamp."""
        if isinstance(codec := _encoder(self), numcodecs.GZip):
            return gzip.compress(flat.data, codec.level, mtime=0)
        return flat.tobytes() if codec is None else codec.encode(flat)


@functools.lru_cache(maxsize=32)
def _encoder(compression: Compression) -> numcodecs.abc.Codec | None:
    """Makes the codec once, as that takes longer than encoding a small chunk.

    The default leaves the size of its blocks open, and readers take that from each chunk. In large
    blocks zstd sees each shuffled byte of the values by itself, and skips those that are noise.
    """
    codec = compression.codec()
    return _default_in_blocks(512 * KiB) if codec == _DEFAULT else codec


def _default_in_blocks(size: int) -> numcodecs.Blosc:
    return numcodecs.get_codec(_DEFAULT.get_config() | {"blocksize": size})


def default_in_small_blocks() -> Compression:
    """Returns the default with Blosc's own blocks, in which stores up to 1fd189e have it."""
    return Compression.of(_default_in_blocks(32 * KiB))


def _checked(codec: object) -> dict[str, JSON]:
    """Gives a codec's full configuration, and raises an error unless it can compress."""
    config = _described(codec)
    config.pop("typesize", None)  # It follows the array's type.
    levels = _LEVELS[str(config["id"])]
    config = numcodecs.get_codec(config).get_config()
    if config["id"] in ("gzip", "zlib") and config["level"] == -1:
        config["level"] = 6
    level = config.get("clevel", config.get("level"))
    if (
        type(level) is not int
        or level not in levels
        or config.get("shuffle", 0) not in range(-1, 3)
    ):
        raise ValueError
    numcodecs.get_codec(config).encode(bytes(8))
    return config


def _described(codec: object) -> dict[str, JSON]:
    """Gives the numcodecs configuration of a codec of either library, or of its JSON."""
    if isinstance(codec, numcodecs.abc.Codec):
        return codec.get_config()
    if isinstance(codec, Mapping):
        if "id" in codec:
            return dict(codec)
        name, config = codec["name"], dict(codec.get("configuration", {}))
    elif hasattr(codec, "clevel"):
        # Zarr 3.1.0 cannot describe its Blosc before it has met an array.
        parts = {key: getattr(codec, key) for key in ("cname", "clevel", "shuffle", "blocksize")}
        name, config = "blosc", {key: getattr(part, "value", part) for key, part in parts.items()}
    else:
        return _described(getattr(codec, "to_dict", dict)())
    if isinstance(shuffle := config.get("shuffle", 0), str | None):
        config["shuffle"] = -1 if shuffle is None else _SHUFFLES.index(shuffle)
    return {"id": name.removeprefix("numcodecs."), **config}
