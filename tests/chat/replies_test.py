"""What the text front makes of a scripted model's replies, and of clients' histories.

SHEAF_TEMPLATES names a folder of published templates. Each whose tool calls are supported must then
read back the calls that it writes, and take an awkward history.
"""

import contextlib
import json
import os
import random
import re
import signal

import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import _compile_jinja_template

from tests.chat.front import CHATML, TEMPLATES, Refused, byte_tokenizer
from tests.chat.toy import ENDS, TAGGED, TOKENS, tool, user
from tests.e2e.harness import BEYOND_BUFFERS, Completion, Server, assert_same_tokens, wait_for

HARMONY = (
    "{# tools tool_calls <|start|><|channel|><|message|><|end|><|constrain|> #}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].id }}{% endif %};{% endfor %}"
)
TOOLS = [tool("f", s={"type": "string"})]
CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "é"}}\n</tool_call>'


def called(*calls, **message):
    listed = [{"id": id, "name": "f", "arguments": arguments} for id, arguments in calls]
    return {"role": "assistant", "tool_calls": listed, **message}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


# ---- Replies


def test_events_are_in_order_and_add_up_to_the_other_fields(front):
    model = front()
    for step in (1, 2, 7, 1000):
        reply = model.reply(f"<think>Hm</think>A{CALL}B{CALL}", tools=TOOLS, step=step)
        call = ("f", '{"s": "é"}')
        assert reply.blocks == [("reasoning", "Hm"), ("text", "A"), call, ("text", "B"), call]
        assert (reply.reasoning, reply.text, reply.reason) == ("Hm", "AB", "TOOL_CALLS")
        assert [(each.name, each.arguments) for each in reply.calls] == [call, call]
        ids = [event.call_id for event in reply.events if event.call_id]
        assert ids == [each.id for each in reply.calls] and len(set(ids)) == 2
        assert reply.last.usage.reasoning_tokens == len(model.encode("<think>Hm</think>"))


def test_a_call_that_is_cut_short_is_incomplete_and_also_text(front):
    model, written = front(), CALL[: CALL.index("é") + 1]
    reply = model.reply(CALL, tools=TOOLS, max_tokens=len(model.encode(written)))
    assert reply.blocks == [("f", '{"s": "é')] and reply.events[-1].incomplete
    assert (reply.text, reply.calls, reply.reason) == (written, [], "LENGTH")


def test_added_tokens_are_text_that_stop_strings_match(front):
    model, said = front(), "<answer>four</answer>."
    assert model.reply(said).text == said
    reply = model.reply(said, stop=["nine", "</answer>"])
    assert (reply.text, reply.reason, reply.last.stop_string) == (
        "<answer>four",
        "STOP",
        "</answer>",
    )


def test_a_stop_string_that_only_begins_leaves_markers_whole(front):
    model, rng = front(), random.Random(1)
    said = f"<think>a</think>\n\nb{CALL}"
    whole = model.reply(said, tools=TOOLS).blocks
    for _ in range(30):
        start = rng.randrange(len(said))
        stop = said[start : start + rng.randrange(1, 20)] + "!"
        assert model.reply(said, tools=TOOLS, stop=[stop], step=rng.randrange(1, 5)).blocks == whole


@pytest.mark.parametrize(("least", "text"), [(0, "x"), (2, "x"), (3, "xa"), (4, "xaaa.")])
def test_min_tokens_holds_off_stop_strings(front, least, text):
    assert front().reply("xaaa.aa", stop=["aa"], min_tokens=least, max_tokens=9).text == text


def test_ids_past_the_tokenizer_have_no_text(front):
    model = front()
    assert (
        model.call("Detokenize", ids=[*model.encode("a"), 511, *model.encode("b")])[0].text == "ab"
    )


def test_a_custom_tool_takes_free_text(front):
    model = front()
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+b"}}
    patch = {"type": "custom", "custom": {"name": "patch", "format": grammar}}
    written = json.dumps({"name": "patch", "arguments": {"input": '+ "a"\n'}})
    reply = model.reply(f"<tool_call>{written}</tool_call>", tools=[patch])
    (call,) = reply.calls
    assert reply.blocks == [("patch", '+ "a"\n')] and call.custom and call.arguments == '+ "a"\n'
    prompt = model.prompt([{"role": "assistant", "tool_calls": [call]}], [patch])
    assert written in prompt and "a+b" in prompt


def test_a_resumed_call_starts_its_open_block_again(front):
    model = front()
    chat = model.call("Tokenize", chat={"messages": user("Go"), "tools": [json.dumps(TOOLS[0])]})[0]
    said = f"<think>{'a' * 5000}b</think>{CALL}"
    call = ("f", '{"s": "é"}')
    for cut, blocks in [(said.index("b"), [("reasoning", "b"), call]), (said.index("é"), [call])]:
        reply = model.reply(
            said[cut:],
            prompt={"tokens": {"ids": [*chat.ids, *model.encode(said[:cut])]}},
            generated_from=len(chat.ids),
            reply_format=chat.reply_format,
        )
        assert reply.blocks == blocks and reply.calls[0].arguments == call[1]
        assert reply.last.usage.reasoning_tokens == 2 * (len(blocks) - 1)


# ---- The thinking budget


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(("budget", "kept"), [(0, ""), (2, "ab"), (3, "abé")])
def test_reasoning_is_closed_at_its_budget(front, step, budget, kept):
    model = front()
    options = {"chat": {"reasoning_effort": "low"}, "max_tokens": 50, "step": step}
    reply = model.reply("abécd</think>x", "Yes", thinking_token_budget=budget, **options)
    assert (reply.reasoning, reply.text, reply.reason) == (kept, "Yes", "EOS")
    closed = model.encode(f"{kept}</think>\n\n")
    assert reply.tokens == closed + model.encode("Yes<eos>")
    first, second = model.below
    prompt = list(first.prompt.tokens.ids)
    assert list(second.prompt.tokens.ids) == prompt + closed
    assert (second.generated_from, second.max_tokens) == (len(prompt), 50 - len(closed))
    assert second.sampling == first.sampling


def test_a_budget_that_is_not_spent_changes_nothing(front):
    model = front()
    for said in ("<think>ab</think>cdefgh", "cdefgh"):
        assert model.reply(said, thinking_token_budget=4).tokens == model.encode(said + "<eos>")


def test_closing_the_reasoning_keeps_to_max_tokens(front):
    reply = front().reply("<think>abcdef", thinking_token_budget=3, max_tokens=4)
    assert (reply.reasoning, len(reply.tokens), reply.reason) == ("ab", 4, "LENGTH")


def test_a_model_that_reasons_again_is_led_to_its_answer(front):
    model, thought = front(HARMONY), "<|channel|>analysis<|message|>abcdef"
    reply = model.reply(thought, thought, "Yes", thinking_token_budget=12)
    assert reply.blocks == [("reasoning", "ab"), ("text", "Yes")]
    assert model.spell(reply.tokens).endswith("assistant<|channel|>final<|message|>Yes<eos>")


def test_a_budget_goes_with_a_grammar_and_logprobs(server):
    chat = {"messages": user("Go"), "reasoning_effort": "low", "json_schema": '{"const": 7}'}
    request = {"prompt": {"chat": chat}, "sampling": {"temperature": 0}, "max_tokens": 99}
    stream = server.api.Decode(**request, thinking_token_budget=0, logprobs=True, top_logprobs=2)
    reply = Completion(stream)
    assert json.loads(reply.text) == 7 and reply.logprobs[:3] == [0, 0, 0]
    assert len(reply.logprobs) == len(reply.tokens) == reply.last.usage.completion_tokens
    assert sum(len(each.token_texts) for each in reply.replies) == 3 * len(reply.tokens)
    assert reply.last.usage.cached_tokens <= reply.last.usage.prompt_tokens


def test_a_budget_holds_when_a_worker_is_lost(server, toy):
    never = {TOKENS.index(token): -100 for token in ["</think>", *ENDS.values()]}
    request = {
        "prompt": {"chat": {"messages": user("Go"), "reasoning_effort": "low"}},
        "sampling": {"seed": 1, "logit_bias": never},
        "thinking_token_budget": BEYOND_BUFFERS,
    }
    with contextlib.ExitStack() as stack:
        options = [toy, "--chat-template", TAGGED]
        workers = [stack.enter_context(Server(*options, command="worker")) for _ in range(2)]
        options = ["--workers", ",".join(each.address for each in workers), "--drain-delay", 0]
        coordinator = stack.enter_context(Server(None, *options, command="coordinator"))
        wait_for(lambda: coordinator.metric("workers_ready") == 2)
        stream = coordinator.unread_stream(**request)
        first = next(stream)
        lost = max(workers, key=lambda each: each.metric("prompt_tokens_total"))
        lost.expected_exit = -signal.SIGKILL
        lost.process.kill()
        tokens = list(first.tokens)
        while len(tokens) < BEYOND_BUFFERS + 40:
            tokens += next(stream).tokens
        stream.cancel()
        wait_for(lambda: coordinator.metric("failovers_total") == 1)
    assert BEYOND_BUFFERS <= tokens.index(TOKENS.index("</think>")) <= BEYOND_BUFFERS + 16
    unbroken = server.api.Decode(**request, max_tokens=len(tokens))
    assert_same_tokens(tokens, Completion(unbroken).tokens)


# ---- Histories


@pytest.mark.parametrize(
    "template", [CHATML, CHATML.replace("message.content", "message.content | trim")]
)
def test_a_continued_message_is_that_of_transformers(front, template):
    model, messages = front(template), [*user("Go"), {"role": "assistant", "content": "It is "}]
    expected = PreTrainedTokenizerFast(tokenizer_object=model.tokenizer).apply_chat_template(
        messages, chat_template=template, continue_final_message=True, tokenize=False
    )
    assert model.prompt(messages, continue_final_message=True) == expected
    chat = {"messages": messages, "continue_final_message": True}
    assert model.reply("<think>", chat=chat).blocks == [("text", "<think>")]


def test_reasoning_can_be_continued(front):
    model, messages = front(), [*user("Go"), {"role": "assistant", "reasoning": "So"}]
    assert model.prompt(messages, continue_final_message=True).endswith("assistant\n<think>So")
    reply = model.reply(
        " no</think>No", chat={"messages": messages, "continue_final_message": True}
    )
    assert reply.blocks == [("reasoning", " no"), ("text", "No")]
    with pytest.raises(Refused, match="leaves its end out"):
        front("{{ messages[0].content }}").prompt(messages, continue_final_message=True)


def test_an_answer_about_think_tags_is_not_taken_for_reasoning(front):
    model = front(
        "{# <think> #}{% for m in messages %}{{ m.content if m.reasoning_content is string "
        "else m.content.split('</think>')[-1] }};{% endfor %}"
    )
    said = ["End with </think>.", "<think>Hm</think>No"]
    messages = [{"role": "assistant", "content": each} for each in said]
    assert model.prompt(messages) == "End with </think>.;No;"


def test_an_earlier_call_may_have_any_arguments(front):
    prompt = front().prompt([called(("1", "null"), ("2", '{"s": "cu'))])
    assert '"arguments": {}' in prompt and '"arguments": {"s": "cu"}' in prompt


def test_a_template_is_forgiven_for_sloppy_tools(front):
    model = front(
        "{# <tool_call> #}{% set f = tools[0].function %}{{ '// ' + f.description + '|' + "
        "f.parameters.default + '|' + f.parameters.title }}{{ 'a' in f.parameters.required }}"
    )
    parameters = {"default": 3, "title": None, "required": True}
    sloppy = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    assert model.prompt(user("Go"), [sloppy]) == "// |3|False"
    assert front("{{ 'a' + messages[0].x.y }}").prompt(user("Go")) == "a"
    queue = "{% set q = [1] %}{% set _ = q.append(2) %}{{ q.pop(0) }}{{ q.pop() }}{{ q }}"
    assert front(queue).prompt(user("Go")) == "12[]"
    with pytest.raises(Refused, match="misspelled"):
        front("{{ 'a' + misspelled }}").prompt(user("Go"))


def test_no_instruction_is_lost_to_a_template_that_takes_one(front):
    roles = ["system", "developer", "user", "developer", "user"]
    messages = [{"role": role, "content": str(i)} for i, role in enumerate(roles)]
    each = (
        "{% for m in messages %}{% if KEEP %}{{ m.role }}:{{ m.content }};{% endif %}{% endfor %}"
    )
    assert front(each.replace("KEEP", "true")).prompt(messages) == (
        "system:0;system:1;user:2;system:3;user:4;"
    )
    assert front(each.replace("KEEP", "loop.first or m.role != 'system'")).prompt(messages) == (
        "system:0\n\n1;user:2;user:3;user:4;"
    )


def test_parallel_calls_take_turns_where_a_message_holds_one(front):
    history = [called(("a", ""), ("b", ""), content="Hi "), result("b", "2"), result("a", "1")]
    assert front(HARMONY).prompt(history) == "assistant:Hi a;tool:1;assistant:b;tool:2;"


@pytest.mark.parametrize(
    ("sign", "id"),
    [
        ("<tool_call>", "call_1"),
        ("[TOOL_CALLS]", "0" * 9),
        ("<|tool_calls_section_begin|>", "functions.f:0"),
    ],
)
def test_call_ids_take_the_form_that_a_template_needs(front, sign, id):
    model = front(
        f"{{# {sign} #}}"
        "{{ messages[0].tool_calls[0].id }} {{ messages[1].tool_call_id }} {{ messages[1].name }}"
    )
    assert model.prompt([called(("call_1", "")), result("call_1", "1")]) == f"{id} {id} f"


def test_calls_become_content_for_a_template_that_has_no_place_for_them(front):
    prompt = front("{# <|tool_call|> #}{{ messages[0].content }}").prompt(
        [called(("a", '{"s":1}'))]
    )
    assert prompt == '<tool_call>[{"name": "f", "arguments": {"s": 1}}]'


def test_a_template_that_shows_calls_only_without_content_loses_neither(front):
    """As the first templates of DeepSeek V3 and R1 do."""
    model = front(
        "{% for m in messages %}{{ m.tool_calls[0].function.name if m.content is none "
        "else m.content }};{% endfor %}"
    )
    history = [called(("a", "{}")), result("a", "1"), called(("b", "{}"), content="Again")]
    assert model.prompt(history) == "f;1;Again;f;"


def test_tools_are_refused_for_a_fine_tune_with_its_own_form_of_call(front):
    model = front("{# tools <|start_header_id|> <function=f>{}</function> #}")
    with pytest.raises(Refused, match="form that is not supported"):
        model.prompt(user("a"), TOOLS)


def test_a_message_keeps_the_added_tokens_that_are_no_part_of_a_chats_structure(front):
    """Gemma 3 has tokens for HTML, and a fine-tune's own are normalized."""
    tokenizer, text = byte_tokenizer(), "<td>a</td> <answer>"
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<td>", "</td>")])
    tokenizer.add_tokens(["<answer>"])
    model = front("{{ messages[0].content }}", tokenizer)
    ids = model.call("Tokenize", chat={"messages": user(text)})[0].ids
    assert ids == model.encode(text) and len(ids) == 5


# ---- Published templates

TYPED = tool(
    "get_weather",
    city={"type": "string"},
    code={"type": "string"},
    days={"type": "integer"},
    near={"type": "object", "properties": {"km": {"type": "number"}}},
    units={"type": "array", "items": {"type": "string"}},
    wind={"type": "boolean"},
)
VALUES = {
    "city": ' Zürich,\n"old" </b>\n',
    "code": "8001",
    "days": 3,
    "near": {"km": 1.5},
    "units": ["C"],
    "wind": True,
}


def with_tools(front, path):
    model = front(path.read_text())
    try:
        model.prompt(user("Go"), [TYPED])
    except Refused as refusal:
        if "tool calls in a form" in str(refusal) or "no place for tools" in str(refusal):
            pytest.skip(str(refusal))
        raise
    return model


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_calls_that_a_template_writes_are_read_back(front, path):
    model, template = with_tools(front, path), _compile_jinja_template(path.read_text())

    if ".append(" in path.read_text():
        pytest.skip("transformers does not let a template change a list")

    def render(*messages, opens):
        variables = {"tools": [TYPED], "bos_token": "", "eos_token": "<eos>"}
        return template.render(
            messages=[*user("Go"), *messages], add_generation_prompt=opens, **variables
        )

    def check(*arguments):
        calls = [
            {
                "id": "abcdefghi",
                "type": "function",
                "function": {"name": "get_weather", "arguments": each},
            }
            for each in arguments
        ]
        whole = model.encode(
            render({"role": "assistant", "content": "", "tool_calls": calls}, opens=False)
        )
        prompt = model.encode(render(opens=True))
        said = model.spell(whole[len(os.path.commonprefix([whole, prompt])) :])
        if "get_weather" not in said:
            pytest.skip("the template shows no call beside content")
        reply = model.reply(re.split("<sep>|<｜end▁of▁sentence｜>", said)[0], tools=[TYPED])
        assert [json.loads(call.arguments) for call in reply.calls] == list(arguments), said
        assert not reply.text.strip(), said

    check(VALUES)
    if not any(sign in path.read_text() for sign in ("<|channel|>", "<|start_header_id|>")):
        check(VALUES, {})


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_takes_an_awkward_history_whole(front, path):
    parameters = {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}}
    sloppy = [{"name": "f", "parameters": {"type": "object", **parameters}}, {"name": "g"}]
    history = [
        {"role": "system", "content": "First"},
        {"role": "developer", "content": "Second"},
        *user("Third"),
        called(("call_1", '{"s": "Four'), ("call_2", "null"), reasoning="Hm"),
        result("call_1", "Fifth"),
        result("call_2", "Sixth"),
        {"role": "assistant", "content": "Seventh <|channel|>final<|message|>"},
        *user("Eighth"),
    ]
    tools = [{"type": "function", "function": function} for function in sloppy]
    prompt = with_tools(front, path).prompt(history, tools)
    for word in ["First", "Second", "Third", "Four", "Fifth", "Sixth", "Seventh", "Eighth"]:
        assert word in prompt
