// The ways a row or count leaves a table: erase, ttl, admit_window and max_rows.
#pragma once

#include "rows.h"

namespace gpuemb {

// For each of `ids`.
GPUEMB_FN void erase_ids(const Items& items, i64 item, u64 value) {
  const Table& table = items.group.tables[items.table];
  if (u64* entry = value ? find(table, items.ids[item]) : nullptr) remove_entry(table, entry);
}

GPUEMB_FN void sweep_block(const Table& table, u32 first_row, i64 now) {
  Block& block = block_of(table, first_row);
  if (!has_expired(table, block.oldest, now)) return;
  const Header* headers = &header_of(table, first_row);
  i64 oldest = now, expired = 0;
  u32 due = 0;
  for (int index = 0; index < kBlockRows; ++index) {
    const i64 touched = headers[index].touched ? headers[index].touched : now;
    const bool is_due = has_expired(table, touched, now);
    due |= u32(is_due) << index;
    oldest = lesser(oldest, is_due ? now : touched);
  }
  for (u32 left = due; kPrefetches && left; left &= left - 1) {
    const u64 hash = index_hash(table, headers[lowest_bit(left)].id);
    prefetch(first_bucket(table, hash)), prefetch(second_bucket(table, hash));
  }
  for (; due; due &= due - 1) expired += remove_entry(table, find(table, headers[lowest_bit(due)].id));
  block.oldest = oldest;
  if (expired) atomic_add(&table.counters->expired, expired);
}

// Returns how many counts lapsed.
GPUEMB_FN int sweep_buckets(const Table& table, Bucket* buckets, int count, i64 now) {
  static_assert(kSweptBuckets * kBucketSlots <= 32);
  u32 due = 0;
  for (int slot = 0; slot < count * kBucketSlots; ++slot) {
    const u64 value = atomic_load(&buckets[slot / kBucketSlots].values[slot % kBucketSlots]);
    due |= u32(bool(value & kWaiting) & has_lapsed(table, value, now)) << slot;
  }
  for (u32 left = due; left; left &= left - 1)
    atomic_store(&buckets[lowest_bit(left) / kBucketSlots].values[lowest_bit(left) % kBucketSlots], 0ull);
  return count_bits(due);
}

// Which of `count` places item `index` of a sweep takes, or -1.
GPUEMB_FN i64 swept_place(const Items& items, i64* cursors, i64 index, i64 count) {
  if (items.start < 0) return index < count ? index : -1;
  const i64 cursor = cursors[items.start % 2] < count ? cursors[items.start % 2] : 0;
  if (index == 0) cursors[(items.start + 1) % 2] = count ? (cursor + items.span) % count : 0;
  return index < count ? (cursor + index) % count : -1;
}

// `span` items for each table from `table` on. An item is one block of rows and, unless `rows_only`, kSweptBuckets
// buckets. `start` counts the sweeps that go on from the last; it is -1 for one from the beginning.
GPUEMB_FN void sweep(const Items& items, i64 item) {
  const Table& table = items.group.tables[items.table + item / items.span];
  const i64 index = item % items.span, now = items.group.moment.now;
  i64* cursors = table.counters->sweep_cursors;
  if (table.ttl_ms) {
    const i64 block = swept_place(items, cursors, index, (table.counters->used_rows + kBlockRows - 1) / kBlockRows);
    if (block >= 0) sweep_block(table, block * kBlockRows, now);
  }
  if (items.rows_only || !table.window_ms || table.admit_after == 1) return;
  const i64 first = kSweptBuckets * swept_place(items, cursors + 2, index,
                                                (i64(table.bucket_count) + kSweptBuckets - 1) / kSweptBuckets);
  if (first < 0) return;
  const int count = lesser(i64(kSweptBuckets), table.bucket_count - first);
  if (const i64 lapsed = sweep_buckets(table, table.buckets + first, count, now))
    atomic_add(&table.counters->waiting, -lapsed);
}

// Table::victims lists a table's oldest rows, oldest first. Every row not on it is newer, so the first
// entries that were not touched since are exactly the rows to evict. All of the next `excess` entries can
// go at once, in any order; the caller repeats until none is due.
GPUEMB_FN i64 victims_due(const Table& table) {
  const Counters& counters = *table.counters;
  const i64 excess = counters.used_rows - atomic_load(&counters.free_rows) - table.max_rows;
  return table.max_rows ? lesser(excess, table.victim_count - atomic_load(&counters.next_victim)) : 0;
}

GPUEMB_FN bool evict_victim(const Table& table, i64 position) {
  const Victim victim = table.victims[position];
  u64* entry = find(table, victim.id);
  const u32 row = entry ? row_of(*entry) : kNoRow;
  return row != kNoRow && header_of(table, row).touched == victim.touched && remove_entry(table, entry);
}

}  // namespace gpuemb
