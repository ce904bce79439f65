#include "text/chat/reply_parser.h"

#include "tests/support/damage.h"
#include "text/chat/json_repair.h"
#include "text/chat/json_scanner.h"
#include "text/chat/tool_signature.h"
#include "text/files.h"
#include "text/language.h"

// An example gives only the fields that it needs.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

// In a reply, a control token stands between backquotes. Its blocks are written as text«...»,
// think«...» or tool«arguments», and an incomplete call ends with "!". In both, ' stands for ".
typedef struct {
  const char *template;  // it only has to show the formats
  const char *reply, *blocks;
  const char *prompt;
  reply_options options;
  bool is_cut;
} example;

#define QWEN "<think><tool_call>"
#define CODER "<think><tool_call><parameter="
#define GEMMA "<|channel><|tool_call>"
#define HARMONY "<|channel|>"
#define LLAMA "<|start_header_id|>"
#define GRANITE "<|tool_call|>"
#define GLM "<think><tool_call><arg_key>"
#define MINIMAX "<think><minimax:tool_call>"
#define KIMI "<think><|tool_calls_section_begin|>"
#define DEEPSEEK "<think><｜tool▁sep｜>"
#define DSML "<think>｜DSML｜function_calls>"

#define Q "`<|'|>`"
#define JSON_CALL(text) "`<tool_call>`\n" text "\n`</tool_call>`"
#define XML_CALL(name, text) \
  "`<tool_call>`\n<function=" name ">\n" text "</function>\n`</tool_call>`"
#define XML(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define ARG(key, value) "`<arg_key>`" key "`</arg_key>``<arg_value>`" value "`</arg_value>`"
#define D "`｜DSML｜`"

// The parameters of the tool "f". The tool "patch" is a custom one.
static const char PARAMETERS[] =
    "{'properties': {'s': {'type': 'string'}, 'n': {'type': 'integer'}, 'b': {'type': 'boolean'},"
    " 'o': {'$ref': '#/$defs/o'}, 'maybe': {'anyOf': [{'type': 'string'}, {'type': 'null'}]},"
    " 'id': {'type': ['string', 'integer']}, 'e': {'enum': ['1', '2']}, 'any': {}},"
    " '$defs': {'o': {'type': 'object'}}}";

static const example examples[] = {
    // Reasoning
    {QWEN, "`<think>`\nSo.\n\nYes\n`</think>`\n\n  é <think> x\n`<end>`",
     "think«So.\n\nYes»text«  é <think> x\n»"},
    {QWEN, "\nopen </think> yet`</think>`done", "think«open </think> yet»text«done»", "<think>"},
    {QWEN, "`<think>`again`</think>`a", "think«again»text«a»", "<think>\n"},
    {QWEN, " \n`<think>`\n\n`</think>`\n\na", "text«a»"},
    {QWEN, "Put it in `<think>` and `</think>` tags.",
     "text«Put it in <think> and </think> tags.»"},
    {QWEN, "`<answer>`four`</answer>`", "text«<answer>four</answer>»"},
    {QWEN, "\n\n", "text«\n\n»"},
    {QWEN, "\n`<think>`", "text«\n<think>»", .options.continues = BLOCK_TEXT},
    {QWEN, "on`</think>`a", "think«on»text«a»", .options.continues = BLOCK_REASONING},
    {QWEN, "a`</think>`\n\n\n" JSON_CALL("{'name': 'f'}") "\n",
     "think«a»text«\n<tool_call>\n{'name': 'f'}\n</tool_call>\n»", "<think>",
     .options.verbatim_text = true},
    {GEMMA, "`<|channel>`though`<channel|>`Hi " Q, "think«though»text«Hi '»"},
    {GEMMA, "a`<|channel>`thought\nb`<channel|>`c", "text«a»think«b»text«c»"},

    // Calls that are JSON objects
    {QWEN,
     "Wait.\n" JSON_CALL("{'name': 'f', 'arguments': {'a': 0.10}}") "\n" JSON_CALL(
         "{'name': 'f'}") "\nDone",
     "text«Wait.»f«{'a': 0.10}»f«{}»text«Done»"},
    {QWEN, JSON_CALL("{'name': 'f'}") JSON_CALL("{'name': 'f'}"), "f«{}»",
     .options.one_call = true},
    {QWEN, JSON_CALL("{'arguments':{'s':'`</tool_call>``<end>`\n'},'id':1,'name':'f'}"),
     "f«{'s':'</tool_call><end>\\n'}»"},
    {QWEN, JSON_CALL("{'name': 'f', 'arguments': {'n': [18446744073709551616, 9086e155552]}}"),
     "f«{'n': [18446744073709551616, 9086e155552]}»"},
    {QWEN, JSON_CALL("{'name': 'f', 'arguments': '{\\'a\\': 1}'}"), "f«{'a': 1}»"},
    {QWEN, JSON_CALL("[{'name': 'f', 'arguments': null}, {'name': 'f'}]"), "f«{}»f«{}»"},
    {QWEN, JSON_CALL("{'name': 'f', 'arguments': {}"), "f«{}»"},
    {QWEN, JSON_CALL("{'name': 'f'}") "\n" JSON_CALL("{'name': 'f'}"), "f«{}»f«{}»",
     .options.verbatim_text = true},
    {QWEN, JSON_CALL("{'name': 'f', 'arguments': {'a': 1,}}") "b", "f«{'a': 1,}}\n»!text«b»"},
    {QWEN, "`<tool_call>`{'name': 'f', 'arguments': {'a': 'é", "f«{'a': 'é»!", .is_cut = true},
    {QWEN, "a\n" JSON_CALL("{'name': 'g'}"), "text«a\n<tool_call>\n{'name': 'g'}\n</tool_call>»"},
    {QWEN, "Use `<tool_call>` tags.", "text«Use <tool_call> tags.»"},
    {QWEN, "<tool_call>{'name': 'f'}", "text«<tool_call>{'name': 'f'}»"},
    {QWEN, "`<think>`" JSON_CALL("{'name': 'f'}"),
     "think«<tool_call>\n{'name': 'f'}\n</tool_call>»"},
    {"[TOOL_CALLS]", "[TOOL_[TOOL_CALLS][{'name': 'f'}, {'name': 'f'}]", "text«[TOOL_»f«{}»f«{}»"},
    {"[TOOL_CALLS]", "a [TOOL_CALL", "text«a [TOOL_CALL»"},
    {GRANITE, "`<|tool_call|>` [{'name': 'f', 'arguments': {}}]", "f«{}»"},
    {GRANITE, "<tool_call>[{'arguments': {'n': 1}, 'name': 'f'}]", "f«{'n': 1}»"},
    {LLAMA, "\n{'type': 'function', 'name': 'f', 'parameters': {'a': []}}; {'name': 'f'}",
     "f«{'a': []}»f«{}»"},
    {LLAMA, "`<|python_tag|>`{'name': 'f', 'parameters': {}}", "f«{}»"},
    {LLAMA, "{'age': 3}", "text«{'age': 3}»"},
    {LLAMA, "Use {'name': 'f'}", "text«Use {'name': 'f'}»"},

    // Gemma 4
    {GEMMA,
     "`<|channel>`thought\nHm\n`<channel|>``<|tool_call>`call:f{a:" Q "x,'}\\\n" Q
     ",b:[1,-2.5,true,{" Q "c" Q ":None}],d:{}}`<tool_call|>``<end>`",
     "think«Hm»f«{'a': 'x,\\'}\\\\\\n', 'b': [1, -2.5, true, {'c': null}], 'd': {}}»"},
    {GEMMA, "`<|tool_call>`call:f{s:" Q "`<tool_call|>` <|'|>, " Q "." Q "}`<tool_call|>`",
     "f«{'s': '<tool_call|> <|\\'|>, <|\\'|>.'}»"},
    {GEMMA, "`<|tool_call>`call:f{s:<|'|>a<|'|>}`<tool_call|>`", "f«{'s': 'a'}»"},
    {GEMMA, "`<|tool_call>`call:f{a:x}`<tool_call|>`", "f«{'a': x}»!"},
    {GEMMA, "`<|tool_call>`call:g{a:" Q "x" Q "}`<tool_call|>`", "text«call:g{a:'x'}»"},

    // gpt-oss
    {HARMONY,
     "`<|channel|>`analysis`<|message|>`Hm.`<|end|>``<|start|>`assistant`<|channel|>`final"
     "`<|message|>`Hi <|end|>`<end>`",
     "think«Hm.»text«Hi <|end|>»"},
    {HARMONY,
     "`<|channel|>`commentary`<|message|>`On it.`<|end|>``<|start|>`assistant to=functions.f"
     "`<|channel|>`commentary json`<|message|>`{'a':'`<|end|>`'}`<|call|>`",
     "text«On it.»f«{'a':'<|end|>'}»"},
    {HARMONY, "`<|channel|>`commentary to=functions.f`<|message|>`{a`<|call|>`", "f«{a»!"},
    {HARMONY, "`<|channel|>`analysis to=functions.g`<|message|>`{}", "text«{}»"},
    {HARMONY, "No header", "text«No header»"},
    {HARMONY, "`<|channel|>`anal", "", .is_cut = true},

    // Tagged arguments
    {CODER,
     "Hm.`</think>`\n\nNow.\n\n" XML_CALL(
         "f", XML("s", "\n 12\n") XML("n", "12") XML("b", "True")
                  XML("o", "{'a': ['</parameter>']}")) "\n" XML_CALL("f", ""),
     "think«Hm.»text«Now.»f«{'s': '\\n 12\\n', 'n': 12, 'b': true, 'o': {'a': "
     "['</parameter>']}}»f«{}»",
     "<think>\n"},
    {CODER, XML_CALL("f", XML("maybe", "None") XML("id", "7") XML("e", "1") XML("any", "[1]")),
     "f«{'maybe': null, 'id': 7, 'e': '1', 'any': [1]}»"},
    {CODER,
     XML_CALL("f", XML("maybe", "Nonesuch") XML("id", "7.5") XML("n", "few") XML("s", "")
                       XML("any", "[a]")),
     "f«{'maybe': 'Nonesuch', 'id': '7.5', 'n': 'few', 's': '', 'any': '[a]'}»"},
    {CODER, XML_CALL("f", XML("s", "a\n</parameter>\nb`</tool_call>`\n<parameter=x>\nc")),
     "f«{'s': 'a\\n</parameter>\\nb</tool_call>\\n<parameter=x>\\nc'}»"},
    {CODER, XML_CALL("f", "<parameter=s>\na\n<parameter=n>\n1\n"), "f«{'s': 'a', 'n': 1}»"},
    {CODER, XML_CALL("f", XML("s", "a\n<parameter=n>\n1")), "f«{'s': 'a\\n<parameter=n>\\n1'}»",
     .options.constrained = true},
    {CODER, "<function=f>\n" XML("n", "1") "</function> b", "f«{'n': 1}»text« b»"},
    {CODER, "Hm.\n" XML_CALL("f", ""), "think«Hm.»f«{}»", "<think>\n"},
    {CODER, "`<tool_call>`\n<function=f>\n" XML("n", "1"), "f«{'n': 1»!", .is_cut = true},
    {CODER, "Write <function=f> first.", "text«Write <function=f> first.»"},
    {CODER, XML_CALL("g", ""), "text«<tool_call>\n<function=g>\n</function>\n</tool_call>»"},
    {GLM,
     "`<tool_call>`f" ARG("s", " a</arg_value>\n")
         ARG("n", "2") "`</tool_call>``<tool_call>`f`</tool_call>`",
     "f«{'s': ' a</arg_value>\\n', 'n': 2}»f«{}»"},
    {GLM,
     "`<tool_call>`f\n`<arg_key>`b`</arg_key>`\n`<arg_value>`false`</arg_value>`\n`</tool_call>`",
     "f«{'b': false}»"},
    {GLM, "`<tool_call>`f is a call.", "text«<tool_call>f is a call.»"},
    {MINIMAX,
     "`<minimax:tool_call>`\n<invoke name='f'>\n<parameter name='s'>\n1\n</parameter>\n</invoke>\n"
     "<invoke name='f'>\n</invoke>\n`</minimax:tool_call>`",
     "f«{'s': '\\n1\\n'}»f«{}»"},
    {DSML,
     "a\n\n<" D "function_calls>\n<" D "invoke name='f'>\n<" D
     "parameter name='n' string='true'>1</" D "parameter>\n<" D
     "parameter name='s' string='false'>1</" D "parameter>\n</" D "invoke>\n</" D "function_calls>",
     "text«a»f«{'n': '1', 's': 1}»"},

    // A name between markers, then JSON
    {KIMI,
     "`<|tool_calls_section_begin|>`"
     "`<|tool_call_begin|>`functions.f:12`<|tool_call_argument_begin|>`{'n': 1}`<|tool_call_end|>`"
     "`<|tool_call_begin|>`functions.f:13`<|tool_call_argument_begin|>`{}`<|tool_call_end|>`"
     "`<|tool_calls_section_end|>`",
     "f«{'n': 1}»f«{}»"},
    {DEEPSEEK,
     "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
     "<｜tool▁calls▁end｜>",
     "f«{}»"},

    // Custom tools
    {QWEN, JSON_CALL("{'name': 'patch', 'arguments': {'input': '+é\\n\\ud83d\\ude42\\'\\ud83d.'}}"),
     "patch«+é\n🙂'\uFFFD.»"},
    {QWEN, JSON_CALL("{'name': 'patch', 'arguments': {'diff': 'a'}}"), "patch«a»"},
    {QWEN, "`<tool_call>`{'name': 'patch', 'arguments': {'input': 'a", "patch«a»!", .is_cut = true},
    {HARMONY, "`<|channel|>`commentary to=functions.patch`<|message|>`*** {'a'}",
     "patch«*** {'a'}»"},
    {CODER, XML_CALL("patch", XML("input", "12")), "patch«12»"},
};

static const char *const CONTROLS[] = {
    "<think>",     "</think>",     "<tool_call>",         "</tool_call>",
    "<answer>",    "</answer>",    "<arg_key>",           "</arg_key>",
    "<arg_value>", "</arg_value>", "<minimax:tool_call>", "</minimax:tool_call>"};
static const char *const SPECIALS[] = {"<|channel>",
                                       "<channel|>",
                                       "<|tool_call>",
                                       "<tool_call|>",
                                       "<|\"|>",
                                       "<|channel|>",
                                       "<|message|>",
                                       "<|end|>",
                                       "<|start|>",
                                       "<|call|>",
                                       "<|python_tag|>",
                                       "<|tool_call|>",
                                       "<|tool_calls_section_begin|>",
                                       "<|tool_calls_section_end|>",
                                       "<|tool_call_begin|>",
                                       "<|tool_call_argument_begin|>",
                                       "<|tool_call_end|>",
                                       "｜DSML｜",
                                       "<end>"};

static char *with_quotes(const char *text) {
  char *copy = format_string("%s", text);
  for (char *quote = copy; (quote = strchr(quote, '\''));) *quote = '"';
  return copy;
}

typedef struct {
  language *lang;
  reply_tool tools[2];
} model;

static model load(const char *template) {
  json_t *added = json_array();
  for (size_t i = 0; i < COUNT_OF(CONTROLS) + COUNT_OF(SPECIALS); i++) {
    bool is_special = i >= COUNT_OF(CONTROLS);
    json_array_append_new(
        added, json_pack("{ss sb sb}", "content",
                         is_special ? SPECIALS[i - COUNT_OF(CONTROLS)] : CONTROLS[i], "special",
                         is_special, "normalized", false));
  }
  json_t *root = json_pack("{so s{ss} s{s{si} s[]}}", "added_tokens", added, "decoder", "type",
                           "Fuse", "model", "vocab", "\n", 0, "merges");
  char *json = json_dumps(root, 0), *schema = with_quotes(PARAMETERS);
  named_file files[] = {{TOKENIZER_FILE, json, strlen(json)},
                        {SPECIAL_TOKENS_FILE, "{}", 2},
                        {CHAT_TEMPLATE_FILE, template, strlen(template)}};
  language *lang = NULL;
  assert_ok(language_load(&(named_files){files, COUNT_OF(files), COUNT_OF(files)}, &lang));
  json_t *parameters = json_loads(schema, 0, NULL);
  span signature = span_of_text(function_signature(lang->chat, parameters));
  json_decref(parameters);
  json_decref(root);
  free(schema);
  free(json);
  return (model){lang, {{SPAN("f"), signature}, {SPAN("patch"), SPAN(CUSTOM_SIGNATURE)}}};
}

static void unload(model *self) {
  free((void *)self->tools[0].signature.bytes);
  language_destroy(self->lang);
}

static bool is_special(span name) {
  for (size_t i = 0; i < COUNT_OF(CONTROLS); i++) {
    if (spans_equal(name, span_of_text(CONTROLS[i]))) return false;
  }
  return true;
}

typedef struct {
  byte_array text;
  block_type open;
  size_t block_start, whole_calls;
} transcript;

// Writes the events down, and checks what holds for any reply.
static void take_events(transcript *self, reply_events *events) {
  for (size_t i = 0; i < events->list.count; i++) {
    const block_event *event = &events->list.items[i];
    span text = event_text(events, event);
    assert_ok(utf8_check(text));
    assert_int_equal(self->open, event->type == EVENT_START ? BLOCK_NONE : event->block);
    self->open = event->type == EVENT_END ? BLOCK_NONE : event->block;
    if (event->type == EVENT_START) {
      append_span(&self->text, is_call(event->block)        ? text
                               : event->block == BLOCK_TEXT ? SPAN("text")
                                                            : SPAN("think"));
      append_span(&self->text, SPAN("«"));
      self->block_start = self->text.count;
    } else if (event->type == EVENT_DELTA) {
      assert_true(text.size > 0);
      append_span(&self->text, text);
    } else {
      span whole = span_slice(span_of(&self->text), self->block_start, self->text.count);
      assert_true(whole.size > 0 || is_call(event->block));
      if (event->block == BLOCK_TOOL_CALL && !event->incomplete) {
        assert_true(is_json(whole) && span_find(whole, "{") == whole.bytes);
        self->whole_calls++;
      }
      append_span(&self->text, event->incomplete ? SPAN("»!") : SPAN("»"));
    }
  }
  reply_events_clear(events);
}

// Feeds the text in pieces of up to `longest` bytes, or of any size if that is 0. With `is_open`,
// the reply is not finished.
static transcript parse(const model *with, const example *given, const char *reply, int longest,
                        uint64_t *seed, bool is_open) {
  token_array prompt = {0};
  span start = span_of_text(given->prompt ? given->prompt : "");
  assert_ok(tokenizer_encode(with->lang->vocabulary, start.bytes, start.size, (encode_options){0},
                             &prompt));
  reply_options options = given->options;
  options.prompt = prompt.items;
  options.prompt_count = prompt.count;
  options.tools = with->tools;
  options.tool_count = COUNT_OF(with->tools);
  reply_events events = {0};
  transcript out = {0};
  reply_parser *parser = reply_parser_create(with->lang->chat, &options, &events);
  while (*reply) {
    bool is_control = *reply == '`';
    reply += is_control;
    size_t size = 0,
           limit = is_control || !longest ? SIZE_MAX : 1 + (size_t)random_below(seed, longest);
    while (reply[size] && reply[size] != '`' && (size < limit || (reply[size] & 0xC0) == 0x80))
      size++;
    span piece = {reply, size};
    if (is_control) {
      reply_parser_control(parser, piece, is_special(piece));
    } else {
      reply_parser_text(parser, piece);
    }
    take_events(&out, &events);
    reply += size + (is_control && reply[size]);
  }
  if (!is_open) reply_parser_finish(parser, given->is_cut);
  take_events(&out, &events);
  assert_true(is_open || out.open == BLOCK_NONE);
  ARRAY_PUSH(&out.text, '\0');
  reply_parser_destroy(parser);
  reply_events_deinit(&events);
  free(prompt.items);
  return out;
}

static void check_examples(const example *list, size_t count, bool is_open) {
  uint64_t seed = 1;
  for (const example *each = list; each < list + count; each++) {
    model with = load(each->template);
    char *reply = with_quotes(each->reply), *expected = with_quotes(each->blocks);
    for (int longest = 0; longest < 12; longest++) {
      transcript got = parse(&with, each, reply, longest, &seed, is_open);
      assert_string_equal(got.text.items, expected);
      free(got.text.items);
    }
    free(reply);
    free(expected);
    unload(&with);
  }
}

TEST(sorts_each_format_however_it_is_cut) {
  check_examples(examples, COUNT_OF(examples), false);
}

TEST(a_call_streams_as_it_is_written) {
  static const example begun[] = {
      {QWEN, "`<tool_call>`{'name': 'f'", "f«"},
      {QWEN, "`<tool_call>`{'name': 'f', 'arguments': {'s': 'ab", "f«{'s': 'ab"},
      {QWEN, "`<tool_call>`{'name': 'patch', 'arguments': {'input': 'a\\n\\u00", "patch«a\n"},
      {GEMMA, "`<|tool_call>`call:f{s:" Q "ab", "f«{'s': 'ab"},
      {HARMONY, " to=functions.f`<|channel|>`commentary`<|message|>`{'s", "f«{'s"},
      {CODER, "`<tool_call>`\n<function=f>\n<parameter=maybe>\nab\n</p", "f«{'maybe': 'ab"},
      {CODER, "`<tool_call>`\n<function=f>\n<parameter=o>\n{'a': [1", "f«{'o': {'a': [1"},
      {LLAMA, "{'age': 3", "text«{'age': 3"},
  };
  check_examples(begun, COUNT_OF(begun), true);
}

// Changes a few bytes, or joins the start of one reply to the end of another.
static char *damaged(const char *reply, uint64_t *seed) {
  char *text = with_quotes(reply);
  if (random_below(seed, 2)) {
    for (int i = random_below(seed, 3); i >= 0; i--)
      mutate((uint8_t *)text, (int)strlen(reply), seed);
    return text;
  }
  char *other = with_quotes(
      random_below(seed, 2) ? reply : examples[random_below(seed, COUNT_OF(examples))].reply);
  char *joined = format_string("%.*s%s", random_below(seed, (int)strlen(text) + 1), text,
                               other + random_below(seed, (int)strlen(other) + 1));
  free(text);
  free(other);
  return joined;
}

// SHEAF_FUZZ_ROUNDS makes it longer.
TEST(a_damaged_reply_gives_the_same_valid_blocks_however_it_is_cut) {
  const char *asked = getenv("SHEAF_FUZZ_ROUNDS");
  long rounds = asked ? strtol(asked, NULL, 10) : 300;
  uint64_t seed = 2;
  size_t whole_calls = 0;
  for (const example *each = examples; each < examples + COUNT_OF(examples); each++) {
    model with = load(each->template);
    for (long round = 0; round < rounds; round++) {
      char *reply = damaged(each->reply, &seed);
      if (utf8_check(span_of_text(reply)).code != STATUS_OK) *reply = '\0';
      transcript whole = parse(&with, each, reply, 0, &seed, false);
      transcript streamed = parse(&with, each, reply, 1 + (int)(round % 7), &seed, false);
      if (!spans_equal(span_of(&streamed.text), span_of(&whole.text))) {
        fail_msg("%s\ngives %s\nand %s", reply, whole.text.items, streamed.text.items);
      }
      whole_calls += whole.whole_calls;
      free(whole.text.items);
      free(streamed.text.items);
      free(reply);
    }
    unload(&with);
  }
  assert_true(whole_calls > (size_t)rounds);
}

// These would take hours if the time were quadratic.
TEST(a_long_run_of_one_thing_takes_linear_time) {
  enum { REPEATS = 200000 };
  static const struct {
    const char *template, *start;
    char repeated;
  } floods[] = {
      {GEMMA, "`<|tool_call>`call:f{a:", '['},
      {GEMMA, "`<|tool_call>`call:f{", 'k'},
      {QWEN, "`<tool_call>`", ' '},
      {QWEN, "a", '\n'},
      {CODER, "<function=f><parameter=", 'k'},
      {CODER, "<function=f><parameter=s>", '\n'},
      {CODER, "<function=f><parameter=id>", '1'},
      {HARMONY, "`<|channel|>`", 'a'},
  };
  for (size_t i = 0; i < COUNT_OF(floods); i++) {
    model with = load(floods[i].template);
    char *reply = format_string("%s%*s", floods[i].start, REPEATS, "");
    memset(reply + strlen(floods[i].start), floods[i].repeated, REPEATS);
    transcript got = parse(&with, &(example){0}, reply, 8, &(uint64_t){3}, false);
    assert_true(got.text.count > REPEATS / 2);
    free(got.text.items);
    free(reply);
    unload(&with);
  }
}

static const char *const PAST_ARGUMENTS[][2] = {
    {"", "{}"},
    {"null", "{}"},
    {"[1]", "{}"},
    {"no JSON", "{}"},
    {"'{\\'a\\': 1}'", "{'a': 1}"},
    {"{'a': [true, {'b': 'é\\u00", "{'a': [true, {'b': 'é'}]}"},
    {"{'a': -12.5e1", "{'a': -125.0}"},
    {"{'a': null, 'b", "{'a': null}"},
    {"{'a': 'x\ny', 'b': tr", "{'a': 'x\\ny'}"},
    {"{'a': [1,], 'b': 2}", "{'a': [1]}"},
    {"{'a': 9086e155552, 'b\\u0000': '\\ud83d'}",
     "{'a': '9086e155552', 'b\\\\u0000': '\\\\ud83d'}"},
};

TEST(earlier_arguments_are_always_an_object) {
  for (size_t i = 0; i < COUNT_OF(PAST_ARGUMENTS); i++) {
    char *given = with_quotes(PAST_ARGUMENTS[i][0]), *expected = with_quotes(PAST_ARGUMENTS[i][1]);
    json_t *repaired = repair_arguments(span_of_text(given));
    char *text = json_dumps(repaired, 0);
    assert_string_equal(text, expected);
    json_decref(repaired);
    free(text);
    free(expected);
    free(given);
  }
}

TEST(the_scanner_takes_what_jansson_takes) {
  static const char sample[] =
      "{'a': [0, -1.5e+3, 20E1, true, false, null, {}, []], 'b\\n': '\\u0041\\/'}";
  uint64_t seed = 4;
  int valid = 0;
  for (int round = 0; round < 20000; round++) {
    char *text = damaged(sample, &seed);
    json_error_t error;
    json_t *value = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, &error);
    bool is_text = utf8_check(span_of_text(text)).code == STATUS_OK;
    // jansson also refuses what it cannot hold.
    if (is_text && (value || (json_error_code(&error) != json_error_numeric_overflow &&
                              !strstr(error.text, "Unicode")))) {
      assert_int_equal(is_json(span_of_text(text)), value != NULL);
    }
    json_t *repaired = repair_arguments(is_text ? span_of_text(text) : SPAN(""));
    assert_true(json_is_object(value) ? json_equal(repaired, value) : json_is_object(repaired));
    valid += value != NULL;
    json_decref(repaired);
    json_decref(value);
    free(text);
  }
  assert_true(valid > 100);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(sorts_each_format_however_it_is_cut),
      cmocka_unit_test(a_call_streams_as_it_is_written),
      cmocka_unit_test(a_damaged_reply_gives_the_same_valid_blocks_however_it_is_cut),
      cmocka_unit_test(a_long_run_of_one_thing_takes_linear_time),
      cmocka_unit_test(earlier_arguments_are_always_an_object),
      cmocka_unit_test(the_scanner_takes_what_jansson_takes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
