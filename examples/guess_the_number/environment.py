"""textarena's GuessTheNumber, for `--environment examples/guess_the_number/environment.py:Game`.

It needs `pip install textarena`. A row needs only a prompt, such as "Let us play."
"""

import threading

import textarena

# textarena draws from Python's global generator, which a worker's games share.
_DRAWING = threading.Lock()


class Game:
    def reset(self, seed: int) -> str:
        """A group's episodes get the same seed, and so the same number."""
        self._game, self._is_over = textarena.make("GuessTheNumber-v0-raw"), False
        with _DRAWING:
            self._game.reset(num_players=1, seed=seed)
        return f"\n\n{self._news()}\nMake each guess with the tool."

    def guess(self, number: int) -> str:
        """Guesses the hidden number.

        Args:
            number: The guess.
        """
        if self._is_over:
            raise ValueError("the game is over")
        self._is_over, _ = self._game.step(f"[{number}]")
        return "The game is over." if self._is_over else self._news()

    def get_reward(self) -> float:
        """A game that the model has walked away from is lost."""
        rewards, _ = self._game.close()
        return rewards[0] if self._is_over else 0.0

    def _news(self) -> str:
        _, messages = self._game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != 0)
