// Short runs, as in channels-last data. A sample is seen as a matrix whose rows have `columns` values: whole vectors,
// and whole repeats too. So a thread that walks down the matrix stays with V channels, whatever their number.
//
// A block has `lanes` vectors of `extent` rows, and its teams take those rows in turn.
#pragma once
#include "spans.cuh"

struct Column {
  int team, teams;
  i64 sample, tile, column;  // the column of this thread's first value
  i64 at, step, left;        // in x; to its next row; values to the end of the tile or the sample

  __device__ Column(const Launch& launch, unsigned block) {
    const unsigned lanes = launch.lanes, tiles = launch.tiles, strips = (unsigned(launch.columns / V) + lanes - 1) / lanes;
    team = threadIdx.x / lanes, teams = blockDim.x / lanes;
    sample = block / strips / tiles, tile = block / strips % tiles;
    column = (i64(block % strips) * lanes + threadIdx.x % lanes) * V;
    const i64 size = launch.repeats * launch.groups * launch.inner;
    const i64 position = (tile * launch.extent + team) * launch.columns + column;
    at = sample * size + position, step = teams * launch.columns;
    left = team < teams && column < launch.columns ? min(size, (tile + 1) * launch.extent * launch.columns) - position : 0;
  }

  // Calls visit(i, group, place in the repeat) for each of this thread's V columns.
  template <class Visit> __device__ void for_each(const Launch& launch, Visit visit) const {
    const i64 repeat = launch.groups * launch.inner;
    i64 place = column % repeat, group = place / launch.inner, end = (group + 1) * launch.inner;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      visit(i, group, place);
      if (++place == end) ++group, end += launch.inner;
      if (place == repeat) place = group = 0, end = launch.inner;
    }
  }

  // Starts the loads of the next VECTORS rows, and moves past them.
  __device__ void fetch(const T* x, Fetch (&rows)[VECTORS]) {
#pragma unroll
    for (int k = 0; k < VECTORS; ++k) {
      rows[k].start(x + at, left <= 0 ? 0 : ALIGNED ? V : min(left, i64(V)));
      at += step, left -= step;
    }
  }
};
