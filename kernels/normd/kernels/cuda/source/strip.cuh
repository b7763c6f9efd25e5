// The part of a row that one thread holds in registers: VECTORS vectors.
//
// A row is cut into `tiles` tiles of `extent` values, one for each block of a cluster, or for unrelated blocks if its
// statistics are GIVEN. Within a tile each warp has a contiguous strip.
#pragma once
#include "centring.cuh"
#include "memory.cuh"

struct Strip {
  i64 start;           // the position of the first vector in its row
  int stride, values;  // from one vector to the next; from the first to the end of the tile
  unsigned block, blocks;  // among those that have this tile of other rows

  __device__ Strip(const Launch& launch, const Team& team) {
    const unsigned tiles = GIVEN ? launch.tiles : CLUSTER;
    block = blockIdx.x / tiles, blocks = gridDim.x / tiles;
    const i64 tile = (blockIdx.x % tiles) * launch.extent;
    const int within = ((team.lane & ~31) * VECTORS + (team.lane & 31)) * V;
    start = tile + within, stride = team.pitch * V;
    values = int(min(launch.extent, launch.inner - tile)) - within;
  }

  __device__ i64 position(int k) const { return start + k * stride; }
  __device__ int count(int k) const { return values - k * stride; }

  // Whether no lane of this warp has a k-th vector, so that all can skip it.
  __device__ bool is_past_the_end(int k) const { return !ALIGNED && LANES > 32 && count(k) + int(threadIdx.x % 32) * V <= 0; }
};

// A strip of one row of x, and of dy or the residual. It is a `Source` for `settle`.
struct HeldRow {
  static constexpr Acc SLACK = 1;
  Pack<T, V> x[VECTORS], other[VECTORS];
  Strip strip;
  const Weight* weight;

  __device__ HeldRow(const Job& job, const Strip& whole, i64 offset, bool active) : strip(whole), weight(job.weight) {
    if (!active) strip.values = 0;
    Fetch xs[VECTORS], others[VECTORS];
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      xs[k].start(job.x + offset + strip.position(k), strip.count(k));
      if constexpr (GRADIENT || RESIDUAL) others[k].start(job.other + offset + strip.position(k), strip.count(k));
    }
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      x[k] = xs[k].finish();
      if constexpr (GRADIENT || RESIDUAL) other[k] = others[k].finish();
    }
  }

  __device__ Pack<Weight, V> weights(int k) const {
    return load_affine(weight, strip.position(k), strip.count(k), one<Weight>());
  }

  __device__ void hide(int k) {
    x[k].hide();
    if constexpr (GRADIENT) other[k].hide();
  }

  // Each vector has sums of its own first, which keeps the chains of roundings short.
  __device__ void sum(const Frame<Acc>& frame, Acc (&sums)[SUMS]) {
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      hide(k);
      if (strip.count(k) <= 0) continue;
      Pack<Weight, V> w;
      if constexpr (GRADIENT) w = weights(k);
      Acc part[SUMS] = {};
      auto add_first = [&](int n, const Frame<Acc>& frame) {
#pragma unroll
        for (int i = 0; i < V; ++i)
          accumulate(part, i < n ? frame.deviation(x[k][i]) : 0, GRADIENT && i < n ? frame.gradient(other[k][i], w[i]) : 0);
      };
      // The usual case has code of its own, without masks or scales. It gives the same bits.
      if ((ALIGNED || strip.count(k) >= V) && !(GRADIENT && frame.rescaled)) add_first(V, GRADIENT ? Frame<Acc>{frame.shift} : frame);
      else add_first(ALIGNED ? V : strip.count(k), frame);
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += part[i];
    }
  }

  __device__ Peaks<Acc> peaks() {
    Peaks<Acc> peaks;
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      hide(k);
      if (strip.count(k) <= 0) continue;
      Pack<Weight, V> w;
      if constexpr (GRADIENT) w = weights(k);
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (ALIGNED || i < strip.count(k)) peaks.see(x[k][i], GRADIENT ? other[k][i] : 0, GRADIENT ? w[i] : 0);
    }
    return peaks;
  }

  __device__ bool vouches_for(Acc, bool) const { return false; }
};

// Asks the L2 cache for a strip that a later turn of the loop loads.
__device__ inline void prefetch_row(const Job& job, const Strip& strip, i64 offset) {
#pragma unroll
  for (int k = 0; k < VECTORS; ++k) {
    if (strip.count(k) <= 0) continue;
    prefetch(job.x + offset + strip.position(k));
    if constexpr (GRADIENT || RESIDUAL) prefetch(job.other + offset + strip.position(k));
  }
}
