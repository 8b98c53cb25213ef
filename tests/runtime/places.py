"""A script that joins its job with no framework, and writes down what it found there."""

import json
import os
import sys
from pathlib import Path

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world

SCRIPT = __file__


def found(folder, *keys):
    """By rank. It removes the files."""
    places = {}
    for path in Path(folder).glob("place*.json"):
        place = json.loads(path.read_text())
        places[place["rank"]] = tuple(place[key] for key in keys)
        path.unlink()
    return [places[rank] for rank in sorted(places)]


if __name__ == "__main__":
    hp.barrier()
    world = current_world()
    place = {"rank": world.rank, "size": world.size, "local": world.local_rank, "host": os.uname().nodename}
    place |= {"address": world.monitor.own_address, "one host": world.one_host}
    if world.one_host:
        world.transport()
        place["transport"] = world.transport_name
    Path(*sys.argv[1:], f"place{world.rank}.json").write_text(json.dumps(place))
