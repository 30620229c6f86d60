"""What happens between a step's logits and its tokens: logits processors, grammars and logprobs."""
