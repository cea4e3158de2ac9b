"""Whom the server has revoked, and when. All that a subject began before then is void."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from mcpwire._protocol import framing
from mcpwire._runtime.source import Source
from mcpwire._session.peer import Call

# How far the clocks of two machines may differ.
_SKEW_SECONDS = 5


def name_of(subject: object) -> str | None:
    """A verifier may give a database's number or a UUID, which names the same subject as text."""
    return None if subject is None else str(subject)


def subject_in(identity: str) -> str | None:
    """From the owner that is stored with a session or a task."""
    return name_of(framing.decode(identity.encode())[0]) if identity else None


def _begun(source: Source) -> float:
    issued = (source.token.claims or {}).get("iat") if source.token else None
    return min(source.since, issued) if isinstance(issued, int | float) else source.since


class Revoked(dict[str, float]):
    """Each subject, and the Unix time of their last revocation."""

    def voids(self, subject: object, begun: float) -> bool:
        return subject is not None and begun < self.get(str(subject), 0)

    def bars(self, source: Source) -> bool:
        """Whether it was let in before a revocation, or with a token that was issued before."""
        return self.voids(source.caller.subject, _begun(source))

    def learn(self, subject: str, when: float) -> bool:
        """Whether it is news."""
        if is_new := when > self.get(subject, 0):
            self[subject] = when
        return is_new

    def forget_older_than(self, seconds: float) -> None:
        horizon = time.time() - seconds
        for subject in [each for each, when in self.copy().items() if when < horizon]:
            self.pop(subject, None)


@dataclass(eq=False, repr=False)
class Revocation:
    """One piece of news, as each part of a runtime acts on it."""

    subjects: Mapping[str, float]
    # The call that revokes, which is left to end by itself.
    spared: Call | None

    def hits(self, subject: object, begun: float) -> bool:
        """If it is heard late, as after an outage, it leaves what was begun well after it."""
        when = None if subject is None else self.subjects.get(str(subject))
        return when is not None and begun < when + _SKEW_SECONDS

    def hits_source(self, source: Source | None) -> bool:
        return source is not None and self.hits(source.caller.subject, _begun(source))
