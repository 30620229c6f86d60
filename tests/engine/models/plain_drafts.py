"""Each draft written out plainly over a whole sequence: no cache, no pages, and positions as its authors count them.

Each function takes the target's `hidden_states` for all but the last token of `tokens`, and the `drafts` that were
proposed after it. It gives the logits at each depth, over the target's vocabulary.
"""

import json

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from tests.kernels.plain_recall import recalled_logits


class Plain:
    def __init__(self, folder, defaults=None):
        self.config = (defaults or {}) | json.loads((folder / "config.json").read_text())
        self.body = self.config.get("transformer_layer_config", self.config)
        stored = load_file(folder / "model.safetensors")
        self.tensors = {name: t.float() if t.is_floating_point() else t for name, t in stored.items()}

    def linear(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        return (
            x / (x.square().mean(-1, keepdim=True) + self.body["rms_norm_eps"]).sqrt() * self.tensors[f"{name}.weight"]
        )

    def heads(self, prefix, name, x, count):
        x = self.linear(f"{prefix}self_attn.{name}_proj", x).view(len(x), count, -1).transpose(0, 1)
        norm = f"{prefix}self_attn.{name}_norm"
        return self.norm(norm, x) if f"{norm}.weight" in self.tensors else x

    def rotate(self, x, first):
        half = x.shape[-1] // 2
        angles = torch.arange(first, first + x.shape[1])[:, None] / self.body["rope_theta"] ** (
            torch.arange(half) / half
        )
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def layer(self, prefix, residual, asking, seen, causal):
        """The rows of `asking` are the last of those `seen`."""
        queries = self.heads(prefix, "q", asking, self.body["num_attention_heads"])
        keys, values = (self.heads(prefix, name, seen, self.body["num_key_value_heads"]) for name in "kv")
        queries, keys = self.rotate(queries, len(seen) - len(asking)), self.rotate(keys, 0)
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=causal, enable_gqa=True)
        x = residual + self.linear(f"{prefix}self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        inner = self.norm(f"{prefix}post_attention_layernorm", x)
        inner = silu(self.linear(f"{prefix}mlp.gate_proj", inner)) * self.linear(f"{prefix}mlp.up_proj", inner)
        return x + self.linear(f"{prefix}mlp.down_proj", inner)

    def widened(self, logits):
        if "d2t" not in self.tensors:
            return logits
        whole = torch.full((self.body["vocab_size"],), -torch.inf)
        whole[self.tensors["t2d"]] = logits
        return whole


def chain(states, tokens, drafts, step):
    """Row i pairs state i with token i + 1; each depth adds a row made of the draft's own state and token."""
    tokens, logits = list(tokens[1:]), []
    for draft in drafts:
        state, row = step(states, torch.tensor(tokens))
        logits.append(row)
        states, tokens = torch.cat([states, state[None]]), [*tokens, draft]
    return torch.stack(logits)


def trained_mtp(folder, model, hidden_states, tokens, drafts):
    theta = model.config.rope_parameters["rope_theta"]
    head = Plain(folder, model.config.to_dict() | {"rope_theta": theta})
    outside = torch.full((model.config.vocab_size,), -torch.inf).index_fill(
        0, head.tensors["draft_token_ids"].long(), 0
    )

    def step(states, ids):
        joined = torch.cat([head.norm("enorm", model.model.embed_tokens(ids)), head.norm("hnorm", states)], dim=-1)
        x = head.linear("eh_proj", joined)
        normed = head.norm("input_layernorm", x)
        state = head.norm("shared_head.norm", head.layer("", x, normed, normed, causal=True))[-1]
        if not head.config.get("recall"):
            return state, model.lm_head(state) + outside
        bonuses = head.linear("recall.gate", state) + head.tensors["recall.bias"]
        context = [tokens[0], *ids.tolist()]
        return state, recalled_logits(model.lm_head(state), head.tensors["draft_token_ids"], context, bonuses)

    return chain(hidden_states[-1], tokens, drafts, step)


def native_mtp(mtp, model, hidden_states, tokens, drafts):
    """Not ours at all: transformers' MtpModel."""

    def step(states, ids):
        positions = torch.arange(1, len(ids) + 1)[None]
        state = mtp.forward_layer(0, states[None], positions, None, input_ids=ids[None])[0, -1]
        return state, model.lm_head(state)

    return chain(hidden_states[-1], tokens, drafts, step)


def eagle3(folder, aux_layers, model, hidden_states, tokens, drafts):
    head = Plain(folder)
    prefix = "midlayer." if "midlayer.hidden_norm.weight" in head.tensors else "layers.0."
    table = head.tensors.get("embed_tokens.weight", model.model.embed_tokens.weight)
    streams = [hidden_states[aux] for aux in aux_layers]
    if head.config.get("fc_norm"):
        streams = [head.norm(f"fc_norm.{index}", stream) for index, stream in enumerate(streams)]
    features = torch.cat(streams, dim=-1)
    features = head.norm("input_norm", features) if head.config.get("norm_before_fc") else features
    speculators, norm_output = "speculators_model_type" in head.config, head.config.get("norm_output")

    def step(states, ids):
        normed = head.norm(f"{prefix}hidden_norm", states)
        joined = torch.cat([head.norm(f"{prefix}input_layernorm", table[ids]), normed], dim=-1)
        residual = normed if head.config.get("norm_before_residual") else states
        state = head.layer(prefix, residual, joined, joined, causal=True)[-1]
        final = head.norm("norm", state)
        scored = state if norm_output is False and not speculators else final
        return final if norm_output and speculators else state, head.widened(head.linear("lm_head", scored))

    return chain(head.linear("fc", features), tokens, drafts, step)


def dspark(folder, aux_layers, model, hidden_states, tokens, drafts):
    """Gives each depth's confidence too, if there is a head for it."""
    head = Plain(folder)
    config = head.config
    context = head.norm("hidden_norm", head.linear("fc", torch.cat([hidden_states[aux] for aux in aux_layers], dim=-1)))
    x = head.tensors["embed_tokens.weight"][[tokens[-1]] + [config["mask_token_id"]] * (config["block_size"] - 1)]
    for index in range(head.body["num_hidden_layers"]):
        normed = head.norm(f"layers.{index}.input_layernorm", x)
        x = head.layer(f"layers.{index}.", x, normed, torch.cat([context, normed]), causal=False)
    block = head.norm("norm", x)[0 if config.get("sample_from_anchor", True) else 1 :]

    logits, confidence, memory = [], [], torch.zeros(config["markov_rank"])
    for state, previous in zip(block, [tokens[-1], *drafts[:-1]]):
        row, judged = head.linear("lm_head", state), state
        if config["markov_rank"]:
            code = head.tensors["markov_head.markov_w1.weight"][previous]
            judged = torch.cat([state, code]) if config["confidence_head_with_markov"] else state
            if config["markov_head_type"] == "gated":
                code = code * head.linear("markov_head.gate_proj", torch.cat([state, code])).sigmoid()
            elif config["markov_head_type"] == "rnn":
                gate, new, out = head.linear("markov_head.joint_proj", torch.cat([memory, code, state])).chunk(3)
                memory, code = gate.sigmoid() * memory + (1 - gate.sigmoid()) * new.tanh(), out.tanh()
            row = row + head.linear("markov_head.markov_w2", code)
        logits.append(head.widened(row))
        if config["enable_confidence_head"]:
            confidence.append(float(head.linear("confidence_head.proj", judged).sigmoid()))
    return torch.stack(logits), confidence
