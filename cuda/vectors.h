// A row as vectors: walking its columns, its storage formats, and its first value.
#pragma once

#include "rows.h"

namespace gpuemb {

// A lane keeps `kVectors` vectors of a row in registers: a tile. Longer rows take several tiles.
// Two promises remove checks from the inner loops: a kDim above 0, of fp32 rows of that length; and kIsFitted, of
// rows of kFormat that end within the last vector of one tile.
template <int kTileVectors, int kDim = 0, bool kIsFitted = false, int kFormat = kFloat32>
struct Shape {
  static constexpr int kVectors = kTileVectors;
  Lanes lanes;
  int any_dim, any_format, any_row_bytes;

  GPUEMB_FN Shape(Lanes lanes, const Table& table)
      : lanes(lanes), any_dim(table.dim), any_format(table.format), any_row_bytes(table.row_bytes) {}
  GPUEMB_FN int dim() const { return kDim ? kDim : any_dim; }
  GPUEMB_FN int format() const { return kDim || kIsFitted ? kFormat : any_format; }
  GPUEMB_FN int tile_columns() const { return kVectors * kWidth * lanes.count; }

  GPUEMB_FN bool has_tile(int tile) const { return kIsFitted ? tile == 0 : tile < dim(); }

  GPUEMB_FN void prefetch_row(const void* row, int bytes, int most_bytes) const {
    if (!kIsFitted) return prefetch(row, bytes);
    prefetch(row, (most_bytes + 63) / 64 * 64);
    if (bytes % 64) prefetch(static_cast<const u8*>(row) + bytes - 1);
  }
  GPUEMB_FN void prefetch_floats(const void* row) const { prefetch_row(row, 4 * dim(), 4 * tile_columns()); }
  GPUEMB_FN void prefetch_weights(u64 row) const {
    prefetch_row(reinterpret_cast<const void*>(row), any_row_bytes,
                 (kFormat == kFloat32 ? 4
                  : kFormat == kInt8  ? 1
                                      : 2) *
                     tile_columns());
  }

  // visit(vector of the tile, its first column, columns from there to the row's end)
  template <class Visit>
  GPUEMB_FN void each_vector(int tile, Visit visit) const {
    GPUEMB_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const int column = tile + (vector * lanes.count + lanes.index) * kWidth;
      if (kIsFitted && vector + 1 < kVectors) {
        visit(vector, column, kWidth);
      } else if (kIsFitted || column < dim()) {
        visit(vector, column, dim() - column);
      }
    }
  }
};

// visit(first column, columns from there to the end) over a run of floats, for code that keeps no tile.
template <class Visit>
GPUEMB_FN void each_column(Lanes lanes, int length, Visit visit) {
  for (int column = lanes.index * kWidth; column < length; column += lanes.count * kWidth)
    visit(column, length - column);
}

GPUEMB_FN Vec square_root(Vec vector) {
  return map(vector, [](float value, int) { return sqrtf(value); });
}

GPUEMB_FN Vec load_weights(int format, const u8* row, int column, int count) {
  if (format == kFloat32) return load(reinterpret_cast<const float*>(row) + column, count);
  if (format == kInt8)
    return load_bytes(reinterpret_cast<const i8*>(row) + 4 + column, count) * *reinterpret_cast<const float*>(row);
  const Shorts shorts = load_shorts(reinterpret_cast<const u16*>(row) + column, count);
  return format == kFloat16 ? from_float16(shorts) : from_high_halves(shorts);
}

// Not for int8. The weights must already be rounded to the format.
GPUEMB_FN void store_weights(int format, u8* row, int column, int count, Vec weights) {
  if (format == kFloat32) return store(reinterpret_cast<float*>(row) + column, count, weights);
  store_shorts(reinterpret_cast<u16*>(row) + column, count,
               format == kFloat16 ? to_float16(weights) : to_high_halves(weights));
}

// The larger of each magnitude and `largest`. A NaN wins.
GPUEMB_FN Vec larger_magnitudes(Vec largest, Vec values) {
  return map(largest, [&](float known, int index) {
    const float size = fabsf(values[index]);
    return size > known || size != size ? size : known;
  });
}

GPUEMB_FN float largest_of(Lanes lanes, Vec magnitudes) {
  float largest = 0.f;
  for (int index = 0; index < kWidth; ++index) largest = greater(largest, magnitudes[index]);
  const float sum = total(magnitudes);
  return lanes.max(sum == sum ? largest : sum);
}

// Stores a row as multiples of its largest magnitude over 127.
GPUEMB_FN void store_int8_row(Lanes lanes, int dim, u8* row, const float* values) {
  Vec magnitudes = splat(0.f);
  each_column(lanes, dim,
              [&](int column, int count) { magnitudes = larger_magnitudes(magnitudes, load(values + column, count)); });
  const float scale = largest_of(lanes, magnitudes) / 127.f;
  if (lanes.index == 0) *reinterpret_cast<float*>(row) = scale;
  each_column(lanes, dim, [&](int column, int count) {
    store_bytes(reinterpret_cast<i8*>(row) + 4 + column, count,
                map(load(values + column, count), [=](float value, int) {
                  const float steps = rintf(value / scale);
                  return steps == steps ? greater(lesser(steps, 127.f), -127.f) : 0.f;
                }));
  });
}

// The distance between the 16-bit format's neighbours of `value`.
GPUEMB_FN float spacing(int format, float value) {
  const i32 exponent = (bit_cast<u32>(value) >> 23) & 0xff;
  const i32 spacing = format == kFloat16 ? greater(exponent, 113) - 10 : greater(exponent, 8) - 7;
  return bit_cast<float>(spacing << 23);
}

GPUEMB_RARE_FN Vec round_to_nearest(int format, Vec weights) {
  return map(weights, [=](float value, int) {
    const float unit = spacing(format, value);
    return rintf(value / unit) * unit;
  });
}

// Rounds up with the chance that makes the result right on average, so that small updates still add up.
GPUEMB_RARE_FN Vec round_stochastically(int format, Vec weights, u64 drawn, int column) {
  return map(weights, [=](float value, int index) {
    const float unit = spacing(format, value), units = value / unit, below = floorf(units);
    const float chance = float(i32(column_bits(drawn, column + index) >> 8)) * 0x1p-24f;
    return (chance < units - below ? below + 1.f : below) * unit;
  });
}

// Part of the first vector that `drawn` stands for, as the table would store it.
GPUEMB_RARE_FN Vec first_weights(const Table& table, u64 drawn, int column, int count) {
  Vec weights = splat(0.f);
  if (table.distribution != kConstant)
    weights = map(weights, [=](float, int index) { return centered(column_bits(drawn, column + index)); });
  if (table.distribution == kNormal) weights = map(weights, [](float x, int) { return normal_quantile(x); });
  const float center = table.center, spread = table.spread;
  weights = map(weights, [=](float x, int index) { return index < count ? fmaf(x, spread, center) : 0.f; });
  return table.format == kFloat32 || table.format == kInt8 ? weights : round_to_nearest(table.format, weights);
}

}  // namespace gpuemb
