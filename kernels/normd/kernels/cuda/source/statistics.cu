// Settles each statistic that does not fit in registers, and writes what the op wants of it.
//
// Its first sums are the `tiles` partial sums of an earlier kernel, or if FUSED it takes them itself. In the rare case
// that they will not do, and where a statistic has only a few values (no tiles), it reads the values one by one.
#include "spans.cuh"

struct StreamedSpan {
  static constexpr double SLACK = ROOMY ? 1024 : 16;
  const Launch& launch;
  const Team& team;
  const i64 sample, group;
  const bool active;
  const Span span{launch, sample, group};
  const T shift = span.shift(launch);
  bool first = true;

  // Teams of one warp repeat their sweeps together, and a team that is done must get the same sums again.
  __device__ void sum(const Frame<double>& frame, double (&sums)[SUMS]) {
    first &= !frame.rescaled && !(frame.shift < widen(shift) || frame.shift > widen(shift));
    if (!active) return;
    if (!first || !launch.tiles) sum_values(frame, sums);
    else if constexpr (FUSED) span.sum_tile(launch, team, 0, shift, sums);
    else sum_partials(sums);
  }

  __device__ Peaks<double> peaks() const {
    Peaks<double> peaks;
    if (active) for_each_value([&](double x, double dy, double w) { peaks.see(x, dy, w); });
    return peaks;
  }

  // Zero is exact, and so is NaN or infinity where float64 cannot overflow.
  __device__ bool vouches_for(double sum, bool of_gradients) const {
    constexpr bool NARROW = !same<T, double> && !same<Weight, double>;
    return sum == 0 ? NARROW || !of_gradients : NARROW && !(sum <= 0x1p1000);
  }

 private:
  template <class Visit> __device__ void for_each_value(Visit visit) const {
    const Job& job = launch.job;
    const i64 whole_runs = team.lanes / launch.inner, rest = team.lanes % launch.inner;
    for (i64 run = team.lane / launch.inner, i = team.lane % launch.inner; run < launch.repeats;) {
      const i64 at = span.offset + run * span.gap + i;
      visit(widen(job.x[at]), GRADIENT ? widen(job.other[at]) : 0, GRADIENT && job.weight ? widen(job.weight[i]) : 1);
      run += whole_runs, i += rest;
      if (i >= launch.inner) i -= launch.inner, ++run;
    }
  }

  // A lane may have any number of values, so they are added in batches.
  __device__ void sum_values(const Frame<double>& frame, double (&sums)[SUMS]) const {
    double batch[SUMS] = {};
    int count = 0;
    auto flush = [&] {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += batch[i], batch[i] = 0;
    };
    for_each_value([&](double x, double dy, double w) {
      accumulate_span(batch, frame.deviation(x), frame.gradient(dy, w));
      if (++count % 512 == 0) flush();
    });
    flush();
  }

  // The partial sums of a statistic lie in one stretch, or in one for each repeat in a row of the folded matrix.
  __device__ void sum_partials(double (&sums)[SUMS]) const {
    const i64 per_sample = (launch.columns ? launch.columns : launch.groups) * launch.tiles;
    const unsigned length = (launch.columns ? launch.inner : 1) * launch.tiles;
    const i64 gap = launch.groups * length;
    const unsigned count = per_sample / gap * length;
    const double* partials = (const double*)launch.partials + (sample * per_sample + group * length) * SUMS;
#pragma unroll 4
    for (unsigned k = team.lane; k < count; k += team.lanes) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += partials[(k / length * gap + k % length) * SUMS + i];
    }
  }
};

KERNEL run(const __grid_constant__ Launch launch) {
  const Job& job = launch.job;
  Team team(launch);
  const i64 wanted = i64(blockIdx.x) * team.count() + team.index;
  const bool active = wanted < launch.samples * launch.groups;
  const i64 statistic = active ? wanted : 0, sample = statistic / launch.groups;
  StreamedSpan source{launch, team, sample, statistic - sample * launch.groups, active};
  const double values = launch.repeats * launch.inner;
  const Moments<double> m = settle<double>(source, team, widen(source.shift), launch.per_value, launch.norm == LAYER, active);
  if (!active || team.lane) return;

  if constexpr (MOMENTS) {
    report(job, statistic, m, variance(m, values, job.scalar));
    if (job.first) {  // of a channel
      const double mean = m.shift + m.low, taken = mean - m.shift;
      ((double*)job.first)[statistic] = ((m.shift - (mean - taken)) + (m.low - taken)) / m.scale;
      ((double*)job.second)[statistic] = sqrt(m.var) / m.scale;
    }
  } else {
    double rstd = given_rstd<double>(job, statistic);
    const Settled settled = conclude(m, launch.norm, job.scalar, values, rstd);
    report(job, statistic, m, rstd);
    if constexpr (GRADIENT) ((Settled*)launch.settled)[statistic] = settled;
    else ((Centre*)launch.settled)[statistic] = settled.centre;
  }
}
