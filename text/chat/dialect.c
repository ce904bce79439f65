#include "text/chat/dialect.h"

#include "text/chat/call_readers.h"
#include "text/chat/marked_text.h"

static const reasoning_dialect reasoning_dialects[] = {
    {
        // gpt-oss
        .sign = "<|channel|>",
        .turns = {{PART_HEADER, "<|message|>", PART_CONTENT},
                  {PART_REASONING, "<|end|>", PART_HEADER},
                  {PART_CONTENT, "<|end|>", PART_HEADER}},
        .open = MARK "<|channel|>analysis" MARK "<|message|>",
        .close = MARK "<|end|>" MARK "<|start|>assistant",
        .before_answer = MARK "<|channel|>final" MARK "<|message|>",
        .has_headers = true,
    },
    {
        // Gemma 4
        .sign = "<|channel>",
        .turns = {{PART_CONTENT, "<|channel>", PART_LABEL},
                  {PART_LABEL, "thought\n", PART_REASONING},
                  {PART_LABEL, "<channel|>", PART_CONTENT},
                  {PART_REASONING, "<channel|>", PART_CONTENT}},
        .open = MARK "<|channel>thought\n",
        .close = MARK "<channel|>",
        .before_answer = "",
    },
    {
        // Qwen3
        .sign = "<think>",
        .turns = {{PART_CONTENT, "<think>", PART_REASONING},
                  {PART_REASONING, "</think>", PART_CONTENT}},
        .open = MARK "<think>",
        .close = MARK "</think>\n\n",
        .before_answer = "",
    },
};

#define JSON_CALLS(key)                                    \
  .read = read_json_calls, .before_name = "{\"name\": \"", \
  .after_name = "\", \"" key "\": ", .schema_style = "json"
#define JSON_LIST(marker)                                                                         \
  .turns = {{PART_CONTENT, marker, PART_CALL}}, JSON_CALLS("arguments"), .open = MARK marker "[", \
  .after_arguments = "}", .between = ", ", .close = "]"

// The first whose sign is found applies.
static const call_dialect call_dialects[] = {
    {
        // gpt-oss
        .sign = "<|channel|>",
        .turns = {{PART_CALL, "<|call|>", PART_HEADER}, {PART_CALL, "<|end|>", PART_HEADER}},
        .read = read_harmony_call,
        .open = MARK "<|channel|>commentary to=",
        .before_name = "functions.",
        .after_name = " " MARK "<|constrain|>json" MARK "<|message|>",
        .after_arguments = "",
        .close = "",
        .schema_style = "json",
    },
    {
        // Gemma 4
        .sign = "<|tool_call>",
        .turns = {{PART_CONTENT, "<|tool_call>", PART_CALL},
                  {PART_CALL, "<tool_call|>", PART_CONTENT}},
        .read = read_gemma_call,
        .open = MARK "<|tool_call>",
        .before_name = "call:",
        .after_name = "",
        .after_arguments = MARK "<tool_call|>",
        .between = MARK "<|tool_call>",
        .close = "",
        .schema_style = "gemma",
    },
    {.sign = "<parameter="},  // Qwen3-Coder, whose other markers are Qwen3's
    {.sign = "[ARGS]"},       // later Mistral models, likewise
    {
        // Qwen2, Qwen3 and Granite 4
        .sign = "<tool_call>",
        .turns = {{PART_CONTENT, "<tool_call>", PART_CALL},
                  {PART_CALL, "</tool_call>", PART_CONTENT}},
        JSON_CALLS("arguments"),
        .open = MARK "<tool_call>\n",
        .after_arguments = "}\n" MARK "</tool_call>",
        .between = "\n" MARK "<tool_call>\n",
        .close = "",
    },
    {.sign = "[TOOL_CALLS]", JSON_LIST("[TOOL_CALLS]")},    // Mistral
    {.sign = "<|tool_call|>", JSON_LIST("<|tool_call|>")},  // Granite 3
    {
        // Llama 3
        .sign = "<|start_header_id|>",
        .turns = {{PART_CONTENT, "<|python_tag|>", PART_CALL}},
        JSON_CALLS("parameters"),
        .open = "",
        .after_arguments = "}",
        .close = "",
        .is_bare = true,
    },
};

const reasoning_dialect *find_reasoning_dialect(span template) {
  for (size_t i = 0; i < COUNT_OF(reasoning_dialects); i++) {
    if (span_find(template, reasoning_dialects[i].sign)) return &reasoning_dialects[i];
  }
  return NULL;
}

const call_dialect *find_call_dialect(span template) {
  for (const call_dialect *each = call_dialects; each < call_dialects + COUNT_OF(call_dialects);
       each++) {
    if (span_find(template, each->sign)) return each->read ? each : NULL;
  }
  return NULL;
}
