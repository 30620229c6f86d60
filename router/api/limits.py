"""What one HTTP request may ask for. docs/api.md states each of these."""

NESTING = 64
JSON_VALUES = 2_000_000  # counted as commas and opening brackets, before parsing
BODY_SECONDS = 60.0  # of silence while a body arrives
FIELDS = 256  # of one object in the schema
UNKNOWN_FIELDS = 64
MESSAGES = 4096
CONTENT_PARTS = 4096
TOOLS = 512
NAME_LENGTH = 256
STOP_STRINGS = 64
STOP_LENGTH = 1024
STOP_TOKEN_IDS = 256
LOGIT_BIAS = 4096
TOP_LOGPROBS = 20
LOGPROB_ENTRIES = 1_000_000  # that one response may have to hold in memory
CHOICES = 128
SEQUENCES = 512  # prompts times choices
REPEATED_BYTES = 2**22  # of grammar, stop strings and logit_bias, which each sequence carries its own copy of
TOKENS = 2**31 - 1
TOKENIZE_TOKENS = 2**18  # in /tokenize and /detokenize, unless the context is longer
DRAFT_LENGTH = 32
GRAMMAR_LENGTH = 2**20
GRAMMAR_CHOICES = 10_000
GRAMMAR_SECONDS = 10  # of processor time, to compile
LARGE_BODY = 2**16  # bytes, above which a request is prepared in a lane of its own
LARGE_BODIES_WAITING = 256
