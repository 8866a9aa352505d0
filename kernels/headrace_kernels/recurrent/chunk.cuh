// The chunked form of the gated delta rule (Yang, Kautz and Hatamizadeh, 2024).
//
// Within a chunk of tokens, let d_i be the decay from its start through token i, and D the lower
// triangle of d_i / d_j. Given the state S before the chunk, with a token in each row of Q, K, V:
//
//   T  = (I + diag(beta) (K K^T * D, below the diagonal))^-1 diag(beta)
//   P  = Q K^T * D
//   U  = T (V - diag(d) K S)
//   O  = diag(d) Q S + P U
//   S' = d_last S + K^T diag(d_last / d) U
//
// T and P do not depend on S, so delta_solve makes them for all chunks at once. That leaves only
// gemms for delta_scan, which must take a sequence's chunks in order.
#pragma once
#include "state.cuh"

constexpr int CHUNK = 32;  // a row of T for each lane of a warp

// One token's row of T and P, for one head. Its 144 bytes keep ldmatrix free of bank conflicts.
struct alignas(16) Factors {
  u16 solve[CHUNK], scores[CHUNK];
  float decay, unused[3];
};
