"""The error that the service turns into an HTTP response."""

from ucan_dist.errors import InputError, ReleaseConflict, UcanError, explained


class HTTPError(UcanError):
    """An error with an HTTP status. `release` and `space` say what would have answered, where that is known."""

    def __init__(self, status: int, message: str, release: str | None = None, space: str | None = None) -> None:
        super().__init__(message)
        self.status, self.release, self.space = status, release, space

    def body(self) -> dict[str, str | None]:
        """Return the JSON that the client gets."""
        answering = {"space": self.space, "release": self.release} if self.release else {}
        return {"detail": str(self), **answering}

    @classmethod
    def from_exception(cls, error: BaseException) -> "HTTPError":
        """Return any error as an `HTTPError`: with its own status if it has one, 4xx for bad input, and otherwise 500.

        The result is always a new object with no traceback, whose frames would keep an old release in memory.
        """
        user_error = explained(error)
        if isinstance(user_error, HTTPError):
            return cls(user_error.status, str(user_error), user_error.release, user_error.space)
        if isinstance(user_error, ReleaseConflict):
            return cls(409, str(user_error), user_error.release, user_error.space)
        return cls(400 if isinstance(user_error, InputError) else 500, str(user_error))
