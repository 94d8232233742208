"""How many prompt tokens a step may take while streams wait for it, from the times of earlier steps."""

from typing import NamedTuple

_CPU_PAUSE, _GPU_PAUSE = 0.1, 0.25  # seconds
CPU_STEP = 0.3  # seconds of prompts with no stream beside them, for which a new request waits
_EFFICIENT_TOKENS = 128  # with fewer, much of a step's time goes to reading the weights
_FEWEST_TOKENS = 16


class Budget(NamedTuple):
    """The most prompt tokens in the next step."""

    beside_streams: int
    alone: int


NO_PROMPTS = Budget(0, 0)


class Pacer:
    """The pause is the time that prompt tokens add to a step.

    Decoding's own time is left out of it, so that a slow model still has the whole pause for its prompts.
    """

    def __init__(self, step_tokens: int, on_gpu: bool, pause: float | None) -> None:
        """`pause` is in seconds. Without one, a slow device pauses for longer rather than lose throughput."""
        usual = _GPU_PAUSE if on_gpu else _CPU_PAUSE
        self.pause = usual if pause is None else pause
        self._fewest = min(_EFFICIENT_TOKENS if pause is None else _FEWEST_TOKENS, -(-step_tokens // 4))
        self._most = step_tokens
        self._on_gpu = on_gpu
        self._alone = step_tokens
        # A guess, until a step has been timed. A GPU's step is sized for its speed, and a CPU's is not.
        self._tokens = (step_tokens / 2 if on_gpu else step_tokens / 4) * self.pause / usual
        self._decoding: float | None = None  # seconds of a recent step without prompt tokens

    @property
    def budget(self) -> Budget:
        return Budget(self.prompt_tokens, max(self._alone, self.prompt_tokens))

    @property
    def prompt_tokens(self) -> int:
        return min(max(int(self._tokens), self._fewest), self._most)

    def record(self, prompt_tokens: int, seconds: float) -> None:
        """Learn from a step that had so many prompt tokens, and no guesses."""
        if not prompt_tokens:
            known = self._decoding or seconds
            # It rises slowly, so that one stall of the host does not hide the cost of the next prompt.
            self._decoding = min(seconds, 1.25 * known)
            return
        if not self._on_gpu and prompt_tokens >= _EFFICIENT_TOKENS:
            fitting = int(prompt_tokens * CPU_STEP / seconds) // _EFFICIENT_TOKENS * _EFFICIENT_TOKENS
            self._alone = min(max(fitting, _EFFICIENT_TOKENS), self._most)
        added = seconds - (self._decoding or 0)
        noise = min(self._decoding or self.pause, self.pause / 2)
        if added > noise:
            self._tokens = prompt_tokens * self.pause / added
        elif noise:
            # A few tokens share the weights that decoding reads anyway, so they give only a lower bound.
            self._tokens = max(self._tokens, prompt_tokens * self.pause / noise)
