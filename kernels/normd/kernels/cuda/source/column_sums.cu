// The sums of each column of a tile, laid out as [sample][column][tile]. `statistics.cu` merges them.
#include "columns.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  Column column(launch, blockIdx.x);
  double shifts[V], sums[V][SUMS] = {};
  column.for_each(launch, [&](int i, i64 group, i64) { shifts[i] = widen(Span(launch, column.sample, group).shift(launch)); });

  while (column.left > 0) {
    Fetch rows[VECTORS];
    column.fetch(launch.job.x, rows);
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      if (rows[k].n <= 0) continue;
      const Pack<T, V> x = rows[k].finish();
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (ALIGNED || i < rows[k].n) accumulate_span(sums[i], double(x[i]) - shifts[i]);
    }
  }

  double flat[V * SUMS];
#pragma unroll
  for (int i = 0; i < V * SUMS; ++i) flat[i] = sums[i / SUMS][i % SUMS];
  add_teams(flat, launch.lanes, column.team, column.teams);
  if (column.team || column.column >= launch.columns) return;
  double2* out = (double2*)launch.partials + (column.sample * launch.columns + column.column) * launch.tiles + column.tile;
#pragma unroll
  for (int i = 0; i < V; ++i) out[i * launch.tiles] = {flat[2 * i], flat[2 * i + 1]};
}
