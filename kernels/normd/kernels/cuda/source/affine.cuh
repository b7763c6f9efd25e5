// The weights and biases of a thread's strip.
#pragma once
#include "strip.cuh"

// One weight for each position in the row. If EARLY they are loaded once, with the first row's values.
struct ElementwiseAffine {
  Pack<Weight, V> w[VECTORS];
  Pack<Bias, V> b[VECTORS];

  __device__ void load(const Job& job, const Strip& strip, int k) {
    w[k] = load_affine(job.weight, strip.position(k), strip.count(k), one<Weight>());
    b[k] = load_affine(job.bias, strip.position(k), strip.count(k), Bias{});
  }

  __device__ ElementwiseAffine(const Launch&, const Job& job, const Strip& strip) {
#pragma unroll
    for (int k = 0; k < (EARLY ? VECTORS : 0); ++k) load(job, strip, k);
  }

  __device__ void begin_row(i64) {}

  __device__ void apply(const Job& job, const Strip& strip, int k, Acc (&values)[V]) {
    if constexpr (EARLY) w[k].hide(), b[k].hide();
    else load(job, strip, k);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = fma(values[i], Acc(w[k][i]), Acc(b[k][i]));
  }
};

// One weight for each run of positions: a channel's, or one that is broadcast. It walks along the strip, so that only a
// row's first vector needs a division.
struct IndexedAffine {
  i64 start, inner, groups, run, period;
  i64 left, step_rest;  // values to the end of the present run; what is left of a stride after whole runs
  unsigned index, step_runs;

  __device__ IndexedAffine(const Launch& launch, const Job&, const Strip& strip)
      : start(strip.start), inner(launch.inner), groups(launch.groups), run(launch.run), period(launch.period) {
    const unsigned runs = run > STRIDE ? 0 : unsigned(STRIDE) / unsigned(run);
    step_runs = runs < period ? runs : runs % unsigned(period), step_rest = STRIDE - runs * run;
  }

  __device__ void begin_row(i64 row) {
    const i64 position = row % groups * inner + start, runs = position / run;
    left = run - (position - runs * run), index = runs < period ? runs : runs % period;
  }

  __device__ void apply(const Job& job, const Strip&, int, Acc (&values)[V]) {
    Acc w = 1, b = 0;
    auto look_up = [&](unsigned at) {
      if (job.weight) w = widen(job.weight[at]);
      if (job.bias) b = widen(job.bias[at]);
    };
    look_up(index);
    if (left >= V) {
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = fma(values[i], w, b);
    } else {
      unsigned at = index;
      int end = left;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (i == end) at = at + 1 < period ? at + 1 : 0, end += min(run, i64(V)), look_up(at);
        values[i] = fma(values[i], w, b);
      }
    }
    index += step_runs, left -= step_rest;
    if (left <= 0) left += run, ++index;
    if (index >= period) index -= period;
  }
};

template <bool> struct AffineFor : ElementwiseAffine { using ElementwiseAffine::ElementwiseAffine; };
template <> struct AffineFor<true> : IndexedAffine { using IndexedAffine::IndexedAffine; };
using Affine = AffineFor<INDEXED>;
