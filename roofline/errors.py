"""The one exception for a user's mistake. Any other exception is a bug of ours."""


class RooflineError(Exception):
    """Bad input. The message names the file, node or option at fault, and the fix."""
