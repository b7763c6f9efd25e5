// dx, and each block's share of dweight and dbias, from one read of x and dy. `fold.cu` adds up the shares.
//
// A thread keeps its columns through all the rows that its team takes, and their sums in registers.
#include "strip.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  const Job& job = launch.job;
  Team team(launch.lanes);
  const Strip strip(launch, team);
  const i64 rows = job.units, step = i64(strip.blocks) * team.count();
  const Acc width = launch.inner, per_value = 1 / width;
  Acc sums[VECTORS][2 * V] = {};  // of dweight, then of dbias

  for (i64 first = i64(strip.block) * team.count(); first < rows; first += step) {
    const i64 row = first + team.index, offset = row * launch.inner;
    const bool active = row < rows;
    HeldRow held(job, strip, offset, active);
    if (PREFETCH && row + PREFETCH * step < rows) prefetch_row(job, strip, offset + PREFETCH * step * launch.inner);

    Settled settled;
    if constexpr (GIVEN) {
      settled = ((const Settled*)launch.settled)[active ? row : 0];
    } else {
      Acc rstd = active ? given_rstd<Acc>(job, row) : 0;
      const Acc guess = active ? given_mean<Acc>(job, row) : 0;
      const Moments<Acc> moments = settle(held, team, guess, per_value, launch.norm == LAYER, active);
      settled = conclude(moments, launch.norm, job.scalar, width, rstd);
    }

    Writer writer(team.pitch, VECTORS);
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      held.hide(k);
      Acc dx[V] = {};
      if (held.strip.count(k) > 0) {
        const Pack<Weight, V> w = held.weights(k);
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const Acc dy = held.other[k][i], normalized = settled.centre.normalized(held.x[k][i]);
          dx[i] = settled.slope.dx(dy, w[i], normalized);
          sums[k][i] = fma(dy, normalized, sums[k][i]);
          sums[k][V + i] += dy;
        }
      }
      writer.write(k, job.y + offset + strip.position(k), Pack<Y, V>::rounded(dx), held.strip.count(k));
    }
  }

  // Shares are laid out as [block][dweight, dbias][the width, padded to whole vectors].
  const i64 padded = (launch.inner + V - 1) / V * V;
#pragma unroll
  for (int k = 0; k < VECTORS; ++k) {
    add_teams(sums[k], team.lanes, team.index, team.count());
    if (team.index || strip.count(k) <= 0) continue;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      struct alignas(16) Share { Acc values[V]; } share;
#pragma unroll
      for (int i = 0; i < V; ++i) share.values[i] = sums[k][which * V + i];
      *(Share*)((Acc*)launch.partials + (2 * i64(strip.block) + which) * padded + strip.position(k)) = share;
    }
  }
}
