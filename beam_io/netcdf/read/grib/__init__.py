"""Opens GRIB files as lazy datasets that hold every message.

`framing` finds the messages, and `messages` reads their keys through ecCodes. `naming` sorts them
into variables, `opening` makes the dataset of those, and `arrays` decodes a message where its
values are needed. `describing` tells the planner what it must know to join such datasets.
"""

from beam_io.netcdf.read.grib.opening import open_grib

__all__ = ["open_grib"]
