// The sums of one tile of one statistic, for long runs. `statistics.cu` merges them.
#include "spans.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  Team team(launch);
  // One tile of every statistic, and then the next: the order that `Strip` reverses.
  const unsigned tiles = launch.tiles, groups = launch.groups, statistics = gridDim.x / tiles;
  const unsigned statistic = blockIdx.x % statistics, tile = blockIdx.x / statistics;
  const Span span(launch, statistic / groups, statistic % groups);
  double sums[SUMS] = {};
  span.sum_tile(launch, team, tile, span.shift(launch), sums);
  team.reduce(sums, Add());
  if (team.lane == 0) {
#pragma unroll
    for (int i = 0; i < SUMS; ++i) ((double*)launch.partials)[(i64(statistic) * tiles + tile) * SUMS + i] = sums[i];
  }
}
