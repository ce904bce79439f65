// Writes grammars for chats and reads their replies, for formats_test.py. The arguments are the
// texts of a tokenizer.json and of a template. Each line in and out is JSON.
//
// A line has "tools", and optionally "constraint" and "must_call". Without "reply", the answer is
// their grammar. With it, a list of pieces that are text or a marked control token, the answer is
// the reply's blocks: [type, tool, text, is incomplete].
#include "tests/schema/lines.h"
#include "text/chat/marked_text.h"
#include "text/chat/reply_parser.h"
#include "text/chat/reply_rules.h"
#include "text/chat/tool_signature.h"
#include "text/files.h"
#include "text/language.h"
#include "text/tokenizer/json_fields.h"

static json_t *blocks_of(const reply_events *events) {
  json_t *blocks = json_array(), *block = NULL;
  for (size_t i = 0; i < events->list.count; i++) {
    const block_event *event = &events->list.items[i];
    span text = event_text(events, event);
    if (event->type == EVENT_START) {
      block = json_pack("[i s% s]", event->block, text.bytes, text.size, "");
      json_array_append_new(blocks, block);
    } else if (event->type == EVENT_DELTA) {  // the parser has merged a block's deltas into one
      json_array_set_new(block, 2, json_stringn(text.bytes, text.size));
    } else {
      json_array_append_new(block, json_boolean(event->incomplete));
    }
  }
  return blocks;
}

static json_t *parse(const chat_style *style, const reply_rules *rules, const json_t *pieces) {
  size_t count = json_array_size(rules->tools);
  reply_tool *tools = NEW_ARRAY(reply_tool, count);
  for (size_t i = 0; i < count; i++) {
    const json_t *function = json_object_get(json_array_get(rules->tools, i), "function");
    char *signature = function_signature(style, json_object_get(function, "parameters"));
    tools[i] = (reply_tool){text_field(function, "name"), span_of_text(signature)};
  }
  reply_options options = {
      .tools = tools, .tool_count = count, .constrained = true, .verbatim_text = rules->constraint};
  reply_events events = {0};
  reply_parser *parser = reply_parser_create(style, &options, &events);
  for (size_t i = 0; i < json_array_size(pieces); i++) {
    span piece = span_of_json(json_array_get(pieces, i));
    if (*piece.bytes == *MARK) {
      reply_parser_control(parser, span_slice(piece, 1, piece.size), true);
    } else {
      reply_parser_text(parser, piece);
    }
  }
  reply_parser_finish(parser, false);
  json_t *blocks = blocks_of(&events);
  reply_parser_destroy(parser);
  reply_events_deinit(&events);
  for (size_t i = 0; i < count; i++) free((char *)tools[i].signature.bytes);
  free(tools);
  return blocks;
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  named_file files[] = {{TOKENIZER_FILE, argv[1], strlen(argv[1])},
                        {SPECIAL_TOKENS_FILE, "{}", 2},
                        {CHAT_TEMPLATE_FILE, argv[2], strlen(argv[2])}};
  language *lang;
  named_files given = {files, COUNT_OF(files), COUNT_OF(files)};
  if (language_load(&given, &lang).code != STATUS_OK) return 1;
  for (json_t *task; (task = read_line()); json_decref(task)) {
    reply_rules rules = {json_object_get(task, "constraint"), json_object_get(task, "tools"),
                         .must_call = flag_field(task, "must_call", false)};
    char *grammar = reply_grammar(lang->chat, &rules, &(token_array){0});
    const json_t *reply = json_object_get(task, "reply");
    write_line(reply ? parse(lang->chat, &rules, reply) : json_loads(grammar, 0, NULL));
    free(grammar);
  }
  language_destroy(lang);
  return 0;
}
