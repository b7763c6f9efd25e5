// The sums of one tile of one statistic, for long runs. `statistics.cu` merges them.
#include "spans.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  Team team(launch);
  // Neighbouring blocks read neighbouring memory: the next tile of a single run, or else the next group's runs.
  const unsigned tiles = launch.tiles, groups = launch.groups, statistics = gridDim.x / tiles;
  const unsigned statistic = launch.repeats > 1 ? blockIdx.x % statistics : blockIdx.x / tiles;
  const unsigned tile = launch.repeats > 1 ? blockIdx.x / statistics : blockIdx.x % tiles;
  const Span span(launch, statistic / groups, statistic % groups);
  double sums[SUMS] = {};
  span.sum_tile(launch, team, tile, span.shift(launch), sums);
  team.reduce(sums, Add());
  if (team.lane == 0) {
#pragma unroll
    for (int i = 0; i < SUMS; ++i) ((double*)launch.partials)[(i64(statistic) * tiles + tile) * SUMS + i] = sums[i];
  }
}
