"""Where a rank stands among the others. This loads no torch."""

import os
import socket
from dataclasses import dataclass

from tvm_stack.errors import DeviceError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int  # on this machine
    local_size: int
    meeting: str | None  # a file that the ranks meet through; None under torchrun


def launched_place() -> Place | None:
    """Reads this rank's place from torchrun's variables. None means that the process was started alone."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    defaults = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    values = [os.environ.get(name, default) for name, default in defaults.items()]
    if not all(value.isdecimal() for value in values):
        raise DeviceError(f"{', '.join(defaults)} are {values}, and must be numbers. Let torchrun set them.")
    rank, size, local_rank, local_size = map(int, values)
    return Place(rank, size, local_rank, max(local_size, 1), None) if size > 1 else None


def own_address(place: Place) -> str:
    """What a rank listens on: loopback, or the address by which this machine reaches torchrun's master."""
    if place.meeting or place.local_size == place.size:
        return LOOPBACK
    master = os.environ["MASTER_ADDR"]
    try:
        family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # only looks up the route
            return str(probe.getsockname()[0])
    except OSError as error:
        raise DeviceError(f"There is no route to MASTER_ADDR, which is {master}: {error}.") from error
