"""Loaded values kept in scratch, for runners that hold their whole shuffle in one process."""

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_io.errors import DamagedStore
from beam_io.formats.protocol import Parcel
from beam_io.planning.grid import Region
from beam_io.planning.layout import Payload, Piece
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.text import KiB, MiB

THRESHOLD = 64 * MiB
"""Each worker sends this much through the shuffle before it starts to spill."""
_WORTHWHILE = 32 * KiB


@dataclass(frozen=True)
class Stowed:
    """An object named by its digest, so that what is unpickled is what was written."""

    place: Location
    digest: str

    @classmethod
    def of(cls, place: Location, data: bytes) -> "Stowed":
        stowed = cls(place, hashlib.sha256(data).hexdigest())
        open_folder(place).put(stowed.digest, data)
        return stowed

    def fetch(self) -> Any:
        data = open_folder(self.place).get(self.digest) or b""
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise DamagedStore(
                f"Values that a worker left in {self.place.name} are lost or altered.\n"
                "Set scratch to a place that all workers share, and run the job again."
            )
        return pickle.loads(data)


@dataclass(frozen=True)
class _StowedPayload:
    stowed: Stowed
    source = None

    def cut(self, region: Region) -> Payload:
        return self.stowed.fetch().cut(region)

    def read_into(self, outs: Sequence[np.ndarray]) -> bytes | None:
        return self.stowed.fetch().read_into(outs)


def stow_parcel(parcel: Parcel, place: Location) -> Parcel:
    if parcel.loaded < _WORTHWHILE:
        return parcel
    return replace(parcel, blocks=(), stowed=Stowed.of(place, pickle.dumps(parcel.blocks, 5)))


def blocks_of(parcel: Parcel) -> tuple[Any, ...]:
    return parcel.stowed.fetch() if parcel.stowed else parcel.blocks


def with_blocks(parcel: Parcel, blocks: tuple[Any, ...]) -> Parcel:
    """The parcel with other blocks, stowed if it was."""
    changed = replace(parcel, blocks=blocks, stowed=None)
    return stow_parcel(changed, parcel.stowed.place) if parcel.stowed else changed


def stow_piece(piece: Piece, place: Location) -> Piece:
    if piece.payload.source or len(data := pickle.dumps(piece.payload, 5)) < _WORTHWHILE:
        return piece
    return replace(piece, payload=_StowedPayload(Stowed.of(place, data)))
