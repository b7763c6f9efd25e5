// The last pass of a group or batch norm over short runs.
#include "columns.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  const Job& job = launch.job;
  // Backwards, since what the first pass read last is still in the L2 cache.
  Column column(launch, gridDim.x - 1 - blockIdx.x);
  Centre centres[V];
  Acc w[V], b[V];
  column.for_each(launch, [&](int i, i64 group, i64 place) {
    const i64 channel = launch.run == 1 ? place : group;
    centres[i] = ((const Centre*)launch.settled)[column.sample * launch.groups + group];
    w[i] = job.weight ? Acc(widen(job.weight[channel])) : 1;
    b[i] = job.bias ? Acc(widen(job.bias[channel])) : 0;
  });

  while (column.left > 0) {
    const i64 at = column.at;
    Fetch rows[VECTORS];
    column.fetch(job.x, rows);
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      const Pack<T, V> x = rows[k].finish();
      Acc y[V];
#pragma unroll
      for (int i = 0; i < V; ++i) y[i] = fma(centres[i].normalized(x[i]), w[i], b[i]);
      store_alone(job.y + at + k * column.step, Pack<Y, V>::rounded(y), rows[k].n);
    }
  }
}
