#include "text/chat/reply_formats.h"

#include "text/chat/marked_text.h"

// In each table, the first format whose signs are found applies.

static const reasoning_format reasoning_formats[] = {
    {
        // gpt-oss
        .signs = {"<|channel|>"},
        .open = MARK "<|channel|>analysis" MARK "<|message|>",
        .close = MARK "<|end|>" MARK "<|start|>assistant",
        .before_answer = MARK "<|channel|>final" MARK "<|message|>",
        .has_headers = true,
        .header_start = MARK "<|start|>",
        .header_end = MARK "<|message|>",
        .part_end = MARK "<|end|>",
    },
    {
        // Gemma 4
        .signs = {"<|channel>"},
        .open = MARK "<|channel>thought\n",
        .short_open = MARK "<|channel>",
        .close = MARK "<channel|>",
        .before_answer = "",
        .opens_after_text = true,
    },
    {
        // Qwen3 and later, Nemotron, GLM, MiniMax, Kimi and DeepSeek
        .signs = {"<think>"},
        .open = MARK "<think>",
        .close = MARK "</think>\n\n",
        .before_answer = "",
    },
};

#define JSON_OBJECT(key) \
  .is_json_object = true, .before_name = "{\"name\": \"", .after_name = "\", \"" key "\": "

#define JSON_LIST(marker)                                                                       \
  .signs = {marker}, JSON_OBJECT("arguments"), .open = MARK marker "[", .after_arguments = "}", \
  .between = ", ", .close = "]"

// GLM-4.5 and 4.6 end each element with a newline, and later ones with nothing.
#define GLM(line_end)                                                                  \
  .syntax = ARGUMENTS_TAGGED, .ends_reasoning = true, .open = MARK "<tool_call>",      \
  .before_name = "", .after_name = (line_end), .before_key = MARK "<arg_key>",         \
  .after_key = MARK "</arg_key>" line_end MARK "<arg_value>",                          \
  .after_value = MARK "</arg_value>" line_end, .after_arguments = MARK "</tool_call>", \
  .between = line_end MARK "<tool_call>", .close = ""

#define DSML MARK "｜DSML｜"
#define DSML_CALLS(list)                                                                        \
  .signs = {"｜DSML｜", list ">"}, .syntax = ARGUMENTS_TAGGED, .ends_reasoning = true,          \
  .open = "<" DSML list ">\n", .before_name = "<" DSML "invoke name=\"", .after_name = "\">\n", \
  .before_key = "<" DSML "parameter name=\"", .after_key = "\" string=\"true\">",               \
  .after_json_key = "\" string=\"false\">", .after_value = "</" DSML "parameter>\n",            \
  .after_arguments = "</" DSML "invoke>\n", .between = "", .close = "</" DSML list ">"

#define DEEPSEEK_CALLS \
  .open = MARK "<｜tool▁calls▁begin｜>", .between = "", .close = MARK "<｜tool▁calls▁end｜>"

static const tool_call_format tool_call_formats[] = {
    {
        // gpt-oss
        .signs = {"<|channel|>"},
        .open = MARK "<|channel|>commentary to=",
        .before_name = "functions.",
        .after_name = " " MARK "<|constrain|>json" MARK "<|message|>",
        .after_arguments = "",
        .close = "",
    },
    {
        // Gemma 4
        .signs = {"<|tool_call>"},
        .syntax = ARGUMENTS_GEMMA,
        .ends_reasoning = true,
        .open = MARK "<|tool_call>",
        .before_name = "call:",
        .after_name = "",
        .after_arguments = MARK "<tool_call|>",
        .between = MARK "<|tool_call>",
        .close = "",
    },
    {
        // Qwen3-Coder, Qwen3.5 and later, and Nemotron 3
        .signs = {"<parameter=", "<tool_call>"},
        .syntax = ARGUMENTS_TAGGED,
        .ends_reasoning = true,
        .open = MARK "<tool_call>\n",
        .other_open = "",
        .before_name = "<function=",
        .after_name = ">\n",
        .before_key = "<parameter=",
        .after_key = ">\n",
        .after_value = "\n</parameter>\n",
        .after_arguments = "</function>\n" MARK "</tool_call>",
        .between = "\n" MARK "<tool_call>\n",
        .close = "",
    },
    {.signs = {"<tool_call>{function-name}\n<arg_key>"}, GLM("\n")},
    {.signs = {"<tool_call>", "<arg_key>"}, GLM("")},
    {
        // MiniMax M2
        .signs = {"<minimax:tool_call>"},
        .syntax = ARGUMENTS_TAGGED,
        .ends_reasoning = true,
        .open = MARK "<minimax:tool_call>\n",
        .before_name = "<invoke name=\"",
        .after_name = "\">\n",
        .before_key = "<parameter name=\"",
        .after_key = "\">",
        .after_value = "</parameter>\n",
        .after_arguments = "</invoke>\n",
        .between = "",
        .close = MARK "</minimax:tool_call>",
    },
    {
        // Kimi K2
        .signs = {"<|tool_calls_section_begin|>"},
        .ids = CALL_IDS_NAME_AND_NUMBER,
        .ends_reasoning = true,
        .open = MARK "<|tool_calls_section_begin|>",
        .before_name = MARK "<|tool_call_begin|>functions.",
        .after_name = MARK "<|tool_call_argument_begin|>",
        .after_arguments = MARK "<|tool_call_end|>",
        .between = "",
        .close = MARK "<|tool_calls_section_end|>",
    },
    {DSML_CALLS("function_calls")},  // DeepSeek V3.2
    {DSML_CALLS("tool_calls")},      // DeepSeek V4
    {
        // DeepSeek V3 and R1
        .signs = {"<｜tool▁sep｜>", "```json"},
        DEEPSEEK_CALLS,
        .before_name = MARK "<｜tool▁call▁begin｜>function" MARK "<｜tool▁sep｜>",
        .after_name = "\n```json\n",
        .after_arguments = "\n```" MARK "<｜tool▁call▁end｜>",
        .other_between = "\n",
    },
    {
        // DeepSeek V3.1
        .signs = {"<｜tool▁sep｜>"},
        DEEPSEEK_CALLS,
        .before_name = MARK "<｜tool▁call▁begin｜>",
        .after_name = MARK "<｜tool▁sep｜>",
        .after_arguments = MARK "<｜tool▁call▁end｜>",
    },
    // Unsupported formats, which have no `open`. They are listed so that their templates do not
    // match a row further down.
    {.signs = {"<parameter="}},
    {.signs = {"<tool_calls>["}},  // Apriel
    {.signs = {"functools["}},     // FireFunction
    {.signs = {"<function="}},     // Functionary 3.1
    {.signs = {">>>all"}},         // Functionary 3.2
    {.signs = {"]<]minimax[>["}},  // MiniMax M3
    {.signs = {"[ARGS]"}},         // Mistral since Small 3.2
    {
        // Qwen2, Qwen3 and Granite 4
        .signs = {"<tool_call>"},
        JSON_OBJECT("arguments"),
        .open = MARK "<tool_call>\n",
        .after_arguments = "}\n" MARK "</tool_call>",
        .between = "\n" MARK "<tool_call>\n",
        .close = "",
    },
    {JSON_LIST("[TOOL_CALLS]"), .ids = CALL_IDS_NINE_CHARACTERS},  // Mistral Nemo
    {JSON_LIST("<|tool_call|>"), .other_open = "<tool_call>["},    // Granite 3
    {
        // Llama 3
        .signs = {"<|start_header_id|>"},
        JSON_OBJECT("parameters"),
        .is_bare = true,
        .open = "",
        .other_open = MARK "<|python_tag|>",
        .after_arguments = "}",
        .close = "",
    },
};

static bool has_signs(span template, const char *const signs[FORMAT_SIGNS]) {
  for (size_t i = 0; i < FORMAT_SIGNS; i++) {
    if (signs[i] && !span_find(template, signs[i])) return false;
  }
  return true;
}

// A copy of a format, with room after it for the text of its phrases.
static void *copy_format(const void *format, size_t size_bytes, const char *const *phrases,
                         size_t count) {
  size_t text_bytes = 0;
  for (size_t i = 0; i < count; i++) text_bytes += phrases[i] ? strlen(phrases[i]) + 1 : 0;
  return memcpy(allocate(size_bytes + text_bytes, 1), format, size_bytes);
}

static void spell_phrases(const tokenizer *vocabulary, const char **phrases, size_t count,
                          char *room) {
  for (size_t i = 0; i < count; i++) {
    if (!phrases[i]) continue;
    char *spelled = spell_phrase(vocabulary, phrases[i]);
    phrases[i] = room;
    room = stpcpy(room, spelled) + 1;
    free(spelled);
  }
}

reasoning_format *find_reasoning_format(span template, const tokenizer *vocabulary) {
  for (size_t i = 0; i < COUNT_OF(reasoning_formats); i++) {
    const reasoning_format *each = &reasoning_formats[i];
    if (!has_signs(template, each->signs)) continue;
    reasoning_format *copy = copy_format(each, sizeof *each, each->phrases, REASONING_PHRASES);
    spell_phrases(vocabulary, copy->phrases, REASONING_PHRASES, (char *)(copy + 1));
    return copy;
  }
  return NULL;
}

tool_call_format *find_tool_call_format(span template, const tokenizer *vocabulary) {
  for (size_t i = 0; i < COUNT_OF(tool_call_formats); i++) {
    const tool_call_format *each = &tool_call_formats[i];
    if (!has_signs(template, each->signs)) continue;
    if (!each->open) break;
    tool_call_format *copy = copy_format(each, sizeof *each, each->phrases, TOOL_CALL_PHRASES);
    spell_phrases(vocabulary, copy->phrases, TOOL_CALL_PHRASES, (char *)(copy + 1));
    return copy;
  }
  return NULL;
}
