// Walks a template's tree.
#include <stdio.h>

#include "text/jinja/builtins.h"
#include "text/jinja/jinja.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

// A loop's body, a macro and a captured block each have their own scope; an `if` does not.
typedef struct scope {
  workspace *work;
  collection variables;
  struct scope *outer;
} scope;

typedef struct macro {
  const node *definition;
  scope *closure;
} macro;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(scope *in, const node *expression);
static flow run_body(scope *in, const node *first, writer *out);

static scope *enter(scope *outer) {
  scope *inner = TAKE(outer->work, scope, 1);
  *inner = (scope){.work = outer->work, .outer = outer};
  return inner;
}

static value look_up(scope *in, value name) {
  for (const scope *each = in; each; each = each->outer) {
    const value *found = dict_find(in->work, &each->variables, name);
    if (found) return *found;
  }
  value function = find_function(in->work, *name.text);
  return is_given(function) ? function : (value){VALUE_UNDEFINED, .text = name.text};
}

static value evaluate_collection(scope *in, const node *item, value_kind kind) {
  value made = new_collection(in->work, kind);
  for (; item; item = item->next) {
    value first = evaluate(in, item);
    if (kind == VALUE_DICT) {
      item = item->next;
      dict_set(in->work, made.items, first, evaluate(in, item));
    } else {
      list_add(in->work, made.items, first);
    }
  }
  return made;
}

static value call_macro(const macro *callee, invocation *call) {
  scope *in = enter(callee->closure);
  size_t position = 0;
  for (const node *name = callee->definition->items; name; name = name->next) {
    char keyword[64] = "";
    snprintf(keyword, sizeof keyword, "%.*s", STRING_FORMAT(*name->constant.text));
    uint32_t used_before = call->used;
    value given = argument(call, position++, keyword);
    if (call->used == used_before && name->subject) given = evaluate(in, name->subject);
    dict_set(in->work, &in->variables, name->constant, given);
  }
  check_all_used(call, *callee->definition->constant.text);
  return evaluate(in, callee->definition->body);
}

// A call, a filter or a test. It is kept out of line, so that its argument arrays do not enlarge
// the stack frame of every recursive `evaluate`.
__attribute__((noinline)) static value invoke(scope *in, const node *self) {
  value values[ARGUMENT_LIMIT], keys[ARGUMENT_LIMIT];
  invocation call = {in->work, evaluate(in, self->subject), .arguments = {values, .keys = keys}};
  for (const node *item = self->items; item; item = item->next) {
    if (call.arguments.count == ARGUMENT_LIMIT) reject(in->work, "a call has too many arguments");
    keys[call.arguments.count] = item->keyword;
    values[call.arguments.count++] = evaluate(in, item);
  }
  if (self->kind == NODE_FILTER) return call_filter(*self->constant.text, &call);
  if (self->kind == NODE_TEST) return BOOLEAN(call_test(*self->constant.text, &call));
  value callee = call.subject;
  if (callee.kind == VALUE_MACRO) return call_macro(callee.macro, &call);
  if (callee.kind != VALUE_BUILTIN) reject_value(in->work, callee, "be called");
  call.subject = callee.builtin->subject;
  return call_builtin(callee.builtin->function, &call);
}

static value capture(scope *in, const node *body) {
  writer out = {0};
  run_body(enter(in), body, &out);
  return string_value(in->work, written(&out));
}

// The nodes that begin with their subject's value.
static value evaluate_on(scope *in, const node *self, value subject) {
  switch (self->kind) {
    case NODE_ATTRIBUTE:
      return get_attribute(in->work, subject, self->constant);
    case NODE_ITEM:
      return get_item(in->work, subject, evaluate(in, self->operand));
    case NODE_SLICE:
      return get_slice(in->work, subject,
                       evaluate_collection(in, self->items, VALUE_LIST).items->values);
    case NODE_NOT:
      return BOOLEAN(!is_true(subject));
    case NODE_AND:
    case NODE_OR:
      return is_true(subject) == (self->kind == NODE_OR) ? subject : evaluate(in, self->operand);
    default:
      return operate(in->work, self->operation, subject, evaluate(in, self->operand));
  }
}

static value evaluate_node(scope *in, const node *self) {
  switch (self->kind) {
    case NODE_CONSTANT:
      return self->constant;
    case NODE_NAME:
      return look_up(in, self->constant);
    case NODE_LIST:
      return evaluate_collection(in, self->items, VALUE_LIST);
    case NODE_TUPLE:
      return evaluate_collection(in, self->items, VALUE_TUPLE);
    case NODE_DICT:
      return evaluate_collection(in, self->items, VALUE_DICT);
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST:
      return invoke(in, self);
    case NODE_CHOICE:
      return evaluate(in, is_true(evaluate(in, self->condition)) ? self->subject : self->otherwise);
    case NODE_CAPTURE:
      return capture(in, self->body);
    default:
      return evaluate_on(in, self, evaluate(in, self->subject));
  }
}

static value evaluate(scope *in, const node *expression) {
  in->work->line = expression->line;
  descend(in->work);
  value result = evaluate_node(in, expression);
  ascend(in->work);
  return result;
}

static void assign(scope *in, const node *target, value given) {
  if (target->kind == NODE_NAME) {
    dict_set(in->work, &in->variables, target->constant, given);
  } else if (target->kind == NODE_ATTRIBUTE) {
    value holder = evaluate(in, target->subject);
    if (holder.kind != VALUE_NAMESPACE) reject_value(in->work, holder, "be assigned to");
    dict_set(in->work, holder.items, target->constant, given);
  } else {
    const collection *parts = items_of(in->work, given);
    const node *name = target->items;
    size_t used = 0;
    for (; name && used < parts->count; name = name->next) assign(in, name, parts->values[used++]);
    if (name || used < parts->count) reject(in->work, "the names and the values differ in number");
  }
}

static const collection *visited_items(scope *inner, const node *self) {
  const collection *all = items_of(inner->work, evaluate(inner->outer, self->subject));
  if (!self->condition) return all;
  collection *kept = TAKE(inner->work, collection, 1);
  for (size_t i = 0; i < all->count; i++) {
    assign(inner, self->operand, all->values[i]);
    if (is_true(evaluate(inner, self->condition))) list_add(inner->work, kept, all->values[i]);
  }
  return kept;
}

static flow run_loop(scope *in, const node *self, writer *out) {
  static const string name = {"loop", .size = sizeof "loop" - 1};
  scope *inner = enter(in);
  loop_state *loop = TAKE(in->work, loop_state, 1);
  loop->items = visited_items(inner, self);
  bool completed_a_round = false;
  for (size_t i = 0; i < loop->items->count; i++) {
    loop->index = i;
    inner->variables.count = 0;
    dict_set(in->work, &inner->variables, (value){VALUE_STRING, .text = &name},
             (value){VALUE_LOOP, .loop = loop});
    assign(inner, self->operand, loop->items->values[i]);
    flow next = run_body(inner, self->body, out);
    completed_a_round |= next == FLOW_ON;
    if (next == FLOW_BREAK) break;
  }
  return completed_a_round || !self->otherwise ? FLOW_ON
                                               : run_body(enter(in), self->otherwise, out);
}

static void define_macro(scope *in, const node *self) {
  macro *made = TAKE(in->work, macro, 1);
  *made = (macro){self, in};
  dict_set(in->work, &in->variables, self->constant, (value){VALUE_MACRO, .macro = made});
}

static flow run_statement(scope *in, const node *self, writer *out) {
  switch (self->kind) {
    case NODE_IF:
      return run_body(in, is_true(evaluate(in, self->condition)) ? self->body : self->otherwise,
                      out);
    case NODE_FOR:
      return run_loop(in, self, out);
    case NODE_BREAK:
      return FLOW_BREAK;
    case NODE_CONTINUE:
      return FLOW_CONTINUE;
    case NODE_SET:
      assign(in, self->operand, evaluate(in, self->subject));
      return FLOW_ON;
    case NODE_MACRO:
      define_macro(in, self);
      return FLOW_ON;
    default:
      write_value(in->work, out, evaluate(in, self->subject));
      return FLOW_ON;
  }
}

static flow run_body(scope *in, const node *first, writer *out) {
  descend(in->work);
  flow next = FLOW_ON;
  for (const node *each = first; each && next == FLOW_ON; each = each->next) {
    next = run_statement(in, each, out);
  }
  ascend(in->work);
  return next;
}

typedef struct {
  workspace work;
  const jinja_template *source;
  json_t *own, *foreign;
  rendered_text *out;
} render_task;

static void render(void *context) {
  render_task *task = context;
  workspace *work = &task->work;
  scope own = {work, .variables = *value_from_json(work, task->own, false).items};
  scope foreign = {work, *value_from_json(work, task->foreign, true).items, &own};
  string text = *capture(&foreign, task->source->body).text;
  *task->out = (rendered_text){duplicate(text.bytes, text.size), duplicate(text.foreign, text.size),
                               text.size};
}

void rendered_text_deinit(rendered_text *self) {
  free(self->bytes);
  free(self->foreign);
}

status jinja_render(const jinja_template *self, json_t *own, json_t *foreign, jinja_mode mode,
                    rendered_text *out) {
  render_task task = {.work.forgives = mode == JINJA_FORGIVING,
                      .source = self,
                      .own = own,
                      .foreign = foreign,
                      .out = out};
  status result = workspace_run(&task.work, render, &task);
  workspace_deinit(&task.work);
  return result;
}
