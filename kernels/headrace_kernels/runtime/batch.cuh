// The layout of a step, as batch.py describes it.
//
// A row has a position in its sequence, which is negative for padding. It also has an offset into
// `blocks`, where that sequence's block table starts.
#pragma once
#include "common.cuh"

constexpr int TILE_ROWS = 64, MAX_PREFIXES = 16;

struct Counts {
  int decodes, runs, prefills, tiles, prefixes, long_decodes;
};

struct Span {  // all the rows that one sequence has in this step
  int first_row, rows;
};

struct RowTile {  // up to TILE_ROWS of those
  int first_row, rows, prefill;
};

// The prefixes that decodes share. Two arrays follow: how many tokens each of the step's rows
// shares, and the rows that are members of each prefix.
struct Prefixes {
  struct {
    int first, members;
  } each[MAX_PREFIXES];

  __device__ const int* tokens() const { return reinterpret_cast<const int*>(this + 1); }
  __device__ const int* members(int rows) const { return tokens() + rows; }
};
