// Sums the gradients of one distinct id and updates its row, with no gradient buffer in between.
// State starts as zeros under every rule: a rule's initial accumulator is added where it is read.
#pragma once

#include "pooling.h"

namespace gpuemb {

GPUEMB_FN bool uses_rows(int rule) { return rule < kMeasure; }

GPUEMB_FN Contribution contribution_of(const Batch& batch, const Feature& feature, const Occurrence& occurrence,
                                       i64 position) {
  const u64 start = reinterpret_cast<u64>(batch.gradient) + feature.offset;
  const float* gradient = reinterpret_cast<const float*>(start) + occurrence.bag * feature.stride;
  if (feature.mode == kMax)
    gradient = batch.routed + (batch.features[feature.source].layer * batch.id_count + position) * batch.routed_stride;
  return {gradient, occurrence.scale, u32(batch.first + feature.layer * batch.id_count + position)};
}

template <class Shape>
GPUEMB_FN void sum_gradients(const Shape& shape, int tile, const Contribution* contributions, u32 count,
                             Vec (&sums)[Shape::kVectors]) {
  GPUEMB_UNROLL
  for (int vector = 0; vector < Shape::kVectors; ++vector) sums[vector] = splat(0.f);
  GPUEMB_OVERLAP
  for (u32 index = 0; index < count; ++index) {
    if (kPrefetches && !tile) shape.prefetch_floats(contributions[index + kRowsAhead].gradient);
    const Contribution contribution = contributions[index];
    shape.each_vector(tile, [&](int vector, int column, int columns) {
      sums[vector] =
          multiply_add(load(contribution.gradient + column, columns), splat(contribution.scale), sums[vector]);
    });
  }
}

template <class Shape>
GPUEMB_FN void store_sum(const Shape& shape, const Contribution* contributions, u32 count, float factor, float* out) {
  for (int tile = 0; shape.has_tile(tile); tile += shape.tile_columns()) {
    Vec sums[Shape::kVectors];
    sum_gradients(shape, tile, contributions, count, sums);
    shape.each_vector(
        tile, [&](int vector, int column, int columns) { store(out + column, columns, sums[vector] * factor); });
  }
}

// The state of one vector of a row. A rule with two values a column stores them in two halves.
struct State {
  Vec first, second;
};

GPUEMB_FN Vec adagrad(const Moment& moment, Vec weights, Vec gradient, State& state) {
  const Vec squares = state.first = multiply_add(gradient, gradient, state.first);
  return weights - gradient / (square_root(squares + moment.initial_sum) + moment.eps) * moment.lr;
}

// `lr` includes the bias corrections.
GPUEMB_FN Vec adam(const Moment& moment, Vec weights, Vec gradient, State& state) {
  Vec &mean = state.first, &square = state.second;
  mean = multiply_add(gradient - mean, splat(moment.first_rate), mean);
  square = multiply_add(gradient * gradient - square, splat(moment.second_rate), square);
  return weights - mean / (square_root(square) + moment.eps) * moment.lr;
}

// FTRL-Proximal (McMahan et al., 2013), with `eps` as its beta. Its terms are kept multiplied by lr, so that
// a schedule may change lr or start it at 0.
GPUEMB_FN Vec ftrl(const Moment& moment, Vec weights, Vec gradient, State& state) {
  const Vec old_squares = state.second, squares = multiply_add(gradient, gradient, old_squares);
  const Vec root = square_root(squares + moment.initial_sum);
  const Vec linear =
      state.first + gradient * moment.lr - (root - square_root(old_squares + moment.initial_sum)) * weights;
  state = {linear, squares};
  const Vec curvature = root + (moment.eps + moment.l2 * moment.lr);
  const float threshold = moment.l1 * moment.lr;
  return map(weights, [&](float weight, int index) {
    const float clipped = greater(lesser(linear[index], threshold), -threshold);
    return squares[index] == 0.f ? weight : (clipped - linear[index]) / curvature[index];
  });
}

template <class Shape>
GPUEMB_FN void apply_columnwise_rule(const Moment& moment, const Shape& shape, int rule, int tile, bool fresh,
                                     float* stored, const Vec (&gradients)[Shape::kVectors],
                                     Vec (&weights)[Shape::kVectors]) {
  const bool has_second = rule != kAdagrad;
  State states[Shape::kVectors] = {};
  if (!fresh)
    shape.each_vector(tile, [&](int vector, int column, int count) {
      states[vector].first = load(stored + column, count);
      if (has_second) states[vector].second = load(stored + shape.dim() + column, count);
    });
  shape.each_vector(tile, [&](int vector, int column, int count) {
    State& state = states[vector];
    weights[vector] = rule == kAdagrad ? adagrad(moment, weights[vector], gradients[vector], state)
                      : rule == kAdam  ? adam(moment, weights[vector], gradients[vector], state)
                                       : ftrl(moment, weights[vector], gradients[vector], state);
    store(stored + column, count, state.first);
    if (has_second) store(stored + shape.dim() + column, count, state.second);
  });
}

template <class Shape>
GPUEMB_FN void optimize_row(const Table& table, const Moment& moment, const Shape& shape, int rule, float factor,
                            const Update& update, const Contribution* contributions) {
  u8* row = weights_of(table, update.row);
  float* state = rule == kSgd ? nullptr : state_of(table, update.row);
  const u64 first_draw = update.fresh ? draw(table, kFirstVector, update.id, 0) : 0;
  Vec weights[Shape::kVectors] = {}, gradients[Shape::kVectors] = {};
  // Each pass over the tile only loads or only computes, so that a GPU has all its loads in flight at once.
  const auto load_tile = [&](int tile) GPUEMB_INLINED {
    if (update.fresh) {
      shape.each_vector(tile, [&](int vector, int column, int count) {
        weights[vector] = first_weights(table, first_draw, column, count);
      });
    } else {
      shape.each_vector(tile, [&](int vector, int column, int count) {
        weights[vector] = load_weights(shape.format(), row, column, count);
      });
    }
    sum_gradients(shape, tile, contributions, update.count, gradients);
    shape.each_vector(tile, [&](int vector, int, int) {
      gradients[vector] = gradients[vector] * factor;
      if (moment.weight_decay != 0.f)
        gradients[vector] = multiply_add(weights[vector], splat(moment.weight_decay), gradients[vector]);
    });
  };

  float rate = moment.lr;
  if (rule == kRowwiseAdagrad) {
    float sum = shape.lanes.index || update.fresh ? 0.f : *state;
    Vec squares = splat(0.f);
    for (int tile = 0; shape.has_tile(tile); tile += shape.tile_columns()) {
      load_tile(tile);
      shape.each_vector(
          tile, [&](int vector, int, int) { squares = multiply_add(gradients[vector], gradients[vector], squares); });
    }
    sum = shape.lanes.sum(sum + total(squares) / shape.dim());
    if (shape.lanes.index == 0) *state = sum;
    rate /= sqrtf(sum + moment.initial_sum) + moment.eps;
  }

  for (int tile = 0; shape.has_tile(tile); tile += shape.tile_columns()) {
    if (rule != kRowwiseAdagrad || shape.has_tile(shape.tile_columns())) load_tile(tile);
    if (rule == kSgd || rule == kRowwiseAdagrad) {
      shape.each_vector(tile, [&](int vector, int, int) {
        weights[vector] = multiply_add(gradients[vector], splat(-rate), weights[vector]);
      });
    } else {
      apply_columnwise_rule(moment, shape, rule, tile, update.fresh, state, gradients, weights);
    }
    shape.each_vector(tile, [&](int vector, int column, int count) {
      Vec updated = weights[vector];
      if (shape.format() != kFloat32)
        updated = round_stochastically(shape.format(), updated, draw(table, kRounding, update.id, moment.step), column);
      store_weights(shape.format(), row, column, count, updated);
    });
  }
}

// Sets a row to the last of the values given for it.
GPUEMB_FN void assign_row(const Table& table, Lanes lanes, const Update& update, const Contribution* contributions) {
  if (kPrefetches) prefetch(contributions[kRowsAhead].gradient, table.dim * 4);
  Contribution last = contributions[0];
  for (u32 index = 1; index < update.count; ++index)
    if (contributions[index].occurrence > last.occurrence) last = contributions[index];
  u8* row = weights_of(table, update.row);
  if (table.format == kInt8) return store_int8_row(lanes, table.dim, row, last.gradient);
  each_column(lanes, table.dim, [&](int column, int count) {
    const Vec weights = load(last.gradient + column, count);
    store_weights(table.format, row, column, count,
                  table.format == kFloat32 ? weights : round_to_nearest(table.format, weights));
  });
  if (update.fresh)
    each_column(lanes, table.state_floats,
                [&](int column, int count) { store(state_of(table, update.row) + column, count, splat(0.f)); });
}

// One id's term in the gradient's norm: its sum of squares, sum of magnitudes, or largest magnitude.
template <class Shape>
GPUEMB_FN void measure_row(const Step& step, const Shape& shape, const Update& update,
                           const Contribution* contributions) {
  const float order = step.norm_order;
  Vec terms = splat(0.f), gradients[Shape::kVectors];
  for (int tile = 0; shape.has_tile(tile); tile += shape.tile_columns()) {
    sum_gradients(shape, tile, contributions, update.count, gradients);
    shape.each_vector(tile, [&](int vector, int, int) {
      const Vec gradient = gradients[vector];
      terms = order == 2.f   ? multiply_add(gradient, gradient, terms)
              : order == 1.f ? terms + larger_magnitudes(splat(0.f), gradient)
                             : larger_magnitudes(terms, gradient);
    });
  }
  const float term = order > 2.f ? largest_of(shape.lanes, terms) : shape.lanes.sum(total(terms));
  if (shape.lanes.index == 0) step.measures[contributions[0].occurrence] = term;
}

template <class Shape>
GPUEMB_FN void collect_row(const Step& step, const Shape& shape, bool with_sums, float factor, const Update& update,
                           const Contribution* contributions) {
  Collection& collection = step.collections[u64(update.table) * step.owners + owner_of(update.id, step.owners)];
  const i64 position = shape.lanes.from_first(shape.lanes.index ? 0 : atomic_add(&collection.size, 1ll));
  if (position >= collection.capacity) return;
  if (shape.lanes.index == 0) collection.ids[position] = update.id;
  if (!with_sums) return;
  if (shape.lanes.index == 0) collection.counts[position] = update.row;
  // The next atomic waits for these stores, so their lines must be here already.
  if (kPrefetches)
    shape.prefetch_floats(collection.sums + lesser(position + 16, collection.capacity - 1) * shape.dim());
  store_sum(shape, contributions, update.count, factor, collection.sums + position * shape.dim());
}

template <class Shape>
GPUEMB_FN void apply_update(const Step& step, const Table& table, const Moment& moment, const Shape& shape, int rule,
                            float factor, const Update& update, const Contribution* contributions) {
  if (rule == kMeasure) {
    measure_row(step, shape, update, contributions);
  } else if (rule == kCollect || rule == kDistinct) {
    collect_row(step, shape, rule == kCollect, factor, update, contributions);
  } else if (rule == kAssign) {
    assign_row(table, shape.lanes, update, contributions);
  } else {
    optimize_row(table, moment, shape, rule, factor, update, contributions);
  }
}

}  // namespace gpuemb
