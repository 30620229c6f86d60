"""Every field of the installed clients' request types, and of vLLM's, is honoured, harmless or refused by name.

A field that a new client brings fails here until one of the lists below has it.
"""

import dataclasses
import functools
import inspect
import json
import re
import shutil
from typing import Literal, Required

import anthropic
import openai
import pytest
from anthropic.types import MessageCountTokensParams, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from tokenizers import Tokenizer, processors
from typing_extensions import TypedDict, get_type_hints

from tests.support.request_types import ABSENT, Walk
from tests.support.scripted import scripted_router

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # /v1/completions, by its client


class VllmStructuredOutputs(TypedDict, total=False):
    json: dict
    regex: str
    choice: list[str]
    json_object: bool
    grammar: str
    structural_tag: str
    whitespace_pattern: str
    disable_any_whitespace: bool
    disable_additional_properties: bool
    disable_fallback: bool


class VllmStreamOptions(TypedDict, total=False):
    include_usage: Required[Literal[True]]
    continuous_usage_stats: bool


class VllmMessage(TypedDict, total=False):
    role: Required[Literal["assistant"]]
    content: Required[str]
    reasoning: str
    reasoning_content: str
    tools: list[dict]
    task: str


class VllmFormat(TypedDict):
    type: Required[Literal["structural_tag"]]
    format: dict


def named(kind, names):
    return dict.fromkeys(names.split(), kind)


# vLLM is too large to install for its types. These are its additions at commit 002032e, and those it has since dropped.
VLLM = {
    **named(bool, "use_beam_search watermarking include_stop_str_in_output ignore_eos skip_special_tokens"),
    **named(bool, "spaces_between_special_tokens add_special_tokens return_tokens_as_token_ids return_token_ids"),
    **named(bool, "return_token_offsets return_mm_kwargs"),
    **named(int, "top_k min_tokens truncate_prompt_tokens prompt_logprobs priority routed_experts_prompt_start"),
    **named(int, "thinking_token_budget stream_interval best_of"),
    **named(float, "min_p repetition_penalty length_penalty"),
    **named(str, "request_id session_id cache_salt"),
    **named(str, "guided_regex guided_grammar guided_decoding_backend guided_whitespace_pattern structural_tag"),
    **named(list[int], "stop_token_ids allowed_token_ids logprob_token_ids"),
    **named(list[str], "bad_words guided_choice logits_processors"),
    **named(dict, "kv_transfer_params ec_transfer_params vllm_xargs repetition_detection guided_json"),
    "truncation_side": Literal["left", "right"],
    "structured_outputs": VllmStructuredOutputs,
    "stream_options": VllmStreamOptions,
    "response_format": VllmFormat,
}
VLLM_CHAT = {
    **named(bool, "echo add_generation_prompt continue_final_message include_reasoning return_prompt_text"),
    **named(dict, "chat_template_kwargs media_io_kwargs mm_processor_kwargs"),
    "documents": list[dict],
    "chat_template": str,
    "messages": list[VllmMessage],
}
VLLM_TEXT = {"prompt_embeds": str, "response_format": chat_params.ResponseFormat | VllmFormat}
VLLM_RESPONSES = {
    **named(bool, "skip_special_tokens include_stop_str_in_output ignore_eos enable_response_messages"),
    **named(int, "top_k seed priority"),
    **named(float, "repetition_penalty presence_penalty frequency_penalty"),
    **named(str, "request_id cache_salt stop"),
    **named(dict, "logit_bias mm_processor_kwargs vllm_xargs chat_template_kwargs kv_transfer_params"),
    "previous_input_messages": list[dict],
    "structured_outputs": VllmStructuredOutputs,
}
VLLM_MESSAGES = named(dict, "chat_template_kwargs kv_transfer_params") | {"cache_salt": str, "priority": int}
VLLM_MESSAGES |= {"temperature": float, "top_p": float, "top_k": int}
VLLM_MESSAGES |= {"output_format": anthropic.types.JSONOutputFormatParam}  # of older clients

# In a path, * stands for one name and ** for any start. What is harmless or refused is so with all that it holds.
OPENAI = {
    # Its values give different prompts, sampling parameters or responses.
    "honoured": """
        messages:system messages:developer messages:user messages:assistant messages:tool messages:function
        messages:*.content messages:*.name messages:*.tool_call_id messages:*.content:text messages:*.content:text.text
        messages:*.content:refusal messages:*.content:refusal.refusal messages:assistant.refusal
        messages:assistant.function_call.name messages:assistant.function_call.arguments
        messages:assistant.reasoning messages:assistant.reasoning_content
        **.tool_calls:function **.tool_calls:custom **.tool_calls:*.id **.function.name **.function.arguments
        **.custom.name **.custom.input prompt
        tools:function tools:function.function.description tools:function.function.parameters
        tools:function.function.strict tools:custom tools:custom.custom.description
        tools:custom.custom.format:grammar **.grammar.definition **.grammar.syntax
        tool_choice tool_choice:function tool_choice:custom tool_choice:allowed_tools **.allowed_tools.mode
        **.allowed_tools.tools parallel_tool_calls
        functions.name functions.description functions.parameters function_call function_call.name
        response_format:json_object response_format:json_schema **.json_schema.schema **.json_schema.strict
        structured_outputs.json structured_outputs.regex structured_outputs.choice structured_outputs.json_object
        guided_json guided_regex guided_choice guided_grammar structured_outputs.grammar
        temperature top_p top_k min_p seed frequency_penalty presence_penalty repetition_penalty logit_bias
        n best_of max_tokens max_completion_tokens min_tokens stop stop_token_ids ignore_eos include_stop_str_in_output
        logprobs top_logprobs return_token_ids skip_special_tokens add_special_tokens cache_salt priority
        stream stream_options.include_usage stream_options.continuous_usage_stats
        reasoning_effort chat_template_kwargs add_generation_prompt continue_final_message
    """,
    # It is taken, and changes nothing.
    "harmless": """
        metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention **.prompt_cache_breakpoint
        safety_identifier service_tier store user verbosity stream_options.include_obfuscation
        response_format:text **.json_schema.name **.json_schema.description tools:custom.custom.format:text
        request_id session_id spaces_between_special_tokens truncation_side stream_interval guided_decoding_backend
        media_io_kwargs mm_processor_kwargs return_mm_kwargs return_token_offsets routed_experts_prompt_start
        kv_transfer_params ec_transfer_params vllm_xargs
        structured_outputs.disable_any_whitespace structured_outputs.disable_fallback
    """,
    # A 400 that names it, unless its value is neutral.
    "refused": """
        audio modalities moderation web_search_options suffix
        messages:user.content:image_url messages:user.content:input_audio messages:user.content:file
        messages:assistant.audio messages:assistant.tools messages:assistant.task
        use_beam_search length_penalty watermarking truncate_prompt_tokens prompt_logprobs logprob_token_ids
        allowed_token_ids bad_words logits_processors repetition_detection thinking_token_budget include_reasoning
        return_tokens_as_token_ids return_prompt_text prompt_embeds documents chat_template
        guided_whitespace_pattern structural_tag response_format:structural_tag
        structured_outputs.structural_tag structured_outputs.whitespace_pattern
        structured_outputs.disable_additional_properties
    """,
}
CHAT = OPENAI | {"refused": OPENAI["refused"] + " echo"}
TEXT = OPENAI | {"honoured": OPENAI["honoured"] + " echo"}
HOSTED_ITEMS = """
    file_search_call computer_call computer_call_output web_search_call tool_search_call tool_search_output
    configuration_update reasoning_deadline current_time_reminder clock_call clock_call_output compaction
    compaction_trigger image_generation_call code_interpreter_call local_shell_call local_shell_call_output shell_call
    shell_call_output apply_patch_call apply_patch_call_output mcp_* program program_output video_*
"""
HOSTED_TOOLS = """
    file_search computer computer_use_preview mcp code_interpreter clock programmatic_tool_calling local_shell shell
    apply_patch video_read
"""
RESPONSES = {
    "honoured": OPENAI["honoured"]
    + """
        input instructions previous_response_id max_output_tokens store background prompt_cache_options.prewarm
        input:user input:assistant input:*.content **.content:input_text **.content:input_text.text
        **.content:output_text **.content:output_text.text **.content:refusal **.content:refusal.refusal
        input:reasoning input:reasoning.content:reasoning_text input:reasoning.content:reasoning_text.text
        input:function_call input:custom_tool_call input:*_call.name input:*_call.namespace input:*.call_id
        input:function_call.arguments input:custom_tool_call.input
        input:function_call_output input:custom_tool_call_output input:*.output **.output:input_* **.output:*.text
        input:additional_tools input:item_reference input:item_reference.id
        **tools:function **tools:custom **tools:namespace **tools:*.name **tools:*.description
        **tools:function.parameters **tools:function.strict **tools:custom.format:grammar
        **.format:grammar.definition **.format:grammar.syntax
        tool_choice:*.name tool_choice:allowed_tools.mode tool_choice:allowed_tools.tools reasoning.effort
        text.format:json_object text.format:json_schema text.format:json_schema.schema text.format:json_schema.strict
    """,
    # Truncation, and the status of a last message, have their effect in test_responses.py.
    "harmless": OPENAI["harmless"].replace(" store ", " ").replace(" prompt_cache_options ", " ")
    + """
        access_programs background_options context_management image include max_tool_calls storage_routing truncation
        prompt_cache_options.comparison_response_id prompt_cache_options.mode prompt_cache_options.ttl personality
        reasoning.context reasoning.experimental reasoning.generate_summary reasoning.mode reasoning.summary
        text.verbosity text.format:text text.format:json_schema.name text.format:json_schema.description
        input:*.type input:*.status input:*.phase input:*.caller input:*.async input:assistant.id input:reasoning.id
        input:*_call.id input:*_output.id input:additional_tools.id input:additional_tools.role
        input:*_output.name input:*_output.namespace input:reasoning.summary input:reasoning.encrypted_content
        **.content:output_text.annotations **.content:output_text.logprobs
        **.output:*.detail **.output:*.file* **.output:*.*_url **.output:*.format
        **tools:*.async **tools:*.defer_loading **tools:*.output_schema **tools:custom.format:text
        **tools:web_search* **tools:image_generation **tools:tool_search
    """,
    "refused": OPENAI["refused"]
    + """
        conversation prompt top_logprobs enable_response_messages previous_input_messages
        **tools:*.allowed_callers
        **.content:input_image **.content:input_file **.content:input_audio **.content:input_video*
    """
    + " ".join(f"input:{item}" for item in HOSTED_ITEMS.split())
    + "".join(f" **tools:{tool} tool_choice:{tool}" for tool in HOSTED_TOOLS.split()),
}
SERVER_BLOCKS = """
    server_tool_use web_search_tool_result web_fetch_tool_result code_execution_tool_result advisor_tool_result
    bash_code_execution_tool_result text_editor_code_execution_tool_result tool_search_tool_result container_upload
    mcp_tool_use mcp_tool_result mcp_tool_listing compaction fallback tool_addition tool_removal
"""
ANTHROPIC = {
    "honoured": """
        system system:text system:text.text messages:user messages:assistant messages:system messages:*.content
        messages:system.clear_at
        **.content:text **.content:text.text
        **.content:thinking **.content:thinking.thinking
        **.content:tool_use **.content:tool_use.id **.content:tool_use.name **.content:tool_use.input
        **.content:tool_result **.content:tool_result.tool_use_id **.content:tool_result.content
        **.content:tool_result.is_error **.content:tool_result.status
        **.content:tool_reference **.content:tool_reference.tool_name **.content:tool_result.content:image
        **.content:document **.content:document.title **.content:document.context
        **.source:text **.source:text.data **.source:content **.source:content.content
        **.content:tool_result.content:document.source:base64 **.content:tool_result.content:document.source:url
        **.content:tool_result.content:document.source:file
        **.content:search_result **.content:search_result.source **.content:search_result.title
        tools:custom tools:custom.name tools:custom.description tools:custom.input_schema tools:custom.strict
        tools:custom.input_examples tools:custom.defer_loading
        tool_choice:any tool_choice:tool tool_choice:none tool_choice:tool.name
        tool_choice:auto.disable_parallel_tool_use tool_choice:any.disable_parallel_tool_use
        thinking:enabled thinking:adaptive thinking:disabled thinking:between_tools thinking:*.display
        output_config.format:json_schema output_format:json_schema **.format:json_schema.schema
        output_format:json_schema.schema
        max_tokens stop_sequences stream temperature top_p top_k cache_salt priority chat_template_kwargs
    """,
    "harmless": """
        betas user_profile_id workspace_id billing_policy metadata service_tier speed inference_geo diagnostics
        fallbacks fallback_credit_token server_timeout_minutes context_management kv_transfer_params
        cache_control **.cache_control output_config.effort output_config.task_budget messages:system.output_config
        thinking:*.budget_tokens thinking:*.block_binding **.content:thinking.signature
        **.content:redacted_thinking.data
        **.content:text.citations system:text.citations **.content:tool_use.caller **.toolset_name
        tools:custom.eager_input_streaming tool_choice:tool.disable_parallel_tool_use
        **.source:*.media_type **.source:base64.data **.source:url.url **.source:file.file_id
        **.content:image.source **.content:image.transformations
    """,
    # These only hold other fields, or say the default.
    "taken": "tool_choice:auto **.content:redacted_thinking",
    "refused": """
        container mcp_servers thread compaction resumption tools:*_20* tools:mcp_toolset tools:custom.allowed_callers
        messages:*.content:image messages:user.content:tool_use **.source:content.content:image
        messages:*.content:document.source:base64 messages:*.content:document.source:url
        messages:*.content:document.source:file **.citations.enabled **.content:browser_state
    """
    + " ".join(f"messages:*.content:{block}" for block in SERVER_BLOCKS.split()),
}
NEUTRAL = {
    "modalities": [["text"]],
    "include_reasoning": [True],
    "resumption": [{"type": "disabled"}],
    "allowed_callers": [["direct"]],
}

HI = {"role": "user", "content": "Hi"}
NAMES = ["alpha", "beta_gamma"]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
SCHEMAS = [SCHEMA, SCHEMA | {"required": ["n"]}]
FUNCTIONS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
SAMPLES = {
    "model": ["scripted"],
    "max_tokens": [500, 600],
    "logit_bias": [{"70": 1}, {"71": 1}],
    "stop_token_ids": [[70], [71]],
    "chat_template_kwargs": [{"enable_thinking": True}],
    "tools:custom.input_schema": SCHEMAS,
    "**.arguments": ['{"n": 1}', '{"n": 2}'],
    "**.allowed_tools.tools": [FUNCTIONS[:1], FUNCTIONS[1:]],
    "**grammar.definition guided_grammar structured_outputs.grammar": ['start: "a"', 'start: "b"'],
    "max_output_tokens": [500, 600],
    "include": [["reasoning.encrypted_content", "web_search_call.results"]],  # but logprobs are refused
    "tool_choice:allowed_tools.tools": [[{"type": "function", "name": name}] for name in NAMES],
    "metadata": [{"a": "b"}],
    "**.content:tool_result.status": ["completed", "failed"],  # "running" needs the wait tool, which is refused
}
# What a field needs beside it, to have an effect.
OPENAI_SETTINGS = {
    "tool_choice:custom": {"tools": [{"type": "custom", "custom": {"name": name}} for name in NAMES]},
    "tool_choice": {"tools": FUNCTIONS},
    "parallel_tool_calls": {"tools": FUNCTIONS},
    "function_call": {"functions": [tool["function"] for tool in FUNCTIONS]},
    "ignore_eos": {"max_tokens": 2},
    "top_logprobs": {"logprobs": True},
    "stream_options": {"stream": True},
}
RESPONSES_SETTINGS = OPENAI_SETTINGS | {
    "tool_choice:custom": {"tools": [{"type": "custom", "name": name} for name in NAMES]},
    "tool_choice": {"tools": [{"type": "function"} | tool["function"] for tool in FUNCTIONS]},
    "parallel_tool_calls": {"tools": [{"type": "function"} | tool["function"] for tool in FUNCTIONS]},
    "ignore_eos": {"max_output_tokens": 2},
    "top_logprobs": {},
}
ANTHROPIC_SETTINGS = {"tool_choice": {"tools": [{"name": name, "input_schema": SCHEMA} for name in NAMES]}}

# Unlike a model's template, it shows all that it is given.
TEMPLATE = """\
{{ tools | tojson }}{{ reasoning_effort }}{{ enable_thinking }}
{% for message in messages %}<|im_start|>{{ message.role }} {{ message.name }} {{ message.tool_call_id }}
{{ message.reasoning_content }}{% for call in message.tool_calls %}{{ call | tojson }}{% endfor %}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""
CALL = '<tool_call>\n{"name": "alpha", "arguments": {"n": 7}}\n</tool_call>'


@pytest.fixture(scope="module")
def router(byte_level, tmp_path_factory):
    folder = shutil.copytree(byte_level, tmp_path_factory.mktemp("fields") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = folder / "all.jinja"
    template.write_text(TEMPLATE)
    settings = {"chat_template": str(template), "tool_call_parser": "hermes", "reasoning_parser": "think"}
    with scripted_router(folder, **settings) as scripted:
        scripted.script = [f"<think>Hm.</think>Yes.{CALL}{CALL}"]
        yield scripted


@functools.cache
def compiled(patterns):
    return re.compile("|".join(map(re.escape, patterns.split())).replace(r"\*\*", ".*").replace(r"\*", r"\w*"))


def matches(patterns, path):
    return path and compiled(patterns).fullmatch(path)


def claim_for(claims, path):
    order = ("refused", "harmless", "honoured", "taken")
    return next((claim for claim in order if matches(claims.get(claim, ""), path)), None)


def cases_of(kind, claims, more_samples=None):
    def samples(path):
        return next(
            (values for pattern, values in (SAMPLES | (more_samples or {})).items() if matches(pattern, path)), None
        )

    walk = Walk(samples, lambda path: claim_for(claims, path) in ("harmless", "refused"))
    return [case for case in walk.cases(kind) if case.path != "model"]


def completed(body, path, base, settings):
    """The walk's body within a request that can be served."""
    body = base | next((more for start, more in settings.items() if path.startswith(start)), {}) | body
    if path.endswith(".json_schema.strict"):
        response_format = body["response_format"]
        body["response_format"] = response_format | {"json_schema": response_format["json_schema"] | {"schema": SCHEMA}}
    if path in ("messages:system", "messages:system.clear_at"):
        body["messages"] = [{"content": "Mind"} | turn for turn in body["messages"]]
    if "messages" in base:
        body["messages"] = [HI, *body["messages"], HI] if path.startswith("messages") else [HI]
    if path.startswith("input:"):
        body["input"] = [HI, *(body["input"] if isinstance(body["input"], list) else ()), HI]
    if path == "tools:custom.defer_loading" and "messages" in base:
        body["tools"] = [*body["tools"], {"name": "search", "input_schema": SCHEMA}]
    return body


def call(method, body):
    """Returns the response's text, or the error's details."""
    known = inspect.signature(method).parameters
    own = {name: value for name, value in body.items() if name in known}
    try:
        response = method(**own, extra_body={name: value for name, value in body.items() if name not in known})
    except (openai.BadRequestError, anthropic.BadRequestError) as refusal:
        return refusal.response.json()["error"]
    return response.http_response.read().decode()


def observe(router, method, body):
    """All that a request brings about, but for random ids. A refusal is a dict."""
    answer = call(method, body)
    if isinstance(answer, dict):
        return answer
    unseeded = {} if "seed" in body else {"seed": 0}
    asked = [
        (request.prompt, dataclasses.replace(request.params, **unseeded), request.options, request.cache_salt)
        for request in router.requests
    ]
    return repr(asked) + re.sub(r'[0-9a-f]{24}|"(created|created_at|completed_at)":\d+', "", without_echo(answer))


def without_echo(answer):
    """A response of the Responses API repeats the request's fields, which shows nothing of their effect."""
    if not answer.startswith('{"id":"resp_'):
        return answer
    return json.dumps([json.loads(answer)[name] for name in ("status", "output", "usage", "store")])


def value_at(body, path):
    for step in path.split("."):
        body = (body[0] if isinstance(body, list) else body)[step.partition(":")[0]]
    return body


def fault(case, claim, see):
    """What is wrong with the claim for one field, if anything."""
    seen = [see(body) for body in case.present]
    if claim == "refused":
        name = re.sub(r":\w+", "", case.path)
        neutral = NEUTRAL.get(name.rpartition(".")[2], [False])
        for body, result in zip(case.present, seen, strict=True):
            if value_at(body, case.path) in neutral:
                if result != see(case.absent):
                    return f"a neutral value changes something: {result}"
            elif not isinstance(result, dict):
                return f"served: {body}"
            elif not (param := re.sub(r"\[\d+\]", "", result["param"])).startswith(name):
                return f"the refusal names {param}"
        return None
    if not case.required or (len(seen) == 1 and claim == "honoured"):
        seen.append(see({} if case.absent is ABSENT else case.absent))
    if refusals := [result["message"] for result in seen if isinstance(result, dict)]:
        return f"refused: {refusals[0]}"
    if claim != "taken" and (len(set(seen)) > 1) != (claim == "honoured"):
        return "it changes nothing" if claim == "honoured" else "it changes something"
    return None


def faults(router, method, kind, claims, base, settings, samples=None):
    found, seen = {}, {}
    for case in cases_of(kind, claims, samples):

        def see(body, path=case.path):
            body = completed(body, path, base, settings)
            if (key := json.dumps(body)) not in seen:
                seen[key] = observe(router, method, body)
            return seen[key]

        claim = claim_for(claims, case.path)
        if problem := fault(case, claim, see) if claim else "no list has it":
            found[case.path] = problem
    assert len(seen) > 10
    return "\n".join(f"{path}: {problem}"[:300] for path, problem in found.items())


def request_type(*parts):
    """One type of some types' or dicts' fields."""
    hints = [part if isinstance(part, dict) else get_type_hints(part, include_extras=True) for part in parts]
    return TypedDict("Request", {name: hint for part in hints for name, hint in part.items()}, total=False)


STREAM = {"stream": bool}
CHAT_BASE = {"model": "scripted", "messages": []}
MESSAGES_BASE = CHAT_BASE | {"max_tokens": 500}


@pytest.mark.parametrize(
    "parts", [(chat_params.CompletionCreateParamsStreaming, STREAM), (VLLM, VLLM_CHAT)], ids=["openai", "vllm"]
)
def test_chat_completions(router, parts):
    method = router.openai.chat.completions.with_raw_response.create
    assert not (found := faults(router, method, request_type(*parts), CHAT, CHAT_BASE, OPENAI_SETTINGS)), found


@pytest.mark.parametrize(
    "parts", [(text_params.CompletionCreateParamsStreaming, STREAM), (VLLM, VLLM_TEXT)], ids=["openai", "vllm"]
)
def test_completions(router, parts):
    method, base = router.openai.completions.with_raw_response.create, {"model": "scripted", "prompt": "Hi"}
    assert not (found := faults(router, method, request_type(*parts), TEXT, base, OPENAI_SETTINGS)), found


RESPONSES_BASE = {"model": "scripted", "input": "Hi"}


@pytest.fixture(scope="module")
def stored_samples(router):
    responses = [router.openai.responses.create(model="scripted", input=name) for name in NAMES]
    items = [item.id for item in responses[0].output]
    return {"previous_response_id": [response.id for response in responses], "input:item_reference.id": items}


@pytest.mark.parametrize(
    "parts", [(response_create_params.ResponseCreateParamsStreaming, STREAM), (VLLM_RESPONSES,)], ids=["openai", "vllm"]
)
def test_responses(router, stored_samples, parts):
    method, kind = router.openai.responses.with_raw_response.create, request_type(*parts)
    assert not (found := faults(router, method, kind, RESPONSES, RESPONSES_BASE, RESPONSES_SETTINGS, stored_samples)), (
        found
    )


def test_input_tokens_counts_the_prompt_of_a_response(router, stored_samples):
    responses = router.openai.responses
    for case in cases_of(input_token_count_params.InputTokenCountParams, RESPONSES, stored_samples):
        assert claim_for(RESPONSES, case.path), f"no list has {case.path}"
        body = completed(case.present[0], case.path, RESPONSES_BASE, RESPONSES_SETTINGS)
        count = call(responses.input_tokens.with_raw_response.count, body)
        answer = call(responses.with_raw_response.create, body | {"max_output_tokens": 1})
        if isinstance(answer, dict):
            assert count == answer, case.path
        else:
            assert json.loads(count)["input_tokens"] == len(router.requests[0].prompt), case.path


@pytest.mark.parametrize(
    ("beta", "parts"),
    [
        (False, (message_create_params.MessageCreateParamsStreaming, STREAM)),
        (True, (beta_create_params.MessageCreateParamsStreaming, STREAM)),
        (False, (VLLM_MESSAGES,)),
    ],
    ids=["anthropic", "beta", "vllm"],
)
def test_messages(router, beta, parts):
    method = (router.anthropic.beta if beta else router.anthropic).messages.with_raw_response.create
    assert not (found := faults(router, method, request_type(*parts), ANTHROPIC, MESSAGES_BASE, ANTHROPIC_SETTINGS)), (
        found
    )


@pytest.mark.parametrize("kind", [MessageCountTokensParams, beta_count_params.MessageCountTokensParams])
def test_count_tokens_counts_the_prompt_of_messages(router, kind):
    messages = (router.anthropic if kind is MessageCountTokensParams else router.anthropic.beta).messages
    for case in cases_of(kind, ANTHROPIC):
        assert claim_for(ANTHROPIC, case.path), f"no list has {case.path}"
        body = completed(case.present[0], case.path, CHAT_BASE, ANTHROPIC_SETTINGS)
        count = call(messages.with_raw_response.count_tokens, body)
        body.pop("compaction", None)  # this route is to ignore it
        answer = call(messages.with_raw_response.create, body | {"max_tokens": 1})
        if isinstance(answer, dict):
            assert count == answer, case.path
        else:
            assert json.loads(count) == {"input_tokens": len(router.requests[0].prompt)}, case.path


def test_a_new_field_and_a_wrong_claim_show_up(router):
    class Message(TypedDict):
        role: Required[Literal["user"]]
        content: Required[str]
        mood: str

    kind = request_type({"messages": list[Message], "user": str, "seed": int, "store": bool, "suffix": str})
    claims = {"honoured": "messages:user messages:user.content user", "harmless": "seed suffix", "refused": "store"}
    found = faults(router, router.openai.chat.completions.with_raw_response.create, kind, claims, CHAT_BASE, {})
    assert [line.split(": ")[:2] for line in found.splitlines()] == [
        ["messages:user.mood", "no list has it"],
        ["user", "it changes nothing"],
        ["seed", "it changes something"],
        ["store", "served"],
        ["suffix", "refused"],
    ]
