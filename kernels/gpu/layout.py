"""The interface's constants, in the form that a Triton kernel may read from its module."""

import triton.language as tl

from twostroke.cluster import pages
from twostroke.kernels import interface as k

PAGE_TOKENS = tl.constexpr(pages.PAGE_TOKENS)
NO_TOKEN = tl.constexpr(k.NO_TOKEN)

FIELDS = tl.constexpr(k.FIELDS)
LENGTH, WRITE_FROM = tl.constexpr(k.LENGTH), tl.constexpr(k.WRITE_FROM)
SEED_LOW, SEED_HIGH = tl.constexpr(k.SEED_LOW), tl.constexpr(k.SEED_HIGH)
TEMPERATURE = tl.constexpr(k.TEMPERATURE)
TOP_K, TOP_P, MIN_P = tl.constexpr(k.TOP_K), tl.constexpr(k.TOP_P), tl.constexpr(k.MIN_P)

RUN_SLOT, RUN_ROW, RUN_KNOWN = tl.constexpr(k.RUN_SLOT), tl.constexpr(k.RUN_ROW), tl.constexpr(k.RUN_KNOWN)
RUN_DRAFTS, RUN_SAMPLE, RUN_FORCED = tl.constexpr(k.RUN_DRAFTS), tl.constexpr(k.RUN_SAMPLE), tl.constexpr(k.RUN_FORCED)
RUN_COLUMNS = tl.constexpr(k.RUN_COLUMNS)
