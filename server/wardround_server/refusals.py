"""Why the coordinator refuses a request that is well formed. The API gives each its HTTP status."""

from wardround.errors import WardroundError


class Unauthenticated(WardroundError):
    """The token is absent, unknown, expired or revoked."""


class Forbidden(WardroundError):
    """The caller is known, and may not do this."""


class NotFound(WardroundError):
    """The request names something that is not there."""


class Gone(WardroundError):
    """The request names something that has been purged."""


class Conflict(WardroundError):
    """The request does not fit what is stored now."""


class TooLarge(WardroundError):
    """The request is past a stated limit."""


class Stalled(WardroundError):
    """The request's body stopped arriving."""


class Unavailable(WardroundError):
    """The same request may work later."""
