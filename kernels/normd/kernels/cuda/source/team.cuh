// The one reduction layer: lanes of a warp, then warps of a block, then blocks of a cluster.
#pragma once
#include "launch.cuh"

struct Add {
  template <class A> __device__ A operator()(A a, A b) const { return a + b; }
};
struct Larger {  // of magnitudes, so that zero is neutral here too
  template <class A> __device__ A operator()(A a, A b) const { return fmax(a, b); }
};

// `lanes` neighbouring threads: a power of two up to 32, or whole warps. A block holds one or more teams; several of
// whole warps only if SHARED_BLOCK. With CLUSTER > 1 a team is the whole cluster, of blocks with `lanes` threads each.
// LANES is `lanes` if that is at most 32, 64 for any greater number, or 0 if the variant takes either.
struct Team {
  int lanes, pitch, lane, index;
  int round = 0;

  __device__ explicit Team(const Launch& launch)
      : lanes(LANES >= 1 && LANES <= 32 ? LANES : launch.lanes), pitch(LANES > 32 ? 32 : min(lanes, 32)) {
    index = within_warp() ? threadIdx.x >> (__ffs(lanes) - 1) : SHARED_BLOCK ? threadIdx.x / lanes : 0;
    lane = threadIdx.x - index * lanes;
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x < 2) open_mailbox(mailboxes() + threadIdx.x);
      __syncwarp();
      cluster_arrive();
    }
  }

  __device__ bool within_warp() const { return LANES <= 32 && lanes <= 32; }

  __device__ int count() const {
    return within_warp() ? blockDim.x >> (__ffs(lanes) - 1) : SHARED_BLOCK ? blockDim.x / lanes : 1;
  }

  // Leaves the same bits in every thread of the team. The order depends on `lanes` and CLUSTER alone. Every thread of
  // the warp, and of the team, must call it.
  template <class A, int N, class Op> __device__ void reduce(A (&values)[N], Op op) {
    across_lanes(values, pitch, op);
    if (!within_warp()) across_warps(values, op);
    if constexpr (CLUSTER > 1) across_blocks(values, op);
    ++round;
  }

 private:
  static constexpr int MOST = 5;  // values in one reduction

  __device__ static Mailbox* mailboxes() {
    __shared__ Mailbox boxes[2];
    return boxes;
  }

  // Rounds take turns at two sets of slots. So one barrier a round is enough: nobody can write a set again until all
  // have passed the next round's barrier, and so have read it.
  template <class A, int SLOTS, int LEVEL> __device__ A (*slots() const)[SLOTS] {
    __shared__ A sets[2][MOST][SLOTS];
    return sets[round & 1];
  }

  template <class A, int N, class Op> __device__ static void across_lanes(A (&values)[N], int width, Op op) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= width) break;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = op(values[i], __shfl_xor_sync(~0u, values[i], distance));
    }
  }

  template <class A, int N, class Op> __device__ void across_warps(A (&values)[N], Op op) {
    auto slot = slots<A, 32, 0>();
    if (lane % 32 == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) slot[i][threadIdx.x / 32] = values[i];
    }
    if constexpr (SHARED_BLOCK) sync_some(index + 1, lanes);
    else __syncthreads();
    const int warps = lanes / 32, width = 1 << (32 - __clz(warps - 1)), mine = lane & (width - 1);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = mine < warps ? slot[i][index * warps + mine] : 0;
    across_lanes(values, width, op);
  }

  template <class A, int N, class Op> __device__ void across_blocks(A (&values)[N], Op op) {
    auto slot = slots<A, CLUSTER, 1>();
    Mailbox* box = mailboxes() + (round & 1);
    if (round == 0) cluster_wait();  // every block has started, and its mailboxes are open
    if (lane == 0) expect_mail(box, CLUSTER * N * sizeof(A));
    if (lane < CLUSTER) {
#pragma unroll
      for (int i = 0; i < N; ++i) send_mail(&slot[i][blockIdx.x % CLUSTER], values[i], box, lane);
    }
    await_mail(box, round >> 1 & 1);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = slot[i][lane % CLUSTER];
    across_lanes(values, CLUSTER, op);
  }
};

// Adds up the values that the same lane holds in each of a block's `teams` teams, and leaves the sums in team 0. Every
// thread of the block must call it.
template <class A, int N> __device__ inline void add_teams(A (&values)[N], int lanes, int team, int teams) {
  __shared__ A handed[N][MAX_THREADS / 2];
  while (teams > 1) {
    const int kept = (teams + 1) / 2;
    if (team >= kept && team < teams) {
#pragma unroll
      for (int i = 0; i < N; ++i) handed[i][threadIdx.x - kept * lanes] = values[i];
    }
    __syncthreads();
    if (team + kept < teams) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += handed[i][threadIdx.x];
    }
    // One barrier orders these reads before the next writes. But where a kernel also has named barriers, racecheck
    // (CUDA 13.0) reports a race across one, and none across two.
    __syncthreads();
    __syncthreads();
    teams = kept;
  }
}
