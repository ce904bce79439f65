"""Templates against transformers' jinja2, byte for byte.

SHEAF_TEMPLATES names a folder of further templates, such as those of published models.
"""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

ROUNDS = int(os.environ.get("SHEAF_FUZZ_ROUNDS", 150))
DATA = {
    "s": " Héllo, <b>wörld</b>\u3000\n",
    "odd": 'it\'s "x"\\\t\x00\x7f\xa0\u2028🙂',
    "n": [3, -1, 0, 2.5, 1e22, 1e-5, 123456789.125, True, None],
    "d": {"b": 1, "A": {"items": []}, "c": {}},
    "people": [{"name": "bo", "age": 7, "pet": {"kind": "cat"}}, {"name": "Al", "age": 30}],
}

EXPRESSIONS = r"""
s ¦ n ¦ d ¦ [odd, "it's"] ¦ (1,) ¦ () ¦ missing ¦ none ¦ {'a': {1: 2}} ¦ 'a' "b\n\x41\u00e9\101"
1 + 2 * 3 - -4 ¦ 7 // -2 ¦ -7 % 3 ¦ 1 / 4 ¦ 1.5 * 2 ¦ '-' * 3 ¦ 1 ~ 2 * 2 ~ missing ¦ [1] + n
1 == 1.0 if false else 2 < 3 ¦ 'a' >= 'B' ¦ d == d ¦ n != n[1:] ¦ missing == missing2
'b' in d ¦ 'll' in s ¦ 9 not in n ¦ 1 in missing ¦ not 1 in n ¦ 0 or '' or 'x' ¦ 1 and [] ¦ 1 if 0
s[2] ¦ s[-2] ¦ s[99] ¦ s[2:-3] ¦ s[::-2] ¦ n[::-1] ¦ n[-99:2] ¦ n[5:1:-2] ¦ n.0 ¦ people.0.pet.kind
d.missing ¦ d['A']['items'] ¦ d.c['items'] is defined ¦ d.A.items is mapping ¦ none.x is undefined
d.get('b') ¦ d.get('x') ¦ d.get('x', 4) ¦ d.keys()|list ¦ d.values()|list ¦ d.items()|list
s.strip() ¦ s.lstrip(' H') ¦ s.rstrip() ¦ s.split() ¦ s.split('l', 2) ¦ s.split(none, 1) ¦ s.upper()
s.startswith((' x', ' H')) ¦ s.endswith('x') ¦ s.replace('l', 'L', 2) ¦ '<{}|{}>'.format(1, s)
odd + s|safe + s
'/'.join(['a', 'b']) ¦ s|trim|capitalize ¦ s|lower ¦ n|upper ¦ s|length ¦ missing|length ¦ n|string
d|tojson ¦ d|tojson(indent=2, sort_keys=true) ¦ n|tojson(separators=(',', ':')) ¦ odd|tojson|safe
odd|tojson(ensure_ascii=true) ¦ 'a\n\nb\r\n'|indent(2, true) ¦ ' 12 '|int ¦ 'x'|int(5) ¦ -2.7|int
missing|default('x') ¦ ''|default(1, true) ¦ none|default(1) ¦ missing|d ¦ n|join(', ') ¦ d|dictsort
n|first ¦ s|last ¦ []|first ¦ n|reverse|list ¦ d|items|list ¦ ['b', 'A', 'a']|unique|list
n[:4]|max
people|sort(attribute='name')|join('+', 'age') ¦ people|map(attribute='pet', default=0)|list
['a']|map('replace', 'a', 'b')|list ¦ n|select|list ¦ n|reject('none')|list ¦ n[:4]|min
people|selectattr('age', 'gt', 9)|list ¦ people|rejectattr('pet')|list ¦ 1 if []|select else 2
missing is iterable ¦ d is sequence ¦ true is number ¦ 1 is true ¦ 3 is odd ¦ s is not string
2 is in [2] ¦ 2 is eq 2 ¦ range(5, 0, -2)|list ¦ range(2)|list ¦ dict(a=1) ¦ strftime_now('%Y')
"""

STATEMENTS = [
    "a\r\n  {% if 1 %}\r\n b\n\t{% endif %}  \nc {# x #}\n {#- y -#} d\n\n",
    "  {%+ if 1 +%}\n {{- 1 -}} \n {{ {'a': {'b': 1}} }}\n{% endif %} {% if 1 %}x{% endif %}",
    "{% if 0 %}a{% elif n %}b{% else %}c{% endif %}{% for x in [] %}{% else %}e{% endfor %}",
    "{% for x in n if x %}{{ loop.index, loop.revindex0, loop.last, loop.length }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}",
    "{% for k, v in d.items() %}{% if k == 'b' %}{% continue %}{% endif %}{{ v }}{% break %}"
    "{% endfor %}",
    "{% set x = 0 %}{% set ns = namespace(t='') %}{% for c in 'aé' %}{{ x }}{% set x = x + 1 %}"
    "{% set ns.t = ns.t + c %}{% set u = ns.t + '!' %}{% endfor %}{{ x }}{{ ns.t }}{{ u }}",
    "{% macro f(a, b=a ~ '!') %}{{ b }}{{ late }}{% if a %}{{ f(a - 1) }}{% endif %}{% endmacro %}"
    "{% set late = 1 %}{{ f(2, b=missing)|length }}{{ f(1) }}",
    "{% set a, b = 1, 2 %}{% set t | trim %} {{ b }} {% endset %}[{{ t }}]"
    "{% filter upper %}x{% endfilter %}{% generation %}y{% endgeneration %}",
]
OWN = [f"{{{{ {e} }}}}" for line in EXPRESSIONS.strip().split("\n") for e in line.split(" ¦ ")]
OWN += STATEMENTS

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'Zürich, "say"'},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "Scale"},
        "days": {"type": "array", "items": {"type": "number"}, "description": "When"},
        "Near": {"type": "object", "properties": {"km": {"type": "number"}}, "description": "Area"},
    },
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "Looks up", "parameters": PARAMETERS}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "days": [1, 2.5], "Near": {"on": True}}}
SYSTEM, USER = {"role": "system", "content": " Be kind. "}, {"role": "user", "content": DATA["s"]}
CHATS = [
    [USER],
    [SYSTEM, USER, {"role": "assistant", "content": "<think>a</think>\nb"}, USER],
    [
        USER,
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm.",
            "thinking": "Hm.",
            "tool_calls": [{"id": "abcdefghi", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "abcdefghi", "content": '{"t": 3}'},
    ],
]


def ask(requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.check_output(["tests/text/render"], input=lines.encode())
    return [json.loads(line) for line in output.splitlines()]


def jinja2(template, variables):
    try:
        return _compile_jinja_template(template).render(**variables)
    except Exception:
        return None


def compare(cases):
    replies = ask([{"template": t, "variables": v} for t, v in cases])
    for (template, variables), reply in zip(cases, replies, strict=True):
        assert reply.get("text") == jinja2(template, variables), (reply.get("error"), template[:99])


def test_expressions_and_statements():
    assert all(jinja2(template, DATA) is not None for template in OWN)
    compare([(template, DATA) for template in OWN])


def test_random_white_space_around_tags():
    rng = random.Random(1)
    tags = ["{%~ set a = 1 ~%}", "{#~ c ~#}", "{{~ 1 }}", "{{ 1 -}}", " ", "\t", "\n", "\r\n", "x"]
    sources = ["".join(rng.choices(tags, k=6)) for _ in range(500)]
    signed = ["".join(rng.choice(["", "-", "+"]) if c == "~" else c for c in s) for s in sources]
    compare([(source, {}) for source in signed])


FOLDERS = [Path("tests/text/templates"), *map(Path, os.environ.get("SHEAF_TEMPLATES", "").split())]


@pytest.mark.parametrize("path", [p for f in FOLDERS for p in sorted(f.glob("*.jinja"))], ids=str)
def test_chat_template(path):
    common = {"bos_token": "<s>", "eos_token": "</s>", "documents": None}
    cases = [
        {"messages": chat, "tools": tools, "add_generation_prompt": prompt, **common, **more}
        for chat in CHATS
        for tools in (None, [{"type": "function", "function": FUNCTION}])
        for prompt in (False, True)
        for more in ({}, {"enable_thinking": False}, {"enable_thinking": True})
    ]
    compare([(path.read_text(), variables) for variables in cases])


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("\n{% include 'x' %}", 'line 2: the tag "include" is not supported'),
        ("{{ 1|wordcount }}", 'the filter "wordcount" is not supported'),
        ("{{ 1 is lower }}", 'the test "lower" is not supported'),
        ("{{ s.title() }}", '"title" is undefined or not supported'),
        ("{{ d|sort(reverse=true) }}", 'argument reverse of "sort" is not supported'),
        ("{{ 2 ** 3 }}", '"**" is unexpected or not supported'),
        ("{{ 1 < 2 < 3 }}", "a chain of comparisons"),
        ("{{ missing.x }}", '"missing" is undefined'),
        ("{{ raise_exception('no ' ~ 1) }}", "no 1"),
        ("{% endif %}", "endif"),
        ("{{" + "not " * 9999 + "1}}", "deeper than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deeper than"),
        ("{% set x = 'x' * 9999 * 9999 * 9999 %}", "MiB"),
        ("{% set x = 'x' * 999999 %}{% for i in range(9999) %}{{ x == x }}{% endfor %}", "steps"),
    ],
)
def test_errors_name_their_cause(template, words):
    assert words in ask([{"template": template, "variables": DATA}])[0]["error"]


def test_foreign_text_stays_marked():
    template = "<{{ (s ~ '|' ~ s).replace('l', '!').split('ö')[0]|upper|trim }}{{ d.A|tojson }}>"
    assert ask([{"template": template, "variables": DATA}])[0]["own"] == '<!!{"": []}>'


def test_damaged_templates():
    replies = ask([{"template": t, "variables": DATA, "rounds": ROUNDS} for t in OWN])
    assert 0 < sum(reply["rendered"] for reply in replies) < ROUNDS * len(OWN)
