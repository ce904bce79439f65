// Where recurrent states lie: in pages of the pool that holds global attention's keys and values.
// So states and keys share one memory by need, and no page is set aside for either.
//
// All of a sequence's recurrent states together are a run of 1 KiB *pieces*, which fill the pages
// of a page table of their own. A page is one unit in each of several layers' arrays:
//
//     pieces   0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12 ...
//              layer 0   layer 1   layer 0     layer 1
//              '--- pages[0] ---'  '---- pages[1] ----'
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "model/ops/formula.h"

enum { PIECE_FLOATS = 256, PIECE_BYTES = PIECE_FLOATS * sizeof(float) };

typedef struct {
  uint8_t *start;
  size_t layer_bytes;  // from one layer's array to the next
  uint32_t unit_bytes;
  uint32_t unit_pieces;
  uint32_t layers;
} piece_memory;

FORMULA float *piece_at(const piece_memory *memory, const int32_t *pages, uint32_t piece) {
  uint32_t unit = piece / memory->unit_pieces;
  return (float *)(memory->start + unit % memory->layers * memory->layer_bytes +
                   (size_t)pages[unit / memory->layers] * memory->unit_bytes) +
         piece % memory->unit_pieces * PIECE_FLOATS;
}
