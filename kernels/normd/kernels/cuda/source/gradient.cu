// dx, and each block's share of dweight and dbias, from one read of x and dy. `fold.cu` adds up the shares.
//
// A thread keeps its columns through all the rows that its team takes, and their sums in registers.
#include "strip.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  const Job& job = launch.job;
  Team team(launch);
  const Strip strip(launch, team);
  const i64 rows = job.units, step = i64(strip.blocks) * team.count();
  const Acc width = launch.inner, per_value = launch.per_value;
  Acc sums[VECTORS][2 * V] = {};  // of dweight, then of dbias
  Acc next_mean, next_rstd;  // the forward call's, loaded a turn early
  auto look_up = [&](i64 row) {
    next_mean = row < rows && job.mean ? widen(job.mean[row]) : 0;
    next_rstd = row < rows ? given_rstd<Acc>(job, row) : 0;
  };

  if constexpr (!GIVEN) look_up(i64(strip.block) * team.count() + team.index);
  if constexpr (STAGED) order_row(launch, job, strip, i64(strip.block) * team.count() + team.index, rows);
  for (i64 first = i64(strip.block) * team.count(); first < rows; first += step) {
    const i64 row = first + team.index, offset = row * launch.inner;
    const bool active = row < rows;
    const Stretch stretch = strip.stretch(launch, row, rows);
    HeldRow held(job, strip, offset, stretch, active);
    order_row(launch, job, strip, row + step, rows);

    Settled settled;
    if constexpr (GIVEN) {
      settled = ((const Settled*)launch.settled)[active ? row : 0];
    } else {
      Acc rstd = next_rstd;
      const Acc guess = fabs(next_mean) <= Acc(ACC_MAX) ? next_mean : 0;
      look_up(row + step);
      const Moments<Acc> moments = settle(held, team, guess, per_value, launch.norm == LAYER, active);
      settled = conclude(moments, launch.norm, job.scalar, width, rstd);
    }

    const Slope& slope = settled.slope;
    const bool unscaled = slope.dy_scale == 1 && slope.w_scale == 1 && slope.boost == 1;
    Writer writer(job.y + offset + strip.start, stretch);
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      held.hide(k);
      Acc dx[V] = {};
      auto differentiate = [&](const Slope& slope) {
        const Pack<Weight, V> w = held.weights(k);
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const Acc x = held.x[k][i], dy = held.other[k][i];
          const Acc normalized = GIVEN ? settled.centre.normalized(x) : settled.centre.settled_normalized(x);
          dx[i] = slope.dx(dy, w[i], normalized);
          sums[k][i] = fma(dy, normalized, sums[k][i]);
          sums[k][V + i] += dy;
        }
      };
      if (held.strip.count(k) > 0) {
        if (unscaled) differentiate({1, 1, slope.g_mean, slope.along, slope.factor, 1});
        else differentiate(slope);
      }
      writer.write(k, Pack<Y, V>::rounded(dx), held.strip.count(k));
    }
    writer.finish();
  }

  // Shares are laid out as [block][dweight, dbias][the width, padded to whole vectors]. A lone block's are the results.
  const i64 padded = (launch.inner + V - 1) / V * V;
  Acc* const shares = (Acc*)launch.partials + 2 * i64(strip.block) * padded;
  const bool alone = ALIGNED && strip.blocks == 1;
  Acc* const targets[2] = {alone ? (Acc*)job.first : shares, alone ? (Acc*)job.second : shares + padded};
#pragma unroll
  for (int k = 0; k < VECTORS; ++k) {
    add_teams(sums[k], team.lanes, team.index, team.count());
    if (team.index || strip.count(k) <= 0) continue;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      struct alignas(16) Share { Acc values[V]; } share;
#pragma unroll
      for (int i = 0; i < V; ++i) share.values[i] = sums[k][which * V + i];
      if (which == 0 || job.second) *(Share*)(targets[which] + strip.position(k)) = share;
    }
  }
}
