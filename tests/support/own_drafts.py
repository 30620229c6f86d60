"""The drafts inside checkpoints that transformers has no class for, as its layers with the rest written out plainly.

Its methods are oracles like those of `tests/engine/models/plain_drafts.py`.
"""

import contextlib
import copy
import re
import tempfile
from functools import partial

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm
from transformers import AutoModelForCausalLM

DSPARK_LAYERS = 3


class OwnDraft:
    def __init__(self, target, randomise):
        config, hidden = copy.deepcopy(target.config), target.config.hidden_size
        self.target, self.streams = target, config.model_type == "deepseek_v4"
        self.block = getattr(config, "dspark_block_size", 0)
        count = config.num_hidden_layers = DSPARK_LAYERS if self.block else 1
        config.layer_types = ["sliding_attention" if self.streams else "indexed_attention"] * count
        config.mlp_layer_types, config.indexer_types = ["moe" if self.streams else "sparse"] * count, ["full"] * count
        torch.manual_seed(1)
        self.whole = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
        if self.block:
            rank, last = config.dspark_markov_rank, f"{count - 1}."
            shapes = {"0.main_proj": (hidden, len(config.dspark_target_layer_ids) * hidden), "0.main_norm": (hidden,)}
            shapes |= {f"{last}markov_head.markov_w{n}": (config.vocab_size, rank) for n in (1, 2)}
            shapes |= {f"{last}confidence_head.proj": (1, hidden + rank)}
        else:
            shapes = {"0.e_proj": (hidden, hidden), "0.h_proj": (hidden, hidden)} if self.streams else {}
            shapes = (shapes or {"0.eh_proj": (hidden, 2 * hidden)}) | {"0.enorm": (hidden,), "0.hnorm": (hidden,)}
        self.own = {name: torch.ones(shape) for name, shape in shapes.items()}
        randomise(self.whole.state_dict() | self.own)

    def stored(self, dtype):
        with tempfile.TemporaryDirectory() as folder:
            self.whole.save_pretrained(folder)
            saved = {
                name.removeprefix("model."): each.clone()
                for name, each in load_file(f"{folder}/model.safetensors").items()
            }
        last, tensors = (
            self.whole.config.num_hidden_layers - 1,
            {f"{name}.weight": each for name, each in self.own.items()},
        )
        for name, tensor in saved.items():
            if name.startswith("layers."):
                tensors[name.removeprefix("layers.")] = tensor
            elif name.startswith(("norm.", "hc_head")):
                tensors[f"{last}.{name}" if self.streams else "0.shared_head.norm.weight"] = tensor
        place = r"mtp.\1" if self.streams else f"model.layers.{self.target.config.num_hidden_layers}"
        return {re.sub(r"^(\d+)", place, name): tensor.to(dtype) for name, tensor in tensors.items()}

    def __call__(self, model, hidden_states, tokens, drafts):
        if not self.streams:
            return self.mtp(hidden_states[-1], tokens, drafts)
        outputs = []
        with contextlib.ExitStack() as hooks:
            for layer in model.model.layers:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, out: outputs.append(out[0])))
            model(torch.tensor([tokens[:-1]]))
        return self.dspark(outputs, tokens, drafts) if self.block else self.mtp(outputs[-1], tokens, drafts)

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.own[name], self.whole.config.rms_norm_eps)

    def body(self, x):
        """The last layer's output, that as the final norm gets it, and as it leaves it."""
        body, seen = self.whole.model, []
        with (
            body.layers[0].register_forward_pre_hook(lambda *_: (x[None],)),
            body.layers[-1].register_forward_hook(lambda _, __, out: seen.append(out[0])),
            body.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])),
        ):
            normed = body(torch.zeros(1, len(x), dtype=torch.long), use_cache=False).last_hidden_state[0]
        return *seen, normed

    def mtp(self, states, tokens, drafts):
        tokens, logits = list(tokens[1:]), []
        for depth, draft in enumerate(drafts):
            embedded = self.norm("0.enorm", self.target.model.embed_tokens(torch.tensor(tokens)))
            normed = self.norm("0.hnorm", states)
            if self.streams:
                x = linear(embedded, self.own["0.e_proj"])[:, None] + linear(normed, self.own["0.h_proj"])
            else:
                x = linear(torch.cat([embedded, normed], dim=-1), self.own["0.eh_proj"])
            with contextlib.ExitStack() as hooks:
                if depth and getattr(self.whole.config, "index_share_for_mtp_iteration", False):
                    indexer = self.whole.model.layers[0].self_attn.indexer
                    hooks.enter_context(indexer.register_forward_hook(partial(repeat_selection, depth)))
                streams, _, final = self.body(x)
            logits.append(self.target.lm_head(final[-1]))
            states, tokens = torch.cat([states, (streams if self.streams else final)[-1:]]), [*tokens, draft]
        return torch.stack(logits)

    def dspark(self, outputs, tokens, drafts):
        config, last = self.whole.config, f"{DSPARK_LAYERS - 1}."
        joined = torch.cat([outputs[index].mean(1) for index in config.dspark_target_layer_ids], dim=-1)
        context = self.norm("0.main_norm", linear(joined, self.own["0.main_proj"]))
        for layer in self.whole.model.layers:
            layer.self_attn.forward = partial(block_attention, layer.self_attn, context)
        block = self.target.model.embed_tokens(
            torch.tensor([tokens[-1]] + [config.dspark_noise_token_id] * (self.block - 1))
        )
        _, merged, final = self.body(block[:, None].repeat(1, config.hc_mult, 1))
        codes, count = self.own[f"{last}markov_head.markov_w1"][[tokens[-1], *drafts[:-1]]], len(drafts)
        logits = self.target.lm_head(final[:count]) + linear(codes, self.own[f"{last}markov_head.markov_w2"])
        confidence = linear(torch.cat([merged[:count], codes], dim=-1), self.own[f"{last}confidence_head.proj"])
        return logits, confidence.sigmoid().flatten().tolist()


def repeat_selection(depth, _, __, chosen):
    chosen[:, -depth:] = chosen[:, -depth - 1, None]


def block_attention(own, context, hidden_states, **_):
    """Every row of the block sees the context's last window, and the whole block."""
    config, x = own.config, hidden_states[0]
    rotated, positions = config.qk_rope_head_dim, torch.arange(len(context) + len(x))
    angles = positions[:, None, None] * config.rope_theta ** -(torch.arange(0, rotated, 2) / rotated)

    def turned(heads, angles):
        pairs = torch.view_as_complex(heads[..., -rotated:].unflatten(-1, (-1, 2)).contiguous())
        pairs = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles))
        return torch.cat([heads[..., :-rotated], pairs.flatten(-2)], dim=-1)

    queries = own.q_b_norm(own.q_b_proj(own.q_a_norm(own.q_a_proj(x))).unflatten(-1, (-1, config.head_dim)))
    kv = turned(own.kv_norm(own.kv_proj(torch.cat([context, x])))[:, None], angles)[
        -config.sliding_window - len(x) :, 0
    ]
    scores = turned(queries, angles[-len(x) :]) @ kv.T * config.head_dim**-0.5
    weights = torch.cat([scores, own.sinks.expand(len(x), -1)[..., None]], dim=-1).softmax(-1)[..., :-1]
    attended = turned(weights @ kv, -angles[-len(x) :]).view(len(x), config.o_groups, -1)
    return own.o_b_proj(own.o_a_proj(attended).flatten(1))[None], None
