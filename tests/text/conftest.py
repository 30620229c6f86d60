import pytest

from tests.text.scripted import scripted_router
from tests.text.toy_tokenizers import write_byte_level, write_sentencepiece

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
    return write_byte_level(tmp_path_factory.mktemp("byte-level"))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def thinking_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "thinking.jinja"
    path.write_text(THINKING_TEMPLATE)
    return path


@pytest.fixture(scope="module")
def scripted(byte_level, thinking_template):
    with scripted_router(byte_level, chat_template=str(thinking_template)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with cluster.client() as connected:
        yield connected
