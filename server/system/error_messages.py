"""Errors as data, so that one process can raise what another has met."""

from .. import errors
from ..errors import ColdrowError, UnavailableError
from ..protos import processes_pb2 as pb
from .patience import StuckError


class AbsentError(UnavailableError):
    """No process listens, or it has ended without an answer."""


_KINDS: dict[str, type[ColdrowError]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), AbsentError, StuckError)
    if isinstance(kind, type) and issubclass(kind, ColdrowError)
}


def error_to_message(error: ColdrowError) -> pb.Error:
    """An error of a class that only one module knows travels as its nearest base in `errors`."""
    kind = next(base.__name__ for base in type(error).__mro__ if base in _KINDS.values())
    return pb.Error(kind=kind, message=str(error).encode(errors="surrogatepass"))


def error_from_message(message: pb.Error) -> ColdrowError:
    return _KINDS[message.kind](message.message.decode(errors="surrogatepass"))
