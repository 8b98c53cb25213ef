"""The errors that ranks raise about each other."""


class CommunicationError(RuntimeError):
    """Ranks can no longer talk: a peer has gone, or a wait ran out of time."""


class RankDivergenceError(CommunicationError):
    """Ranks that must run the same collectives in the same order did not."""


class RankTimeoutError(CommunicationError, TimeoutError):
    """A rank waited for others longer than the process group's timeout."""
