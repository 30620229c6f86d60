"""How tests are shared out among workers, and the fixtures of several folders, which import only when asked for."""

import functools
import os

import pytest

os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports triton, as transformers may

# These use `cluster` or `wide`. On one worker, they start each only once.
SHARING_CLUSTERS = [
    "bench/test_sweep.py",
    "cli/test_chat.py",
    "deploy/test_deploy_files.py",
    *(f"e2e/test_{name}.py" for name in ("disaggregation", "kv_cache", "operation", "resume", "serve")),
    "released/test_http.py",
    *(f"router/test_{name}.py" for name in ("openai", "openapi", "page", "responses", "structured")),
]
# A worker takes one of these lines at a time, and then the other files one by one, so that both end together.
LONGEST_FIRST = [
    SHARING_CLUSTERS,
    ["gpu/test_compile.py"],
    ["e2e/test_models.py"],
    ["kernels/test_cpu_processors.py"],
    ["kernels/test_cpu_quantized.py", "engine/models/test_published_layouts.py"],
    ["engine/models/test_real_weights.py"],
    ["engine/models/test_serving.py"],
    ["engine/test_executor.py"],
    ["router/test_router_process.py"],
    ["engine/models/test_families.py"],
    ["gpu/test_engine.py"],
    ["kernels/test_cpu_gemm.py"],
]
LINE_OF = {f"tests/{name}": line for line, names in enumerate(LONGEST_FIRST) for name in names}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Workers cannot print, so `-s` gets none."""
    return 0 if config.option.capture == "no" else 2


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByLine(LoadFileScheduling):
        def _split_scope(self, nodeid):
            file = super()._split_scope(nodeid)
            return str(LINE_OF.get(file, file))

    return ByLine(config, log) if config.option.dist == "loadfile" else None


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: LINE_OF.get(item.nodeid.partition("::")[0], len(LONGEST_FIRST)))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import write_model

    folder = tmp_path_factory.mktemp("tiny-model")
    write_model(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_head(tmp_path_factory, tiny_model):
    """An MTP head whose guesses `tiny_model` accepts some of the time."""
    from tests.support.tiny import write_head

    folder = tmp_path_factory.mktemp("tiny-head")
    write_head(folder, tiny_model)
    return folder


@pytest.fixture(scope="session")
def cluster(tiny_model, tiny_head):
    """One prefill and one decode worker, drafts on. Every test shares it: kill nothing in it."""
    from tests.support.clusters import start_cluster

    with start_cluster(tiny_model, draft=tiny_head, draft_length=3, served_model_name="tiny") as running:
        yield running


# Reads tools and thinking as Qwen3's does.
THINKING_TEMPLATE = """\
{% if tools %}<|im_start|>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content -}}
{% for call in message.tool_calls %}
<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is true %}<think>
{% elif enable_thinking is false %}<think></think>
{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    from tests.support.toy_tokenizers import write_byte_level

    return write_byte_level(tmp_path_factory.mktemp("byte-level"))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    from tests.support.toy_tokenizers import write_sentencepiece

    return write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def thinking_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "thinking.jinja"
    path.write_text(THINKING_TEMPLATE)
    return path


@pytest.fixture(scope="module")
def scripted(byte_level, thinking_template):
    from tests.support.scripted import scripted_router

    with scripted_router(byte_level, chat_template=str(thinking_template)) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name) gives the folder of that family's tiny checkpoint, and transformers' model of it."""
    from tests.support.tiny_families import load_oracle, write_family

    @functools.cache
    def made(name):
        folder = write_family(tmp_path_factory.mktemp(name), name)
        return folder, load_oracle(folder)

    return made


@pytest.fixture(scope="session", autouse=True)
def one_torch_thread():
    """On tiny models, and beside a cluster's processes, more threads only wait for each other."""
    import torch

    torch.set_num_threads(1)
