"""Check that both checkouts give the same tokens and logprobs, by ==, on the default model and each tiny family."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from tests.released.compare.checkouts import DEFAULT_MODEL
from tests.support.clients import prompt_of
from tests.support.tiny_drafts import write_dspark, write_eagle3
from tests.support.tiny_families import RELEASED, write_family

LONG_PROMPT = 1200  # more than one step takes
OUTPUT_TOKENS = 40  # more than the tiny families' windows
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "top_p": 0.95, "seed": 7},
}
# The model, the draft, and other settings.
DEPLOYMENTS = [
    (DEFAULT_MODEL, "auto", {}),
    *((family, "lookup", {}) for family in RELEASED if "num_nextn_predict_layers" not in RELEASED[family]),
    *((family, "mtp", {}) for family in RELEASED if "num_nextn_predict_layers" in RELEASED[family]),
    ("mistral", "eagle3", {}),
    ("qwen2", "dspark", {"prefill": 0}),
]
HEADS = {"eagle3": write_eagle3, "dspark": write_dspark}


def requests(sampling):
    """In order, since the later ones find the earlier ones' pages. Each sampling has prompts of its own."""

    def prompt(length, name=""):
        return prompt_of(length, f"{sampling}/{length}/{name}")

    long = prompt(LONG_PROMPT)
    return {
        "a chat": {"messages": [{"role": "user", "content": f"Why is the sky blue? Be {sampling}."}]},
        "one token": {"prompt": prompt(1)},
        "a repetitive prompt": {"prompt": prompt(7) * 6},
        "a long prompt": {"prompt": long},
        "that again": {"prompt": long},
        "its start, with another end": {"prompt": long[:500] + prompt(30)},
        "its start, of whole pages": {"prompt": long[:96]},
        "one page": {"prompt": prompt(16)},
        "four pages": {"prompt": prompt(64)},
        "those again": {"prompt": prompt(64)},
        "those, and one token": {"prompt": prompt(64) + prompt(1)},
        "choices": {"prompt": prompt(75), "n": 3},
        "choices of whole pages": {"prompt": prompt(48), "n": 3},
        "choices of a cached prompt": {"prompt": prompt(48), "n": 3},
        "prompt logprobs": {"prompt": prompt(70), "echo": True},
        "prompt logprobs of a cached prompt": {"prompt": prompt(64), "echo": True},
        "penalties": {"prompt": prompt(20), "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    }


def answer(cluster, request, logprobs):
    route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    asked = {"logprobs": True, "top_logprobs": 3} if "messages" in request else {"logprobs": 3}
    usual = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "return_token_ids": True}
    return cluster.post(route, usual | request | (asked if logprobs else {}))


def answers(cluster):
    """One at a time with logprobs, and then all at once without, since greedy steps then take a path of their own."""
    cases = {
        f"{sampling}, {name}": request | fields
        for sampling, fields in SAMPLINGS.items()
        for name, request in requests(sampling).items()
    }
    replies = {}
    for name, request in cases.items():
        replies[name] = answer(cluster, request, logprobs=True)
        if name.endswith("repetitive prompt"):
            choice = replies[name]["choices"][0]
            turn = request | {"prompt": choice["prompt_token_ids"] + choice["token_ids"] + prompt_of(5, name)}
            replies[f"{name}, with its answer"] = answer(cluster, turn, logprobs=True)
    with ThreadPoolExecutor(len(cases)) as pool:
        for sampling in SAMPLINGS:
            batch = {f"{name}, in a batch": request for name, request in cases.items() if name.startswith(sampling)}
            replies |= zip(batch, pool.map(lambda request: answer(cluster, request, logprobs=False), batch.values()))
    return replies


def outputs(reply):
    keys = ("index", "token_ids", "logprobs", "text", "finish_reason")
    return [
        [choice.get(key) for key in keys] + [choice.get("message", {}).get("content")] for choice in reply["choices"]
    ]


def usage(replies, group, key):
    return sum(reply["usage"][f"{group}_tokens_details"][key] for reply in replies.values())


def agree(checkouts, label, model, settings):
    both = []
    for checkout in checkouts:
        with checkout.serve(model, **settings) as cluster:
            both.append(answers(cluster))
    differing = [name for name in both[0] if outputs(both[0][name]) != outputs(both[1][name])]
    cached = " and ".join(str(usage(replies, "prompt", "cached_tokens")) for replies in both)
    accepted = " and ".join(str(usage(replies, "completion", "accepted_prediction_tokens")) for replies in both)
    equal = len(both[0]) - len(differing)
    print(f"{label}: {equal} of {len(both[0])} equal; cached tokens {cached}; accepted drafts {accepted}", flush=True)
    for name in differing:
        tokens = [[choice["token_ids"] for choice in replies[name]["choices"]] for replies in both]
        print(f"  {name}: {'logprobs or text differ' if tokens[0] == tokens[1] else 'tokens differ'}", flush=True)
    return not differing


def add_arguments(parser):
    parser.add_argument("--only", nargs="+", choices=["default", *RELEASED], help="only these models")


def run(checkouts, options):
    results = []
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name, draft, settings in DEPLOYMENTS:
        if options.only and ("default" if name == DEFAULT_MODEL else name) not in options.only:
            continue
        label, model = f"{name} with --draft {draft}", name
        with tempfile.TemporaryDirectory() as folder:
            if name in RELEASED:
                layers = {"num_hidden_layers": 8} if draft == "eagle3" else {}  # it reads three different ones
                model = write_family(Path(folder, "model"), name, max_position_embeddings=2048, **layers)
                settings = settings | {"draft_length": 3}
            if draft in HEADS:
                draft = HEADS[draft](Path(folder, "head"), model)
            results.append(agree(checkouts, label, model, settings | {"draft": draft}))
    sys.exit(not all(results))
