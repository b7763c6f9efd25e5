// A statistic whose values do not fit in registers: `repeats` runs of `inner` values. They stream through float64 sums,
// about a shift that is one of them.
#pragma once
#include "centring.cuh"
#include "memory.cuh"

// Whether float64 has range and digits to spare for T.
constexpr bool ROOMY = !same<T, double> && !same<T, int>;

// Keeps a sum of squares that underflowed from passing for that of a constant.
__device__ inline void accumulate_span(double (&sums)[SUMS], double d, double g = 0) {
  accumulate(sums, d, g);
  if (same<T, double> && d != 0 && sums[DD] == 0) sums[DD] = 0x1p-1074;
}

struct Span {
  i64 offset, gap;  // of its first run in x; from one run to the next

  __device__ Span(const Launch& launch, i64 sample, i64 group) : gap(launch.groups * launch.inner) {
    offset = sample * launch.repeats * gap + group * launch.inner;
  }

  // The median of three values, which an outlier seldom is.
  __device__ T shift(const Launch& launch) const {
    if (launch.norm != LAYER) return T{};
    T seen[3];
#pragma unroll
    for (int k = 0; k < 3; ++k)
      seen[k] = launch.job.x[offset + (launch.repeats * (k + 1) >> 2) * gap + (launch.inner * (k + 1) >> 2)];
    const bool ab = widen(seen[0]) < widen(seen[1]), bc = widen(seen[1]) < widen(seen[2]);
    return ab == bc ? seen[1] : ab == (widen(seen[0]) < widen(seen[2])) ? seen[2] : seen[0];
  }

  // This lane's sums over one tile of `extent` vectors. Each run begins a new vector.
  __device__ void sum_tile(const Launch& launch, const Team& team, i64 tile, T shift, double (&sums)[SUMS]) const {
    const Job& job = launch.job;
    const i64 per_run = (launch.inner + V - 1) / V, first = tile * launch.extent + team.lane;
    const i64 run = launch.repeats > 1 ? first / per_run : 0;
    const int whole_runs = per_run > team.lanes ? 0 : team.lanes / int(per_run);
    const int rest = (team.lanes - whole_runs * per_run) * V;
    const i64 hop = whole_runs * gap + rest, wrap = gap - per_run * V;
    i64 position = (first - run * per_run) * V, at = offset + run * gap + position;
    const auto narrow_shift = widen(shift);
    const double wide_shift = narrow_shift;

    for (int left = min((tile + 1) * launch.extent, launch.repeats * per_run) - first; left > 0;) {
      Fetch xs[VECTORS], dys[VECTORS];
      Pack<Weight, V> ws[VECTORS];
#pragma unroll
      for (int k = 0; k < VECTORS; ++k) {
        const int n = left <= 0 ? 0 : ALIGNED ? V : min(launch.inner - position, i64(V));
        xs[k].start(job.x + at, n);
        if constexpr (GRADIENT) dys[k].start(job.other + at, n), ws[k] = load_affine(job.weight, position, n, one<Weight>());
        left -= team.lanes, position += rest, at += hop;
        if (position >= launch.inner) position -= per_run * V, at += wrap;
      }
#pragma unroll
      for (int k = 0; k < VECTORS; ++k) {
        if (xs[k].n <= 0) continue;
        const Pack<T, V> x = xs[k].finish(), dy = GRADIENT ? dys[k].finish() : x;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const bool real = ALIGNED || i < xs[k].n;
          const double d = double(real ? x[i] : narrow_shift) - wide_shift;
          accumulate_span(sums, d, GRADIENT && real ? double(dy[i]) * double(ws[k][i]) : 0);
        }
      }
    }
  }
};
