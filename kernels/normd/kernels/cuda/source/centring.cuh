// From values to their mean and spread, accurately at any mean and magnitude. docs/numerics.md gives the reasons.
#pragma once
#include "team.cuh"

// Where Acc's sums neither overflow nor lose digits to underflow.
constexpr bool SINGLE = sizeof(Acc) == 4;
constexpr Acc SQUARES_MAX = SINGLE ? 0x1p80 : 0x1p800, GRADIENTS_MAX = SINGLE ? 0x1p50 : 0x1p400;
constexpr double ACC_MAX = SINGLE ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
constexpr int EXPONENT_MAX = SINGLE ? 126 : 1022;

template <class A> __device__ inline bool within(A value, Acc most) { return value >= 1 / most && value <= most; }

// The power of two that brings a magnitude near 1.
__device__ inline Acc scale_for(double magnitude) {
  if (!(magnitude > 0 && magnitude <= 0x1.fffffffffffffp1023)) return 1;
  const int exponent = min(max((__double2hiint(magnitude) >> 20) - 1023, -EXPONENT_MAX), EXPONENT_MAX);
  return __hiloint2double((1023 - exponent) << 20, 0);
}

// The terms in which sums are taken: d = x * scale - shift and, in a gradient, g = dy * dy_scale * w * w_scale.
template <class A> struct Frame {
  A shift = 0, scale = 1, dy_scale = 1, w_scale = 1;
  bool rescaled = false;

  __device__ A deviation(A x) const { return fma(x, scale, -shift); }
  __device__ A gradient(A dy, A w) const { return (dy * dy_scale) * (w * w_scale); }
};

enum { D, DD, G, GD, G_ABS, SUMS = GRADIENT ? 5 : 2 };

template <class A> __device__ inline void accumulate(A (&sums)[SUMS], A d, A g = 0) {
  sums[D] += d;
  sums[DD] = fma(d, d, sums[DD]);
  if constexpr (GRADIENT) {
    sums[G] += g;
    sums[GD] = fma(g, d, sums[GD]);
    sums[G_ABS] += fabs(g);
  }
}

// The largest magnitudes of x, dy and w.
template <class A> struct Peaks {
  A of[GRADIENT ? 3 : 1] = {};

  __device__ void see(A x, A dy = 0, A w = 0) {
    of[0] = fmax(of[0], fabs(x));
    if constexpr (GRADIENT) of[1] = fmax(of[1], fabs(dy)), of[2] = fmax(of[2], fabs(w));
  }
};

// Averages in a frame: the mean is (shift + low) / scale.
template <class A> struct Moments : Frame<A> {
  A low, var, g_mean, covariance;
};

// Sums over a team's values until the frame suits them. Most rows need one sweep. If the sums are out of range, it
// rescales, once. If the shift is so far from the mean that the variance would cancel, it moves the shift there.
//
// `Source` has sum(frame, sums), peaks(), `SLACK` (the cancellation that it can afford, as low^2 / var) and
// vouches_for(mean square or mean |g|), true of an out-of-range sum that rescaling would not improve. The loop is uniform
// over the warp: a team that is done repeats its last sweep, to the same bits.
template <class A, class Source>
__device__ inline Moments<A> settle(Source& source, Team& team, A shift, A per_value, bool centred, bool active) {
  Moments<A> m;
  m.shift = shift;
  for (int moves = 0;;) {
    A sums[SUMS] = {};
    source.sum(m, sums);
    team.reduce(sums, Add());
    const A squares = sums[DD] * per_value;
    m.low = centred ? sums[D] * per_value : 0;
    m.var = fma(-m.low, m.low, squares);
    bool wild = !within(squares, SQUARES_MAX) && !source.vouches_for(sums[DD], false);
    if constexpr (GRADIENT) {
      m.g_mean = centred ? sums[G] * per_value : 0;
      m.covariance = fma(-m.low, m.g_mean, sums[GD] * per_value);
      wild |= !within(sums[G_ABS] * per_value, GRADIENTS_MAX) && !source.vouches_for(sums[G_ABS], true);
    }
    wild &= active && !m.rescaled;
    const bool astray = !wild && moves < 3 && m.low * m.low > m.var * Source::SLACK;
    if (!__any_sync(~0u, wild || astray)) break;
    if (astray) m.shift += m.low, ++moves;
    if (__any_sync(~0u, wild)) {
      Peaks<A> peaks = source.peaks();
      team.reduce(peaks.of, Larger());
      if (wild) {
        m.scale = scale_for(peaks.of[0]);
        if constexpr (GRADIENT) m.dy_scale = scale_for(peaks.of[1]), m.w_scale = scale_for(peaks.of[2]);
        m.shift = fabs(m.shift) <= peaks.of[0] ? m.shift * m.scale : 0;
        m.rescaled = true, moves = 0;
      }
    }
  }
  if (m.var < 0) m.var = 0;
  return m;
}

// All that the last pass needs to know of a row.
struct alignas(16) Centre {
  Acc scale, shift, low, gain;

  __device__ Acc normalized(Acc x) const { return (fma(x, scale, -shift) - low) * gain; }

  // One operation fewer, for a row that `settle` has centred in Acc: low * gain is then at most 1.
  __device__ Acc settled_normalized(Acc x) const { return fma(fma(x, scale, -shift), gain, -low * gain); }
};

struct alignas(16) Slope {
  Acc dy_scale, w_scale, g_mean, along, factor, boost;  // rstd is factor * boost, which need not be in range

  __device__ Acc dx(Acc dy, Acc w, Acc normalized) const {
    return fma(-normalized, along, (dy * dy_scale) * (w * w_scale) - g_mean) * factor * boost;
  }
};

struct Settled {
  Centre centre;
  Slope slope;
};

__device__ inline double inverse_root(double value) { return rsqrt(value); }
__device__ inline float inverse_root(float value) {
  const float guess = rsqrtf(value);
  return fma(fma(-value * guess, guess, 1.0f), 0.5f * guess, guess);
}

// Splits a mean into the nearest Acc and the rest.
template <class A> __device__ inline void set_mean(Centre& centre, A shift, A low) {
  centre.shift = same<A, Acc> ? shift : shift + low;
  centre.low = same<A, Acc> ? low : (shift - centre.shift) + low;
}

// `rstd` is the caller's, or 0 to have it computed. It is set to the one used.
template <class A> __device__ inline Settled conclude(const Moments<A>& m, Norm norm, double eps, A values, A& rstd) {
  Settled s;
  s.centre.scale = m.scale;
  set_mean(s.centre, m.shift, m.low);
  const bool given = rstd > 0 && rstd <= A(ACC_MAX);
  const A total = norm == L2 ? fmax(m.var * values, A(eps) * A(eps)) : m.var + A(eps);
  if (!m.rescaled && within(total, SQUARES_MAX) && m.var == m.var) {
    if (!given) rstd = inverse_root(total);
    s.centre.gain = s.slope.factor = rstd;
    s.slope.boost = 1;
  } else {
    // rstd is root * outer. Scaled, eps may be out of range, but only where it or the variance does not matter.
    forget(eps);  // or every row would pay for 1 / eps
    const double scale = m.scale, var = norm == L2 ? double(m.var) * values : m.var;
    const double floor = norm == L2 ? (eps * scale) * (eps * scale) : eps * scale * scale;
    const bool eps_alone = var == 0 || floor > var * 0x1p100;
    const double under = eps_alone ? eps : norm != L2 ? var + floor : floor > var ? floor : var;
    const double root = given ? rstd : norm == L2 && eps_alone ? 1 / eps : rsqrt(under);
    const double outer = given || eps_alone ? 1 : scale, gain = root * (outer / scale);
    rstd = root * outer;
    s.centre.gain = gain > ACC_MAX && eps > 0 ? ACC_MAX : gain;
    if constexpr (GRADIENT) {
      int exponent;
      const double fraction = frexp(root, &exponent);
      exponent += ilogb(outer) - ilogb(double(m.dy_scale)) - ilogb(double(m.w_scale));
      exponent = min(max(exponent, -2 * EXPONENT_MAX), 2 * EXPONENT_MAX);
      s.slope.factor = ldexp(fraction, exponent / 2);
      s.slope.boost = ldexp(1.0, exponent - exponent / 2);
    }
  }
  if constexpr (GRADIENT) {
    s.slope.dy_scale = m.dy_scale, s.slope.w_scale = m.w_scale;
    s.slope.g_mean = m.g_mean, s.slope.along = m.covariance * s.centre.gain;
  }
  return s;
}

template <class A> __device__ inline A given_rstd(const Job& job, i64 row) {
  return GRADIENT && job.spread ? widen(job.spread[row]) : 0;
}

// Writes a row's mean, and its rstd or variance, where the call asks for them.
template <class A> __device__ inline void report(const Job& job, i64 row, const Moments<A>& m, A spread) {
  if constexpr (!GRADIENT && sizeof(Mean) > 2 && sizeof(Spread) > 2) {
    if (job.mean) job.mean[row] = m.rescaled ? (m.shift + m.low) / m.scale : m.shift + m.low;
    if (job.spread) job.spread[row] = spread;
  }
}

template <class A> __device__ inline A variance(const Moments<A>& m, A values, A ddof) {
  const A var = ddof == 0 ? m.var : m.var * (values / (values - ddof));
  return m.rescaled ? var / m.scale / m.scale : var;
}
