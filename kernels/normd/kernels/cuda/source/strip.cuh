// The part of a row that one thread holds in registers: VECTORS vectors.
//
// A row is cut into `tiles` tiles of `extent` values, one for each block of a cluster, or for unrelated blocks if its
// statistics are GIVEN. Within a tile each warp has a contiguous strip.
#pragma once
#include "centring.cuh"
#include "trays.cuh"

struct Strip {
  i64 start;               // the position of the first vector in its row
  int values;              // from there to the end of the tile
  unsigned block, blocks;  // among those that have this tile of other rows

  __device__ Strip(const Launch& launch, const Team& team) {
    const unsigned tiles = GIVEN ? launch.tiles : CLUSTER;
    blocks = gridDim.x / tiles;
    // A last pass runs backwards, since what the first read last is still in the L2 cache. And it takes one tile of all
    // rows before the next, so that they find its weights there.
    const unsigned backwards = gridDim.x - 1 - blockIdx.x;
    block = GIVEN ? backwards % blocks : blockIdx.x / tiles;
    const i64 tile = (GIVEN ? backwards / blocks : blockIdx.x % tiles) * launch.extent;
    const int within = ((team.lane & ~31) * VECTORS + (team.lane & 31)) * V;
    start = tile + within;
    values = int(min(launch.extent, launch.inner - tile)) - within;
  }

  __device__ i64 position(int k) const { return start + k * STRIDE; }
  __device__ int count(int k) const { return values - k * STRIDE; }

  // The stretch of the warp in which this thread has `row`, if the rows end at `rows`.
  __device__ Stretch stretch(const Launch& launch, i64 row, i64 rows) const {
    const int lane = threadIdx.x % 32;
    if constexpr (LANES >= 32) return {lane * V, row < rows ? min(values + lane * V, 32 * VECTORS * V) : 0};
    const int earlier = lane / LANES, width = launch.inner;
    return {earlier * width + int(start), int(max(min(rows - row + earlier, i64(32 / LANES)), 0ll)) * width};
  }
};

// A strip of one row of x, and of dy or the residual. It is a `Source` for `settle`.
struct HeldRow {
  static constexpr Acc SLACK = 1;
  Pack<T, V> x[VECTORS], other[VECTORS];
  Strip strip;
  const Weight* weight;

  // If STAGED, `order_row` must have been called for it.
  __device__ HeldRow(const Job& job, const Strip& whole, i64 offset, Stretch stretch, bool active)
      : strip(whole), weight(job.weight) {
    if (!active) strip.values = 0;
    if constexpr (STAGED) take(job, offset + strip.start, stretch);
    else fetch(job, offset);
  }

  __device__ void take(const Job& job, i64 first, Stretch stretch) {
    const Tray<const T> xs(0, job.x + first, stretch), others(1, job.other + first, stretch);
    await_copies();
    __syncwarp();
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      x[k] = xs.take(k);
      if constexpr (GRADIENT || RESIDUAL) other[k] = others.take(k);
    }
    __syncwarp();
  }

  __device__ void fetch(const Job& job, i64 offset) {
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

// Sends for a row that a later turn of the loop takes: into the trays if STAGED, or else into the L2 cache.
__device__ inline void order_row(const Launch& launch, const Job& job, const Strip& strip, i64 row, i64 rows) {
  const i64 offset = row * launch.inner;
  if constexpr (STAGED) {
    const Stretch stretch = strip.stretch(launch, row, rows);
    Tray<const T>(0, job.x + offset + strip.start, stretch).order();
    if constexpr (GRADIENT || RESIDUAL) Tray<const T>(1, job.other + offset + strip.start, stretch).order();
  } else if (PREFETCH && row < rows) {
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      if (strip.count(k) <= 0) continue;
      prefetch(job.x + offset + strip.position(k));
      if constexpr (GRADIENT || RESIDUAL) prefetch(job.other + offset + strip.position(k));
    }
  }
}
