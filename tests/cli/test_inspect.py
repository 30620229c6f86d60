import json
import shutil

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from tests.support.runners import open_runner
from tests.support.tiny_families import FAMILIES, VARIANTS, edit_config, edit_tensors
from twostroke.cli.main import app
from twostroke.cluster.errors import UserError

# DeepSeek-V4-Pro's sizes
V4_PRO = {
    "model_type": "deepseek_v4", "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128,
    "n_routed_experts": 384, "moe_intermediate_size": 3072, "o_groups": 16, "q_lora_rank": 1536, "index_topk": 1024,
    "compress_ratios": [128] + [128, 4] * 30, "torch_dtype": "bfloat16", "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}  # fmt: skip


def inspect(folder, *flags):
    result = CliRunner().invoke(app, ["inspect", str(folder), "--json", *flags])
    report = json.loads(result.stdout)
    assert isinstance(result.exception, UserError) != report["supported"]
    return report


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_it_accounts_for_every_tensor_and_agrees_with_a_worker(family, tmp_path, name):
    folder = family(name)[0]
    tensors, report = load_file(folder / "model.safetensors"), inspect(folder)
    assert (report["checked_tensors"], report["weight_bytes"]) == (
        len(tensors),
        sum(t.nbytes for t in tensors.values()),
    )
    runner = open_runner(folder, "auto", kernels="reference")
    assert report["draft"] == runner.identity.details["draft_kind"]
    growing = [group for group in runner.layout.groups if not group.is_state and not group.spec.window]
    assert report["roles"]["decode"]["kv_bytes_per_token"] == sum(
        group.page_bytes / group.page_tokens for group in growing
    )

    shutil.copy(folder / "config.json", tmp_path)
    copies = sum(t.nbytes for name, t in tensors.items() if name.startswith("model.layers.3.") and len(t) == 259)
    assert inspect(tmp_path)["weight_bytes"] == pytest.approx(report["weight_bytes"] - copies, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors, name: tensors.pop(name), "lacks the tensor"),
        (lambda tensors, name: tensors.update({name: tensors[name][1:]}), "has shape"),
        (lambda tensors, name: tensors.update({name: tensors[name].int()}), "is of type I32"),
        (lambda tensors, name: tensors.update({f"{name}_2": tensors[name].clone()}), "no place for"),
    ],
)
def test_a_fault_in_the_last_expert_is_found_from_the_header_alone(family, tmp_path, change, named):
    shutil.copytree(family("deepseek_v4")[0], tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, lambda tensors: change(tensors, "mtp.0.ffn.experts.6.w2.weight"))
    data = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(data[: 8 + int.from_bytes(data[:8], "little")])
    assert named in inspect(tmp_path)["reason"]
    assert inspect(tmp_path, "--draft", "none")["supported"]


def test_the_sizes_of_deepseek_v4_pro(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V4_PRO))
    report = inspect(tmp_path, "--tp", "8", "--prefill", "0")
    windows, pending = 61 * 128 * 512 * 2, 31 * 128 * 1024 * 4 + 30 * 8 * (2048 + 512) * 4
    assert (report["kv_bytes_per_token"], report["state_bytes_per_request"]) == (9848, windows + pending)
    experts = 62 * 384 * 3 * 7168 * 3072 * 17 / 32
    assert experts < report["weight_bytes"] < 1.04 * experts
    assert list(report["roles"]) == ["decode"]
    assert 1 < 8 * report["roles"]["decode"]["weight_bytes"] / report["weight_bytes"] < 1.07
    assert "cpu kernels" in inspect(tmp_path, "--device", "cpu", "--quantize", "fp8")["reason"]
    assert "only 16 groups of attention heads" in inspect(tmp_path, "--tp", "32")["reason"]

    edit_config(tmp_path, model_type="deepseek_v41")
    assert "DeepSeek-V4.1" in inspect(tmp_path)["reason"]
