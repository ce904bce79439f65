// The memory of a pool of expressions, and the limits on a task.
#include "base/random.h"
#include "text/grammar/expr.h"

enum {
  WORK_LIMIT = 30 << 20,          // about a second
  WORK_BETWEEN_CHECKS = 1 << 14,  // under a millisecond
  DEPTH_LIMIT = 1000,
  MEMO_ENTRY_BYTES = 128,  // what jansson takes, beside the key
};

void pool_init(expr_pool *pool) {
  *pool = (expr_pool){.seed = secret_bits(), .memo = json_object()};
  ARRAY_PUSH(&pool->nodes, (expr_node){.liveness = LIVENESS_DEAD});
  ARRAY_PUSH(&pool->nodes, (expr_node){.liveness = LIVENESS_LIVE, .is_nullable = true});
  ARRAY_PUSH(&pool->edges, (expr_edge){0});
}

void pool_deinit(expr_pool *pool) {
  free(pool->nodes.items);
  free(pool->edges.items);
  free(pool->unique_lists.items);
  free(pool->table);
  free(pool->alternatives.items);
  json_decref(pool->memo);
}

void pool_begin(expr_pool *pool, grammar_cancel cancel, size_t byte_limit) {
  pool->cancel = cancel;
  pool->byte_limit = byte_limit;
  pool->work = pool->next_check = 0;
  pool->fault.code = STATUS_OK;
}

void pool_restart(expr_pool *pool) {
  grammar_cancel cancel = pool->cancel;
  size_t byte_limit = pool->byte_limit;
  pool_deinit(pool);
  pool_init(pool);
  pool_begin(pool, cancel, byte_limit);
}

size_t pool_bytes(const expr_pool *pool) {
  return pool->nodes.count * sizeof(expr_node) + pool->edges.count * sizeof(expr_edge) +
         pool->table_size * sizeof(expr) + pool->borrowed_bytes;
}

void pool_fail(expr_pool *pool, status fault) {
  if (pool_ok(pool) && fault.code != STATUS_OK) pool->fault = fault;
}

// Kept out of line, since a status would make every recursive frame large.
__attribute__((noinline)) static void check_limits(expr_pool *pool) {
  pool->next_check = pool->work + WORK_BETWEEN_CHECKS;
  if (!pool_ok(pool)) return;
  if (pool->cancel.is_cancelled && pool->cancel.is_cancelled(pool->cancel.context)) {
    pool->fault = failure(STATUS_CANCELLED, "cancelled");
  } else if (pool->depth > DEPTH_LIMIT) {
    pool->fault =
        failure(STATUS_INVALID_ARGUMENT, "it is too complex: it nests over %d levels", DEPTH_LIMIT);
  } else if (pool->work > WORK_LIMIT) {
    pool->fault =
        failure(STATUS_INVALID_ARGUMENT, "it is too complex: it takes over %d steps", WORK_LIMIT);
  } else if (pool_bytes(pool) > pool->byte_limit) {
    pool->fault = failure(STATUS_RESOURCE_EXHAUSTED, "it is too complex: it takes over %zu MiB",
                          pool->byte_limit >> 20);
  }
}

bool pool_spend(expr_pool *pool, size_t work) {
  pool->work += (int64_t)work;
  if (pool->work > pool->next_check) check_limits(pool);
  return pool_ok(pool);
}

bool pool_borrow(expr_pool *pool, size_t size_bytes) {
  pool->borrowed_bytes += size_bytes;
  return pool_spend(pool, size_bytes / sizeof(expr_node));
}

bool pool_enter(expr_pool *pool) {
  if (++pool->depth > DEPTH_LIMIT) check_limits(pool);
  if (pool_spend(pool, 1)) return true;
  pool_leave(pool);
  return false;
}

bool pool_recall(expr_pool *pool, span key, expr *out) {
  pool_spend(pool, 1 + key.size / 16);
  const json_t *found = json_object_getn(pool->memo, key.bytes, key.size);
  *out = (expr)json_integer_value(found);
  return found;
}

expr pool_remember(expr_pool *pool, span key, expr result) {
  if (pool_borrow(pool, key.size + MEMO_ENTRY_BYTES)) {
    json_object_setn_new_nocheck(pool->memo, key.bytes, key.size, json_integer(result));
  }
  return result;
}

void pool_forget(expr_pool *pool) {
  json_decref(pool->memo);
  pool->memo = json_object();
  pool->borrowed_bytes = 0;
}
