"""How many bytes of new constants a model may gain."""

import contextlib
from collections.abc import Iterator

from exportslim.driver.context import Context
from exportslim.errors import InputError

# Users ship the file, and expect an optimizer to leave its size about as it was. The allowance holds the
# tables that models compute on every call: a float causal mask for 384 tokens, or rotary tables for 1,024.
_ALLOWANCE = 768 << 10
_SHARE_OF_WEIGHTS = 0.04


class Budget:
    """One for all the methods of a model, and all the rounds of lowering it."""

    def __init__(self, max_growth: int | None = None) -> None:
        if max_growth is not None and (type(max_growth) is not int or max_growth < 0):
            raise InputError(
                f"max_constant_growth is {max_growth!r}. Pass a whole number of bytes, 0 or more, "
                "or None for the default."
            )
        self._max_growth, self.spent = max_growth, 0
        self._most_weights = 0  # of any program so far

    @property
    def room(self) -> float:
        """The bytes that are left."""
        return max(self._limit(self._most_weights) - self.spent, 0)

    def _limit(self, weights: int) -> float:
        return _ALLOWANCE + weights * _SHARE_OF_WEIGHTS if self._max_growth is None else self._max_growth

    @contextlib.contextmanager
    def lent_to(self, context: Context) -> Iterator[None]:
        """Set the context's limit on constants, and charge what the passes add."""
        editor, signature = context.editor, context.editor.signature
        assert signature
        # Removing a weight that nothing reads earns no room, since lowering drops it anyway.
        constants = (editor.constant(x) for x in signature.specs if x.users)
        weights = sum(tensor.nbytes for tensor in constants if tensor is not None)
        self._most_weights = max(self._most_weights, weights)
        context.size_limit = weights + self._limit(weights) - self.spent
        yield
        self.spent += max(signature.stored_bytes - weights, 0)
