"""Conversations that outlast their requests."""

from __future__ import annotations

import hashlib
import itertools
import secrets
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tmcy.core.request import CacheSalt, RequestState
from tmcy.core.session_param import SessionParam
from tmcy.core.status import Refusal, Status
from tmcy.engine.frontend.prompt import Prompt


class _Turn(NamedTuple):
    request: RequestState
    prompt: Prompt
    last: bool


@dataclass
class _Session:
    replica: int
    salt: int  # its own, which counts only without prefix caching
    history: Prompt | None = None


class Sessions:
    """Each session's history, and each request's cache salt. Safe from any thread.

    A session is only its tokens. Its keys and values stay in the cache like anyone's, until they are
    evicted, and the next turn finds what is left of them by its prefix. Without prefix caching every
    session, and every request outside one, has a salt of its own.

    A turn enters the history when it is next looked at after its end, so the step loop has no part in
    this. A turn that fails, or is cancelled before it runs, leaves the history as it was.

    Args:
        forget: called with a replica and a private salt in it whose blocks nobody can use any more.
    """

    def __init__(self, *, share_prefixes: bool, forget: Callable[[int, int], object]) -> None:
        self._share_prefixes, self._private_salts = share_prefixes, itertools.count(1)
        self._secret = secrets.token_bytes(16)
        self._forget = forget
        self._lock = threading.RLock()
        self._sessions: dict[int, _Session] = {}
        self._counts: Counter[int] = Counter()  # of sessions, by replica
        self._turns: dict[int, _Turn] = {}

    def home(self, session_id: int) -> int | None:
        """The replica that a session lives on, if there is such a session."""
        with self._lock:
            self.settle(session_id)
            session = self._sessions.get(session_id)
            return session.replica if session else None

    def begin(
        self, param: SessionParam | None, prompt: Prompt, request: RequestState, replica: int, cache_salt: str | None
    ) -> tuple[Prompt, CacheSalt]:
        """Start a turn, and return its whole input. Raises Refusal."""
        if param is None:
            return prompt, self._shared_salt(cache_salt) or CacheSalt(next(self._private_salts), transient=True)
        with self._lock:
            if self.home(param.id) not in (None, replica) or param.id in self._turns:
                raise Refusal(Status.CONFLICT, f"session {param.id} is still running a request")
            if param.id not in self._sessions:
                if not param.start:
                    raise Refusal(Status.INVALID, f"there is no session {param.id}; begin one with start=True")
                self._sessions[param.id] = _Session(replica, next(self._private_salts))
                self._counts[replica] += 1
            session = self._sessions[param.id]
            if session.history is not None and not param.start:
                history = session.history if param.step < 0 else session.history.first(param.step)
                prompt = history.followed_by(prompt)
            self._turns[param.id] = _Turn(request, prompt, param.end)
            own = CacheSalt(session.salt, transient=param.end, resumed=session.history is not None)
            return prompt, self._shared_salt(cache_salt) or own

    def end(self, session_id: int) -> Status:
        """Forget an idle session: OK, or INVALID if there is none, or CONFLICT if it is running."""
        with self._lock:
            self.settle(session_id)
            if session_id in self._turns:
                return Status.CONFLICT
            if session_id not in self._sessions:
                return Status.INVALID
            self._erase(session_id)
            return Status.OK

    def settle(self, session_id: int) -> None:
        """If the session's turn has ended, let it take effect."""
        with self._lock:
            turn = self._turns.get(session_id)
            if turn is None or not turn.request.progress.ending:
                return
            del self._turns[session_id]
            session, state = self._sessions[session_id], turn.request
            if turn.last and state.status in (Status.FINISH, Status.CANCEL):
                self._erase(session_id)
            elif state.seq_len:
                session.history = turn.prompt.followed_by(Prompt.of(np.array(turn.request.progress.tokens(), np.int32)))
            elif session.history is None:
                self._erase(session_id)

    def count_idle(self, replica: int) -> int:
        with self._lock:
            for session_id in list(self._turns):
                self.settle(session_id)
            return self._counts[replica] - sum(self._sessions[each].replica == replica for each in self._turns)

    def clear(self) -> None:
        with self._lock:
            self._sessions.clear()
            self._counts.clear()
            self._turns.clear()

    def _erase(self, session_id: int) -> None:
        session = self._sessions.pop(session_id)
        self._counts[session.replica] -= 1
        if not self._share_prefixes:
            self._forget(session.replica, session.salt)

    def _shared_salt(self, cache_salt: str | None) -> CacheSalt | None:
        """None without prefix caching. The hash is keyed, so that nobody can make up a salt that equals another's."""
        if not self._share_prefixes:
            return None
        if cache_salt is None:
            return CacheSalt()
        digest = hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=8, key=self._secret).digest()
        return CacheSalt(int.from_bytes(digest, "little", signed=True))
