"""The ways in which an extension fails to load."""

BUILD_COMMAND = "bash build.sh --custom-ops on --strict on"


class ExtensionError(ImportError):
    """An extension could not be loaded. The portable ops still work."""


class ExtensionMissingError(ExtensionError):
    """It is not installed."""


class ExtensionLoadError(ExtensionError):
    """It is there, but broken or built for another system."""


class ExtensionVersionError(ExtensionError):
    """It was built for another version of hyper_parallel."""
