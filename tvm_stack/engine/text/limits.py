"""How long a prompt may be."""

from tvm_stack.errors import ContextLengthError

# A rendered chat may have so many characters for each token of the context, and at least the second number.
CHARACTERS_PER_TOKEN, LEAST_CHARACTERS = 16, 2**20


def longest_prompt(max_context: int) -> int:
    """In characters."""
    return max(CHARACTERS_PER_TOKEN * max_context, LEAST_CHARACTERS)


def too_long(size: str, max_context: int, field: str, shared: bool = True) -> ContextLengthError:
    """Clients such as litellm and LangChain know an overflow by the start of either sentence."""
    # An encoder's context is its own, and loading cannot lengthen it.
    rest = ", the answer included. Shorten the prompt, or load the model with a longer context."
    return ContextLengthError(
        f"The prompt is too long: it has {size}. This model's maximum context length is {max_context} "
        f"tokens{rest if shared else '. Shorten the prompt.'}",
        field,
    )
