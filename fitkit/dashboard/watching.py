"""The dashboard of runs that other processes write."""

from collections.abc import Sequence

from fitkit.dashboard.app import Board
from fitkit.dashboard.following import Follower


class Watcher(Board):
    def __init__(self, followers: Sequence[Follower]) -> None:
        super().__init__([follower.view for follower in followers])
        self._followers = followers
        self.failure: Exception | None = None

    def poll(self) -> bool:
        try:
            return max(follower.poll() for follower in self._followers)
        except (OSError, ValueError) as error:
            self.failure = error
            self.exit()
            return False
