// What the CPU's forward pass and step share: finding or inserting many ids at once, and choosing a shape for a table.
#pragma once

#include "threads.h"

#include "../optimizers.h"

namespace gpuemb {

constexpr int kRun = 512;

// The index values of up to kRun ids, or 0, in passes that each prefetch for the next. No branch waits for memory: an
// id that its first bucket lacks is only noted.
template <class IdAt>
GPUEMB_FN void find_run(const Table& table, int count, IdAt id_at, u64* values) {
  const Bucket *firsts[kRun + kRowsAhead], *seconds[kRun];
  int displaced[kRun], displaced_count = 0;
  for (int index = 0; index < count; ++index) {
    const u64 hash = index_hash(table, id_at(index));
    firsts[index] = first_bucket(table, hash), seconds[index] = second_bucket(table, hash);
  }
  std::fill_n(firsts + count, kRowsAhead, table.buckets);
  for (int index = 0; index < lesser(count, kRowsAhead); ++index) prefetch(firsts[index]);
  for (int index = 0; index < count; ++index) {
    prefetch(firsts[index + kRowsAhead]);
    values[index] = value_in(*firsts[index], id_at(index));
  }
  for (int first = 0; first < count; first += 64)
    for (u64 zeros = zero_bits(values + first, count - first); zeros; zeros &= zeros - 1)
      prefetch(seconds[displaced[displaced_count++] = first + __builtin_ctzll(zeros)]);
  for (const int* index = displaced; index != displaced + displaced_count; ++index)
    values[*index] = value_in(*seconds[*index], id_at(*index));
  for (const int* index = displaced; table.counters->stash_reach && index != displaced + displaced_count; ++index)
    if (const u64* entry = find(table, id_at(*index))) values[*index] = atomic_load(entry);
}

// Keeps several inserts going in turn, each with its next bucket on the way. They all finish by its end.
class Inserter {
 public:
  explicit Inserter(const Group& group) : group_(group) {}
  ~Inserter() {
    for (Slot& slot : slots_)
      while (slot.table && !slot.insert.advance(group_, *slot.table)) continue;
  }

  void operator()(const Table& table, u64 id, u64 value) {
    for (;;) {
      Slot& slot = slots_[turn_++ % kSlots];
      const bool is_free = !slot.table || slot.insert.advance(group_, *slot.table);
      if (is_free) slot = {&table, Insert::of(table, id, value)};
      prefetch(slot.insert.bucket);
      if (is_free) return;
    }
  }

 private:
  static constexpr u32 kSlots = 32;
  struct Slot {
    const Table* table;
    Insert insert;
  };
  const Group& group_;
  Slot slots_[kSlots] = {};
  u32 turn_ = 0;
};

// Row 0 stands in where a value has none, so that unknown ids cost no mispredicted branch.
GPUEMB_FN u32 any_row(u64 value) { return (u32(value) - 1) & -u32(has_row(value)); }

GPUEMB_FN void prefetch_headers(const Table& table, int count, const u64* values) {
  for (int index = 0; index < count; ++index)
    prefetch(&header_of(table, any_row(values[index])).touched, sizeof(Header) - sizeof(u64));
}

// Runs with a fitted shape if the table has kFormat and rows of at most kMostVectors, and returns whether it did.
template <int kFormat, int kMostVectors, class Run>
GPUEMB_FN bool with_fitted_shape(const Table& table, Run run) {
  if (table.format != kFormat || table.dim > kMostVectors * kWidth) return false;
  if constexpr (kMostVectors > 1)
    if (with_fitted_shape<kFormat, kMostVectors - 1>(table, run)) return true;
  run(Shape<kMostVectors, 0, true, kFormat>(Lanes{}, table));
  return true;
}

template <class Run>
GPUEMB_FN void with_shape(const Table& table, Run run) {
  constexpr int kLongTile = kWidth == 16 ? 8 : 16;
  if (with_fitted_shape<kFloat32, 8>(table, run)) return;
  table.dim <= 4 * kWidth ? run(Shape<4>(Lanes{}, table)) : run(Shape<kLongTile>(Lanes{}, table));
}

}  // namespace gpuemb
