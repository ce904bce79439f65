#include "text/chat/reply_parser.h"

#include "tests/support/damage.h"
#include "text/files.h"
#include "text/language.h"

// In these texts, a control token stands between backquotes.
typedef struct {
  const char *template;  // it only has to show the dialect
  const char *prompt, *reply;
  const char *content, *reasoning, *calls;
} example;

#define QWEN "<think><tool_call>"
#define GEMMA "<|channel><|tool_call>"
#define HARMONY "<|channel|>"
#define LLAMA "<|start_header_id|>"
#define Q "`<|\"|>`"

static const example examples[] = {
    {QWEN, "", "`<think>`\nSo.\n\nYes\n`</think>`\n\n  é <think> x\n`<end>`", "  é <think> x\n",
     "So.\n\nYes", ""},
    {QWEN, "<think>", "open`</think>`done", "done", "open", ""},
    {QWEN, "",
     "Wait.\n`<tool_call>`\n{\"name\": \"f\", \"arguments\": {\"a\": 0.1}}\n`</tool_call>`\n"
     "`<tool_call>`{\"name\": \"f\"}`</tool_call>`\n`<end>`",
     "Wait.", "", "f{\"a\": 0.1}f{}"},
    {QWEN, "", "a\n`<tool_call>`{\"name\": \"f\", `</tool_call>`", "a\n{\"name\": \"f\", ", "", ""},
    {QWEN, "", "`<tool_call>`{\"name\": \"g\"}`</tool_call>`", "{\"name\": \"g\"}", "", ""},
    {QWEN, "", "`<tool_call>`{\"name\": \"f\", \"arguments\": 1}",
     "{\"name\": \"f\", \"arguments\": 1}", "", ""},
    {"[TOOL_CALLS]", "", "[TOOL_[TOOL_CALLS][{\"name\": \"f\"}, {\"name\": \"f\"}]", "[TOOL_", "",
     "f{}f{}"},
    {"[TOOL_CALLS]", "", "a [TOOL_CALL", "a [TOOL_CALL", "", ""},
    {GEMMA, "",
     "`<|channel>`thought\nHm\n`<channel|>``<|tool_call>`call:f{a:" Q "x,\"}\\\n" Q
     ", b:[1,-2.5,true,{" Q "c" Q ":None}],d:{}}`<tool_call|>``<end>`",
     "", "Hm", "f{\"a\": \"x,\\\"}\\\\\\n\", \"b\": [1, -2.5, true, {\"c\": null}], \"d\": {}}"},
    {GEMMA, "", "`<|channel>`though`<channel|>`Hi", "Hi", "though", ""},
    {GEMMA, "", "`<|tool_call>`call:f{a:" Q "x}`<tool_call|>`", "call:f{a:\"x}", "", ""},
    {HARMONY, "",
     "`<|channel|>`analysis`<|message|>`Hm.`<|end|>``<|start|>`assistant`<|channel|>`final"
     "`<|message|>`Hi`<end>`",
     "Hi", "Hm.", ""},
    {HARMONY, "",
     "`<|channel|>`commentary`<|message|>`On it.`<|end|>``<|start|>`assistant to=functions.f"
     "`<|channel|>`commentary json`<|message|>`{\"a\":1}`<|call|>`",
     "On it.", "", "f{\"a\": 1}"},
    {HARMONY, "", "`<|channel|>`commentary to=functions.f`<|message|>`{a`<|call|>`", "{a", "", ""},
    {HARMONY, "", "No header", "No header", "", ""},
    {LLAMA, "", "\n{\"name\": \"f\", \"parameters\": {\"a\": []}}`<end>`", "", "", "f{\"a\": []}"},
    {LLAMA, "", "`<|python_tag|>`{\"name\": \"f\", \"parameters\": {}}", "", "", "f{}"},
    {LLAMA, "", "{\"age\": 3}", "{\"age\": 3}", "", ""},
    {LLAMA, "", "Use {\"name\": \"f\"}", "Use {\"name\": \"f\"}", "", ""},
};

static language *load(const char *template) {
  static const char *const controls[] = {
      "<think>",     "</think>",     "<tool_call>",  "</tool_call>",  "<|channel>",
      "<channel|>",  "<|tool_call>", "<tool_call|>", "<|\"|>",        "<|channel|>",
      "<|message|>", "<|end|>",      "<|call|>",     "<|python_tag|>"};
  json_t *added = json_array();
  for (size_t i = 0; i < COUNT_OF(controls); i++) {
    json_array_append_new(added, json_pack("{ss}", "content", controls[i]));
  }
  json_t *root =
      json_pack("{so s{s{si} s[]}}", "added_tokens", added, "model", "vocab", "a", 0, "merges");
  char *json = json_dumps(root, 0);
  named_file files[] = {{TOKENIZER_FILE, json, strlen(json)},
                        {SPECIAL_TOKENS_FILE, "{}", 2},
                        {CHAT_TEMPLATE_FILE, template, strlen(template)}};
  language *lang = NULL;
  assert_ok(language_load(&(named_files){files, COUNT_OF(files), COUNT_OF(files)}, &lang));
  free(json);
  json_decref(root);
  return lang;
}

// Feeds the text in pieces of random length.
static reply_parts parse(const language *lang, const char *prompt, const char *reply,
                         uint64_t *seed) {
  token_array tokens = {0};
  assert_ok(
      tokenizer_encode(lang->vocabulary, prompt, strlen(prompt), (encode_options){0}, &tokens));
  reply_parts parts = {0};
  reply_parser *parser = reply_parser_create(lang->chat, tokens.items, tokens.count, &parts);
  reply_parser_allow_tool(parser, SPAN("f"));
  while (*reply) {
    bool is_control = *reply == '`';
    size_t size = strcspn(reply += is_control, "`"), piece = 1 + random_below(seed, 9);
    if (!is_control) size = MIN(size, piece);
    while ((reply[size] & 0xC0) == 0x80) size++;
    (is_control ? reply_parser_control : reply_parser_text)(parser, (span){reply, size});
    reply += size + (is_control && reply[size]);
  }
  reply_parser_finish(parser);
  reply_parser_destroy(parser);
  free(tokens.items);
  return parts;
}

static void assert_text(byte_array *text, const char *expected) {
  ARRAY_PUSH(text, '\0');
  assert_string_equal(text->items, expected);
}

TEST(sorts_each_dialect_however_it_is_cut) {
  uint64_t seed = 1;
  for (const example *each = examples; each < examples + COUNT_OF(examples); each++) {
    language *lang = load(each->template);
    for (int round = 0; round < 20; round++) {
      reply_parts parts = parse(lang, each->prompt, each->reply, &seed);
      byte_array calls = {0};
      for (size_t i = 0; i < parts.calls.count; i++) {
        append_span(&calls, span_of_text(parts.calls.items[i].name));
        append_span(&calls, span_of_text(parts.calls.items[i].arguments));
      }
      assert_text(&parts.content, each->content);
      assert_text(&parts.reasoning, each->reasoning);
      assert_text(&calls, each->calls);
      free(calls.items);
      reply_parts_deinit(&parts);
    }
    language_destroy(lang);
  }
}

TEST(a_damaged_reply_gives_whole_characters_and_valid_calls) {
  uint64_t seed = 2;
  size_t call_count = 0;
  for (const example *each = examples; each < examples + COUNT_OF(examples); each++) {
    language *lang = load(each->template);
    for (int round = 0; round < 2000; round++) {
      char *reply = format_string("%s", each->reply);
      for (int i = round % 3; i >= 0; i--)
        mutate((uint8_t *)reply, (int)strlen(each->reply), &seed);
      bool is_text = utf8_check(span_of_text(reply)).code == STATUS_OK;
      reply_parts parts = parse(lang, each->prompt, is_text ? reply : "", &seed);
      assert_ok(utf8_check(span_of(&parts.content)));
      assert_ok(utf8_check(span_of(&parts.reasoning)));
      for (size_t i = 0; i < parts.calls.count; i++, call_count++) {
        json_t *arguments = json_loads(parts.calls.items[i].arguments, 0, NULL);
        assert_true(json_is_object(arguments));
        assert_string_equal(parts.calls.items[i].name, "f");
        json_decref(arguments);
      }
      reply_parts_deinit(&parts);
      free(reply);
    }
    language_destroy(lang);
  }
  assert_true(call_count > 100);
}

TEST(a_deep_call_is_content) {
  language *lang = load(GEMMA);
  char *reply = format_string("`<|tool_call>`call:f{a:%100000s", "");
  memset(strchr(reply, ' '), '[', 100000);
  reply_parts parts = parse(lang, "", reply, &(uint64_t){3});
  assert_int_equal(parts.content.count, strlen("call:f{a:") + 100000);
  reply_parts_deinit(&parts);
  free(reply);
  language_destroy(lang);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(sorts_each_dialect_however_it_is_cut),
      cmocka_unit_test(a_damaged_reply_gives_whole_characters_and_valid_calls),
      cmocka_unit_test(a_deep_call_is_content),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
