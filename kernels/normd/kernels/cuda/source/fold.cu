// Adds the `tiles` shares that `gradient.cu` left of dweight (blockIdx.y 0) and dbias (1), in float64 and a fixed order.
#include "team.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  constexpr int N = 16 / sizeof(Acc);
  struct alignas(16) Share { Acc values[N]; };
  const int lanes = launch.lanes, team = threadIdx.x / lanes, teams = blockDim.x / lanes;
  const i64 column = (i64(blockIdx.x) * lanes + threadIdx.x % lanes) * N, padded = (launch.inner + V - 1) / V * V;

  double sums[N] = {};
  if (column < launch.inner) {
#pragma unroll 4
    for (i64 tile = team; tile < launch.tiles; tile += teams) {
      const Share share = *(const Share*)((const Acc*)launch.partials + (2 * tile + blockIdx.y) * padded + column);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += share.values[i];
    }
  }
  add_teams(sums, lanes, team, teams);
  Acc* out = (Acc*)(blockIdx.y ? launch.job.second : launch.job.first);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (team == 0 && column + i < launch.inner) out[column + i] = sums[i];
}
