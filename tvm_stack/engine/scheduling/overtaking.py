"""Which short request may start out of turn, so that long ones do not hold it up."""

from collections import deque

from tvm_stack.engine.request import Request

SHORT_PROMPT = 256  # tokens, and at most half a step
BRIEF_ANSWER = 16  # tokens

_SAVED_STEPS = 2  # the most credit, in steps


class Overtaking:
    """Overtakers get no more of the engine's tokens than requests in turn do, so nothing starves."""

    def __init__(self, step_tokens: int) -> None:
        self._longest = min(SHORT_PROMPT, step_tokens // 2)
        self._credit = self._most_credit = _SAVED_STEPS * step_tokens
        self._short: dict[Request, None] = {}  # short requests that wait and have never run, oldest first

    def add(self, request: Request) -> None:
        if request.leads and request.cached_tokens is None and len(request.prompt) <= self._longest:
            self._short[request] = None

    def forget(self, request: Request) -> None:
        self._short.pop(request, None)

    def candidate(self) -> Request | None:
        """The short request that asks for least."""
        request = min(self._short, key=_work, default=None)
        return request if request and _cost(request) <= self._credit else None

    def charge(self, request: Request) -> None:
        self._credit -= 2 * _cost(request)  # once for what it will earn itself

    def earn(self, tokens: int) -> None:
        self._credit = min(self._credit + tokens, self._most_credit)


def is_held_up(request: Request, running: list[Request], waiting: deque[Request], room: int) -> bool:
    """Whether more than `room` tokens of larger prompts are ahead of it."""
    ahead = sum(len(other.prompt) - other.computed for other in running if other.computed < len(other.prompt))
    for other in waiting:
        if other is request or ahead > room:
            break
        if _work(other) > _work(request) or not other.leads:
            ahead += len(other.tokens)
    return ahead > room


def displaced_by(request: Request, running: list[Request]) -> Request | None:
    """The last request that should give way: a further choice, or for a brief answer a longer task."""

    def gives_way(other: Request) -> bool:
        left = len(other.tokens) - other.computed + other.room
        return not other.leads or (request.room <= BRIEF_ANSWER and left > _work(request) + BRIEF_ANSWER)

    return next(filter(gives_way, reversed(running[1:])), None)  # the first always goes on


def _work(request: Request) -> int:
    return len(request.tokens) + request.room


def _cost(request: Request) -> int:
    return len(request.prompt) + min(request.room, BRIEF_ANSWER)
