// The layout of a step, as batch.py describes it.
//
// A row has a position in its sequence, which is negative for padding. It also has an offset into
// `blocks`, where that sequence's block table starts.
#pragma once

constexpr int TILE_ROWS = 64;

struct Counts {
  int decodes, prefills, tiles, shared_tokens, long_decodes;
};

struct Prefill {  // all the rows that one sequence has in this step
  int first_row, rows;
};

struct RowTile {  // up to TILE_ROWS of those
  int first_row, rows, prefill;
};
