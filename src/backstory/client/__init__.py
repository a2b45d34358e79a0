"""The client of `backstory serve`. It imports torch only for local inference."""

from backstory.client.client import Client
from backstory.client.connection import RequestError

__all__ = ["Client", "RequestError"]
