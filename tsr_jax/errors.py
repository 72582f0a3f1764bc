"""The one exception that the commands print without a traceback."""


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""
