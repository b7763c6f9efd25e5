// Normalizes rows, or takes their MOMENTS, reading each value once: a team keeps its row in registers.
//
// With GIVEN statistics it is the last pass over rows too long for that, and over the planes of a batch norm. With
// both GIVEN and RESIDUAL it only adds.
#include "affine.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  const Job& job = BATCHED ? Job(launch.table[blockIdx.y]) : launch.job;
  Team team(launch);
  const Strip strip(launch, team);
  Affine affine(launch, job, strip);
  const i64 rows = job.units * launch.groups, step = i64(strip.blocks) * team.count();
  const Acc width = launch.inner, per_value = launch.per_value;

  if constexpr (STAGED) order_row(launch, job, strip, i64(strip.block) * team.count() + team.index, rows);
  for (i64 first = i64(strip.block) * team.count(); first < rows; first += step) {
    const i64 row = first + team.index, offset = row * launch.inner;
    const bool active = row < rows, leader = active && strip.start == 0;
    const Stretch stretch = strip.stretch(launch, row, rows);
    HeldRow held(job, strip, offset, stretch, active);
    order_row(launch, job, strip, row + step, rows);

    if constexpr (RESIDUAL) {
      Writer totals((Y*)job.first + offset + strip.start, stretch);
#pragma unroll
      for (int k = 0; k < VECTORS; ++k) {
        Acc sums[V];
#pragma unroll
        for (int i = 0; i < V; ++i) sums[i] = held.x[k][i] + held.other[k][i];
        held.x[k] = Pack<T, V>::rounded(sums);
        totals.write(k, Pack<Y, V>::rounded(sums), held.strip.count(k));
      }
      totals.finish();
      if constexpr (GIVEN) continue;
    }

    Centre centre;
    if constexpr (GIVEN) {
      centre = ((const Centre*)launch.settled)[row % (launch.samples * launch.groups)];
    } else {
      const Moments<Acc> moments = settle(held, team, Acc(0), per_value, launch.norm == LAYER, active);
      if constexpr (MOMENTS) {
        if (leader) report(job, row, moments, variance(moments, width, Acc(job.scalar)));
        continue;
      }
      Acc rstd = 0;
      centre = conclude(moments, launch.norm, job.scalar, width, rstd).centre;
      if (leader) report(job, row, moments, rstd);
    }

    affine.begin_row(row);
    Writer writer(job.y + offset + strip.start, stretch);
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      held.hide(k);
      Acc y[V];
#pragma unroll
      for (int i = 0; i < V; ++i) y[i] = GIVEN ? centre.normalized(held.x[k][i]) : centre.settled_normalized(held.x[k][i]);
      affine.apply(job, strip, k, y);
      writer.write(k, Pack<Y, V>::rounded(y), held.strip.count(k));
    }
    writer.finish();
  }
}
