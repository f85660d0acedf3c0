"""The release's public surface, by its own `tests.formats.surface`."""

from coldrow import sizes
from coldrow.clients.admin import AdminClient, Metrics
from coldrow.process import ServerProcess
from tests.formats import surface


def lines():
    """With the names that its examples import, which it did not pin."""
    found = surface.surface()
    for cls in (AdminClient, Metrics, ServerProcess):
        found += surface.class_members(cls.__name__, cls)
    for function in (sizes.parse_size, sizes.format_size):
        found += surface.signature_of(function.__name__, function)
    return found
