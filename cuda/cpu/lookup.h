// The CPU schedule of a forward pass. A task is a run of one feature's bags: locate its ids, then pool them.
#pragma once

#include "batched.h"

namespace gpuemb {

constexpr i64 kTaskIds = 2048, kMostCachedOutputBytes = 16 << 20;

struct BagRun {
  i32 feature;
  i64 first, end;
};

// `locate` with no branch for each id, where there is neither heat to note nor padding. Returns how many are unknown.
GPUEMB_FN int locate_plainly(const Table& table, i64 now, int count, u64* values, u64* located) {
  for (int index = 0; table.ttl_ms && index < count; ++index)
    values[index] &= -u64(!has_expired(table, header_of(table, any_row(values[index])).touched, now));
  const int unknown = count - std::count_if(values, values + count, has_row);
  for (int index = 0; !unknown && index < count; ++index)
    located[index] = reinterpret_cast<u64>(weights_of(table, u32(values[index]) - 1));
  for (int index = 0; unknown && index < count; ++index)
    located[index] = reinterpret_cast<u64>(weights_of(table, any_row(values[index]))) & -u64(has_row(values[index]));
  return unknown;
}

inline void locate_ids(const Lookup& lookup, const Feature& feature, i64 begin, i64 end, u64* located) {
  const Table table = lookup.group.tables[feature.table];
  const Group group = lookup.group;
  ReadTally tally;
  for (i64 start = begin; start < end; start += kRun, located += kRun) {
    const int count = lesser<i64>(kRun, end - start);
    const u64* ids = lookup.ids + start;
    u64 values[kRun];
    prefetch(ids + count, lesser<i64>(kRun, end - start - count) * sizeof *ids);
    find_run(table, count, [&](int index) { return ids[index]; }, values);
    if (table.ttl_ms || group.candidates) prefetch_headers(table, count, values);
    if (group.candidates || table.has_padding) {
      for (int index = 0; index < count; ++index)
        located[index] = locate(group, table, group.moment, feature, ids[index], values[index], tally);
    } else {
      tally.unknown += locate_plainly(table, group.moment.now, count, values, located);
    }
  }
  atomic_add(&table.counters->lookups, end - begin - tally.padding);
  if (tally.unknown) atomic_add(&table.counters->unknown, i64(tally.unknown));
  if (tally.host_reads) atomic_add(&table.counters->host_reads, i64(tally.host_reads));
}

GPUEMB_FN bool is_plain_sum(const Lookup& lookup, const Table& table, const Feature& feature) {
  return !lookup.weights && !table.has_padding && feature.shadow < 0 && feature.mode != kMax;
}

template <class Shape>
__attribute__((noinline, flatten)) void pool_run(Lookup lookup, const Shape shape, const BagRun run,
                                                 const u64* located) {
  Feature feature = lookup.features[run.feature];
  const Table& table = lookup.group.tables[feature.table];
  lookup.bypasses_cache &=
      (reinterpret_cast<u64>(output_of(lookup, feature, 0)) | feature.stride * 4 | shape.dim() * 4) % 64 == 0;
  for (int index = 0; index < kRowsAhead; ++index) shape.prefetch_weights(located[index]);
  const auto pool_bags = [&](auto is_plain, auto length_of) {
    i64 begin = bag_start(lookup, feature.first_bag + run.first);
    for (i64 bag = run.first; bag < run.end; ++bag) {
      // Stated here, these leave a loop with no checks.
      if (is_plain && !is_plain_sum(lookup, table, feature)) __builtin_unreachable();
      const i64 length = length_of(bag, begin);
      if (!lookup.bypasses_cache) shape.prefetch_floats(output_of(lookup, feature, bag + kRowsAhead / 2));
      forward_bag(lookup, table, feature, shape, located, begin, length, bag);
      located += length;
      begin += length;
    }
  };
  const auto any_length = [&](i64 bag, i64 begin) { return bag_start(lookup, feature.first_bag + bag + 1) - begin; };
  if (!is_plain_sum(lookup, table, feature)) {
    pool_bags(std::false_type{}, any_length);
  } else if (lookup.offsets || lookup.width != 1) {
    lookup.weights = nullptr, feature.shadow = -1, feature.mode = feature.mode == kMean ? kMean : kSum;
    pool_bags(std::true_type{}, any_length);
  } else {
    lookup.weights = nullptr, feature.shadow = -1, feature.mode = kSum;
    pool_bags(std::true_type{}, [](i64, i64) { return 1; });
  }
  finish_outputs();
}

inline void forward_run(const Lookup& lookup, const BagRun& run) {
  thread_local Scratch<u64> scratch;
  const Feature& feature = lookup.features[run.feature];
  const i64 begin = bag_start(lookup, feature.first_bag + run.first),
            end = bag_start(lookup, feature.first_bag + run.end);
  u64* located = scratch.take(end - begin + kRowsAhead);
  locate_ids(lookup, feature, begin, end, located);
  std::fill_n(located + (end - begin), kRowsAhead, kMissing);
  const Table& table = lookup.group.tables[feature.table];
  const auto pool = [&](auto shape) { pool_run(lookup, shape, run, located); };
  // Narrow rows are mostly served, so only this pass has shapes for them.
  if (!with_fitted_shape<kFloat16, 4>(table, pool) && !with_fitted_shape<kBfloat16, 4>(table, pool) &&
      !with_fitted_shape<kInt8, 4>(table, pool))
    with_shape(table, pool);
}

// Returns whether the offsets are valid. Those that never decrease are, if the first and the last are.
inline bool check_offsets(const Lookup& lookup) {
  i64 decreases = 0;
  for (i64 index = 1; index < lookup.offset_count; ++index)
    decreases += lookup.offsets[index] < lookup.offsets[index - 1];
  return !decreases && !is_bad_offset(lookup, 0) && !is_bad_offset(lookup, lookup.offset_count - 1);
}

// Whether values[index] is first + index * step throughout.
inline bool is_progression(const i64* values, i64 count, i64 first, i64 step) {
  if (count && values[count - 1] != first + (count - 1) * step) return false;
  i64 differences = 0;
  for (i64 index = 0; index < count; ++index) differences |= values[index] ^ (first + index * step);
  return !differences;
}

inline const i64* offsets_from(const i64* lengths, i64 count) {
  thread_local Scratch<i64> scratch;
  i64* offsets = scratch.take(count + 1);
  // Unsigned, so that absurd lengths wrap, and are then refused as offsets.
  u64 sum = offsets[0] = 0;
  for (i64 index = 0; index < count; ++index) offsets[index + 1] = sum += lengths[index];
  return offsets;
}

// Bags of one id each, the commonest case, need no offsets.
inline void settle_offsets(Lookup& lookup, const i64* lengths) {
  if (!lookup.offset_count) return;
  if (lookup.id_count == lookup.offset_count - lookup.ends_at_count &&
      (lookup.ends_at_count ? is_progression(lengths, lookup.id_count, 1, 0)
                            : is_progression(lookup.offsets, lookup.offset_count, 0, 1))) {
    lookup.offsets = nullptr;
    lookup.width = 1;
  } else if (lookup.ends_at_count) {
    lookup.offsets = offsets_from(lengths, lookup.offset_count - 1);
  }
}

inline bool forward(Lookup lookup, const i64* lengths, int threads) {
  settle_offsets(lookup, lengths);
  if (lookup.offsets && !check_offsets(lookup)) {
    reject_batch(lookup);
    return true;
  }
  std::vector<BagRun> runs;
  i64 work = 0, output_floats = 0;
  for (i32 index = 0; index < lookup.feature_count; ++index) {
    const Feature& feature = lookup.features[index];
    const i64 begin = bag_start(lookup, feature.first_bag), end = bag_start(lookup, feature.first_bag + feature.bags);
    lookup.bounds[1 + 2 * index] = begin;
    lookup.bounds[2 + 2 * index] = end;
    const i64 size = greater(end - begin, feature.bags) * (1 + lookup.group.tables[feature.table].dim / 256);
    const i64 length = greater(feature.bags * kTaskIds / greater(size, 1ll), 1ll);
    for (i64 first = 0; first < feature.bags; first += length)
      runs.push_back({index, first, lesser(first + length, feature.bags)});
    work += size;
    output_floats += feature.bags * lookup.group.tables[feature.table].dim;
  }
  lookup.bypasses_cache = output_floats * 4 > kMostCachedOutputBytes;
  return run_tasks(runs.size(), work < kTaskIds / 2 ? 1 : threads, [&](i64 task) { forward_run(lookup, runs[task]); });
}

}  // namespace gpuemb
