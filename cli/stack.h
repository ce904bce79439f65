// A model served in this process:  sessions -> text front -> engine -> runner -> device.
//
// It loads in two halves, `stack_open` and `stack_start`, so that a command can tokenize its prompt
// before the KV memory is sized. The device's context, the tokenizer and the fingerprint are each
// made on a thread of their own, and waited for only where they are needed.
#pragma once

#include "base/named_file.h"
#include "cli/settings.h"
#include "model/run/runner.h"
#include "rpc/inference.h"
#include "session/sessions.h"
#include "text/tokenizer/tokenizer.h"

typedef struct stack stack;

typedef struct {
  bool tokenizer;          // load it, if the checkpoint has one
  bool fingerprint;        // compute it, which reads every byte of the checkpoint
  session_keeper *keeper;  // a server's, and calls are then logged; NULL: the stack makes its own
  bool times_collectives;  // if there are several ranks
} stack_options;

// Opens the model. `asked` must outlive the stack, and `out` needs destroying even after a failure.
MUST_USE status stack_open(const settings *asked, stack_options options, stack **out);

// Between the halves: turns a session's first text into tokens.
MUST_USE status stack_encode(stack *self, byte_string text, token_array *tokens);

// Between the halves: makes room for only one sequence, of `prompt_tokens` and at most `max_tokens`
// more (INT_MAX: the rest of the context).
MUST_USE status stack_fit_one_sequence(stack *self, size_t prompt_tokens, int max_tokens);

// Loads the weights and starts the services on `owner`. `out` is the top one.
MUST_USE status stack_start(stack *self, loop *owner, service **out);

// Once every call has ended, and before the loop. Accepts NULL.
void stack_destroy(stack *self);

typedef struct {
  served_model served;
  const char *device;
  bool has_tokenizer;
  const named_files *text_files;
  service *engine;
  double load_seconds;
  collective_time collectives;
} stack_facts;

// Of a stack that has started.
const stack_facts *stack_get_facts(const stack *self);

// Fails once any of the model's ranks has failed, and names that rank. Every step then fails too.
MUST_USE status stack_check_ranks(stack *self);
