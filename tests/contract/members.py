"""Every member of the Platform protocol, as `role.member`. A new one appears here unasked."""

import inspect
import typing
from typing import NamedTuple

from hyper_parallel.platform import api
from hyper_parallel.platform.api.device import Event, OffloadedTensor, Stream
from hyper_parallel.platform.api.training_state import OptimizerAccess


class Member(NamedTuple):
    id: str
    role: str
    name: str
    declaration: object  # the protocol's function or property


def _roles():
    for name, member in vars(api.Platform).items():
        if isinstance(member, property) and (role := typing.get_origin(typing.get_type_hints(member.fget)["return"])):
            yield name, role


ROLES = dict(_roles())
# Objects that a member returns.
RESULTS = {
    "Group": api.Group,
    "OptimizerAccess": OptimizerAccess,
    "OffloadedTensor": OffloadedTensor,
    "Stream": Stream,
    "Event": Event,
}

MEMBERS = {
    f"{role}.{name}": Member(f"{role}.{name}", role, name, declaration)
    for role, protocol in {**ROLES, **RESULTS, "platform": api.Platform}.items()
    for part in protocol.__mro__
    for name, declaration in vars(part).items()
    # The platform's own properties are its name, the roles, and the earlier views of them.
    if not name.startswith("_") and (role != "platform" or inspect.isfunction(declaration))
}
