// Chooses a token for each row of float32 logits, without sorting. Oldest GPU: sm_75.
//
// A block takes a row, and changes it in place by bias, penalties and mask. A token's "depth" is
// how far it lies below the best one, in nats after temperature and in fixed point. min_p, top_k
// and top_p each become a greatest depth; the last two are found by three rounds of a histogram
// over ten bits. The draw is an exponential race among the tokens left, on hashed noise. All sums
// that decide anything are integers or in fixed order, so a draw can be repeated.
//
// A sequence with drafts has a row after its latest token, and one after each draft. Each row is
// drawn as if the drafts before it were right, and the last block to finish finds how many were.
#include "common.cuh"

constexpr int THREADS = 1024;  // and bins in the histogram
constexpr int NOBODY = 0x7fffffff;
constexpr int REJECTED = -2;
constexpr float PER_NAT = 1 << 25;
constexpr u32 ABYSS = (1u << 30) - 1;  // 32 nats down: never drawn

struct Draw {  // as sample.py packs it
  int position, mask_start, mask_words, row, rows, lags, slot, top_k, penalized, biased;
  u32 key[2];
  float temperature, top_p, min_p, presence, frequency, repetition;
  int end_tokens[4];

  __device__ bool ends_at(int token) const {
    bool found = false;
    UNROLL for (const int end : end_tokens) found |= token == end;
    return found;
  }
};

template <class Visit>
__device__ inline void each_token(const float* logits, Visit visit) {
  constexpr int LANE = VOCAB % 4 ? 1 : 4;
  _Pragma("unroll 4") for (int first = threadIdx.x * LANE; first < VOCAB; first += THREADS * LANE) {
    const auto values = load<LANE>(logits + first);
    UNROLL for (int i = 0; i < LANE; ++i) visit(first + i, values[i]);
  }
}

struct Best {
  float score = -INF;
  int token = NOBODY;

  __device__ void offer(int other_token, float other_score) {
    if (other_score > score) score = other_score, token = other_token;
  }

  __device__ void agree() {  // ties go to the lowest token
    const float top = block_reduce<THREADS>(score, Max());
    token = block_reduce<THREADS>(score == top ? token : NOBODY, Min());
    score = top;
  }
};

// The least depth down to which the tokens' weights add up to `wanted`, or else `limit`.
template <class Depth, class Weigh>
__device__ inline u32 depth_holding(u32 wanted, u32 limit, const float* logits, Depth depth_of,
                                    Weigh weigh) {
  __shared__ u32 bins[THREADS], of_warp[THREADS / 32], still_wanted;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 prefix = 0;
  for (int shift = 20; shift >= 0; shift -= 10) {
    bins[threadIdx.x] = 0;
    __syncthreads();
    each_token(logits, [&](int, float logit) {
      const u32 depth = depth_of(logit);
      if (depth > limit || depth >> (shift + 10) != prefix) return;
      if (const u32 weight = weigh(depth)) atomicAdd(bins + (depth >> shift) % THREADS, weight);
    });
    __syncthreads();

    const u32 own = bins[threadIdx.x];
    u32 through = own;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const u32 earlier = __shfl_up_sync(~0u, through, step);
      if (lane >= step) through += earlier;
    }
    if (lane == 31) of_warp[warp] = through;
    __syncthreads();
    through += warp_reduce(lane < warp ? of_warp[lane] : 0u, Sum());

    const bool crosses = through - own < wanted && wanted <= through;
    if (crosses) still_wanted = wanted - (through - own);
    const int bin = block_reduce<THREADS>(crosses ? int(threadIdx.x) : NOBODY, Min());
    if (bin == NOBODY) return limit;
    prefix = prefix * THREADS + bin;
    wanted = still_wanted;
  }
  return prefix;
}

__device__ inline u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

__device__ inline int race(const Draw& draw, const float* logits, float top) {
  const float steepness = PER_NAT / draw.temperature;
  auto depth_of = [&](float logit) { return u32(fminf((top - logit) * steepness, ABYSS)); };
  auto chance = [](u32 depth) { return fast_exp2(depth * (-LOG2_E / PER_NAT)); };

  u32 limit = ABYSS - 1;
  if (draw.min_p > 0) limit = min(limit, u32(fminf(-logf(draw.min_p) * PER_NAT, ABYSS)));
  if (draw.top_k > 0)
    limit = depth_holding(draw.top_k, limit, logits, depth_of, [](u32) { return 1u; });
  if (draw.top_p < 1) {
    float mass = 0;
    each_token(logits, [&](int, float logit) {
      if (const u32 depth = depth_of(logit); depth <= limit) mass += chance(depth);
    });
    const float whole = 1u << 31, unit = whole / block_reduce<THREADS>(mass, Sum());
    limit = depth_holding(max(1u, u32(draw.top_p * whole)), limit, logits, depth_of,
                          [&](u32 depth) { return u32(chance(depth) * unit + 0.5f); });
  }

  const u32 inner = mix(draw.key[0] + mix(draw.position)), outer = mix(draw.key[1] + inner);
  Best winner;
  each_token(logits, [&](int token, float logit) {
    const u32 depth = depth_of(logit);
    if (depth > limit) return;
    const float uniform = fminf((mix(mix(token ^ inner) + outer) + 0.5f) * 0x1p-32f, 0.99999994f);
    winner.offer(token, __fdividef(chance(depth), -log1pf(-uniform)));
  });
  winner.agree();
  return winner.token;
}

// Keeps the drafts that equal the draws before them, and one draw more.
__device__ inline int accept(const Draw& draw, volatile int* drawn, int* run, int* seen) {
  int kept = 0;
  while (kept + 1 < draw.rows && drawn[kept] == run[kept + 1] && !draw.ends_at(drawn[kept])) ++kept;
  for (int row = 0; row < draw.rows; ++row) {
    if (row > kept) drawn[row] = REJECTED;
    else if (draw.penalized && drawn[row] >= 0) seen[drawn[row]] += 2;
  }
  run[0] = max(int(drawn[kept]), 0);
  return kept;
}

// `SamplerState` in sample.py describes the tensors. A row with NaN, +inf or nothing finite gets -1
// in `chosen`, and 0 in its run. If `chosen` is null, each draw becomes the draft after its row.
KERNEL(THREADS)
sample(int* chosen, int* runs, int* accepted, int* arrivals, float* all_logits, const Draw* draws,
       int* all_seen, const float* all_biases, const u32* masks) {
  await_previous_kernel();
  Draw draw = draws[blockIdx.x];
  if (draw.lags) draw.position += accepted[draw.slot];
  int* run = runs + draw.slot * RUN;
  float* logits = all_logits + i64(blockIdx.x) * VOCAB;
  int* seen = all_seen + i64(draw.slot) * VOCAB;
  const float* biases = all_biases + i64(draw.slot) * VOCAB;

  if (draw.penalized || draw.biased || draw.mask_words) {
    each_token(logits, [&](int token, float logit) {
      if (draw.biased) logit += biases[token];
      int times = draw.penalized ? seen[token] : 0;
      for (int i = 1; draw.penalized && i <= draw.row; ++i) times += 2 * (run[i] == token);
      if (times) {
        logit = logit > 0 ? logit / draw.repetition : logit * draw.repetition;
        if (times > 1) logit -= draw.presence + draw.frequency * (times / 2);
      }
      const u32 word = token / 32 < draw.mask_words ? masks[draw.mask_start + token / 32] : 0;
      logits[token] = !draw.mask_words || word >> token % 32 & 1 ? logit : -INF;
    });
    __syncthreads();
  }

  Best best;
  each_token(logits, [&](int token, float logit) {
    best.offer(token, logit == logit ? logit : INF);
  });
  best.agree();

  const bool sound = fabsf(best.score) < INF;
  const int token =
      !sound ? -1 : draw.temperature > 0 ? race(draw, logits, best.score) : best.token;
  if (!chosen) {
    if (threadIdx.x == 0) run[draw.row + 1] = max(token, 0);
    return;
  }
  if (threadIdx.x == 0) chosen[blockIdx.x] = token;
  if (draw.rows > 1 && !arrives_last(arrivals + draw.slot, draw.rows)) return;
  if (threadIdx.x) return;
  accepted[draw.slot] = accept(draw, chosen + blockIdx.x - draw.row, run, seen);
}
