"""How long a sequence a model can take."""

import math
from dataclasses import dataclass

from megatron_rl.errors import InputError

_MEND = (
    "lower --rollout-max-response-len or --eval-max-response-len, or leave long prompts out "
    "with --rollout-max-prompt-len"
)


@dataclass(frozen=True)
class LengthLimit:
    name: str = ""
    tokens: float = math.inf

    def __str__(self) -> str:
        owner = "" if self.name.startswith("--") else "the model's "
        return f"{owner}{self.name} of {self.tokens}"

    def check(self, prompt_tokens: int, response_tokens: int, mend: str = _MEND) -> None:
        if prompt_tokens + response_tokens > self.tokens:
            raise InputError(
                f"a prompt of {prompt_tokens} tokens and a response of up to {response_tokens} "
                f"pass {self}; {mend}"
            )
