#include "text/tokenizer/scored_merges.h"

#include "text/span.h"

// Well above any published token's. The search is quadratic in a token's length.
enum { LONGEST_MERGED_BYTES = 2048 };

typedef struct {
  double score;
  json_int_t id, left_id;
  span text;
  size_t cut;
} merge;

static int compare_merges(const void *first, const void *second) {
  const merge *a = first, *b = second;
  if (a->score != b->score) return a->score > b->score ? -1 : 1;
  if (a->id != b->id) return a->id < b->id ? -1 : 1;
  return a->left_id < b->left_id ? -1 : 1;
}

json_t *merges_from_scores(json_t *tokens, const json_t *scores) {
  ARRAY(merge) found = {0};
  span text;
  json_t *number;
  json_object_keylen_foreach(tokens, text.bytes, text.size, number) {
    json_int_t id = json_integer_value(number);
    double score = json_number_value(json_array_get(scores, id));
    for (size_t cut = 1; cut < text.size && text.size <= LONGEST_MERGED_BYTES; cut++) {
      const json_t *left = json_object_getn(tokens, text.bytes, cut);
      if (!left || !json_object_getn(tokens, text.bytes + cut, text.size - cut)) continue;
      ARRAY_PUSH(&found, (merge){score, id, json_integer_value(left), text, cut});
    }
  }
  if (found.count) qsort(found.items, found.count, sizeof(merge), compare_merges);
  json_t *merges = json_array();
  for (size_t i = 0; i < found.count; i++) {
    const merge *next = &found.items[i];
    json_array_append_new(
        merges, json_pack("[s% s%]", next->text.bytes, next->cut, next->text.bytes + next->cut,
                          next->text.size - next->cut));
  }
  free(found.items);
  return merges;
}
