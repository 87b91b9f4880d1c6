"""The one exception type, and the one warning type."""


class FuselineError(Exception):
    """Every error that Fuseline raises on purpose."""


class FuselineWarning(UserWarning):
    """The program is right, but slower than it could be."""
