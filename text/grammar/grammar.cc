#include <xgrammar/xgrammar.h>

#include <cstring>
#include <stdexcept>

extern "C" {
#include "text/grammar/grammar.h"
}

struct grammar_compiler {
  xgrammar::GrammarCompiler compiler;
  int token_count;
};

struct grammar_matcher {
  xgrammar::GrammarMatcher matcher;
  int64_t mask_words;
};

namespace {

constexpr int COMPILER_THREADS = 4;
constexpr int64_t CACHE_BYTES = 256 << 20;

// No exception may reach C.
template <typename Task>
status guarded(Task task) {
  try {
    task();
    return ok();
  } catch (const std::exception &error) {
    const char *text = error.what(), *place = std::strstr(text, ".cc:");
    const char *words = place ? std::strstr(place, ": ") : nullptr;  // after the time and the line
    return failure(STATUS_INVALID_ARGUMENT, "the grammar: %s", words ? words + 2 : text);
  }
}

}  // namespace

status grammar_compiler_create(const span *tokens, int token_count, const int32_t *end_tokens,
                               int end_token_count, grammar_compiler **out) {
  return guarded([&] {
    std::vector<std::string> texts;
    for (int id = 0; id < token_count; id++) texts.emplace_back(tokens[id].bytes, tokens[id].size);
    xgrammar::TokenizerInfo vocabulary(texts, xgrammar::VocabType::RAW, token_count,
                                       std::vector(end_tokens, end_tokens + end_token_count));
    *out = new grammar_compiler{{vocabulary, COMPILER_THREADS, true, CACHE_BYTES}, token_count};
  });
}

void grammar_compiler_destroy(grammar_compiler *self) {
  delete self;
}

status grammar_matcher_create(grammar_compiler *compiler, span grammar, grammar_matcher **out) {
  return guarded([&] {
    xgrammar::GrammarMatcher matcher(
        compiler->compiler.CompileStructuralTag(std::string(grammar.bytes, grammar.size)));
    *out = new grammar_matcher{matcher, xgrammar::GetBitmaskSize(compiler->token_count)};
  });
}

void grammar_matcher_destroy(grammar_matcher *self) {
  delete self;
}

status grammar_accept(grammar_matcher *self, int32_t token) {
  return guarded([&] {
    if (!self->matcher.AcceptToken(token) || self->matcher.IsTerminated()) {
      throw std::invalid_argument("the reply cannot go on with token " + std::to_string(token));
    }
  });
}

status grammar_fill_mask(grammar_matcher *self, uint32_t *mask) {
  return guarded([&] {
    DLTensor tensor{mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &self->mask_words, nullptr,
                    0};
    self->matcher.FillNextTokenBitmask(&tensor);
  });
}

status grammar_compile(grammar_compiler *compiler, span grammar, grammar_cancel cancel,
                       grammar_matcher **out) {
  if (cancel.is_cancelled && cancel.is_cancelled(cancel.context)) {
    return failure(STATUS_CANCELLED, "cancelled");
  }
  return grammar_matcher_create(compiler, grammar, out);
}

void grammar_rollback(grammar_matcher *self, size_t count) {
  self->matcher.Rollback(static_cast<int>(count));
}
