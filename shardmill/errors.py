"""The one exception that stands for a user's mistake."""


class ShardmillError(ValueError):
    """Bad input or settings. The message names the cause, the place and the way out."""
