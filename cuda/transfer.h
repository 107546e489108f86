// Listing a table's contents and copying them in and out: for table methods, growth, snapshots and deltas.
#pragma once

#include "admission.h"
#include "pooling.h"
#include "vectors.h"

namespace gpuemb {

// For each of `ids`: its live row, in `rows`.
GPUEMB_FN void find_rows(const Items& items, i64 item, u64 value) {
  items.rows[item] = live_row(items.group.tables[items.table], value, items.group.moment.now);
}

GPUEMB_FN u32 blocks_in_run(const Table& table, i64 run) {
  return greater(lesser(i64(table.capacity / kBlockRows) - run * kRunBlocks, i64(kRunBlocks)), 0ll);
}

// For each run of blocks: a bit in rows[block] for each row in use with a stamp of `start` or more, and their
// number in values[run].
GPUEMB_FN void select_rows(const Items& items, i64 run) {
  const Table& table = items.group.tables[items.table];
  const i64 ahead = run + 4;
  for (u32 index = 0; kPrefetches && index < blocks_in_run(table, ahead); ++index) {
    const u32 row = (ahead * kRunBlocks + index) * kBlockRows;
    if (block_of(table, row).stamp >= items.start) prefetch(&header_of(table, row), kBlockRows * sizeof(Header));
  }
  i64 count = 0;
  GPUEMB_ROLLED
  for (u32 block = run * kRunBlocks, end = block + blocks_in_run(table, run); block < end; ++block) {
    u32 selected = 0;
    if (block_of(table, block * kBlockRows).stamp >= items.start) {
      const Header* headers = &header_of(table, block * kBlockRows);
      for (int index = 0; index < kBlockRows; ++index)
        selected |= u32((headers[index].touched != 0) & (headers[index].stamp >= items.start)) << index;
    }
    items.rows[block] = selected;
    count += count_bits(selected);
  }
  items.values[run] = count;
}

// For each run of blocks: turns its bits in `rows` into row numbers in `records`, which end at the running sum
// values[run].
GPUEMB_FN void list_rows(const Items& items, i64 run) {
  u32* list = static_cast<u32*>(items.records) + (run ? items.values[run - 1] : 0);
  const u32* const end = static_cast<u32*>(items.records) + items.values[run];
  for (u32 block = run * kRunBlocks; list != end; ++block)
    for (u32 selected = items.rows[block]; selected; selected &= selected - 1)
      *list++ = block * kBlockRows + lowest_bit(selected);
}

// For each of `span` `rows`: its id in `ids`, its time in `values` (0 if it is free), and `weights` and `state`
// unless they are null.
GPUEMB_FN void copy_rows_out(const Items& items, i64 item, Lanes lanes) {
  const Table& table = items.group.tables[items.table];
  const u32 row = items.rows[item];
  if (kPrefetches && items.weights && item + kRowsAhead < items.span) {
    const u32 ahead = items.rows[item + kRowsAhead];
    prefetch(&header_of(table, ahead), sizeof(Header));
    prefetch(weights_of(table, ahead), table.row_bytes);
    if (items.state) prefetch(state_of(table, ahead), table.state_floats * 4);
  }
  if (lanes.index == 0) {
    items.ids[item] = header_of(table, row).id;
    items.values[item] = header_of(table, row).touched;
  }
  if (items.weights)
    each_column(lanes, table.dim, [&](int column, int count) {
      store(items.weights + item * table.dim + column, count,
            load_weights(table.format, weights_of(table, row), column, count));
    });
  if (items.state)
    each_column(lanes, table.state_floats, [&](int column, int count) {
      store(items.state + item * table.state_floats + column, count, load(state_of(table, row) + column, count));
    });
}

// For each of `rows`: sets its time from `values` and its state from `state`, unless they are null.
GPUEMB_FN void copy_extras_in(const Items& items, i64 item, Lanes lanes) {
  const Table& table = items.group.tables[items.table];
  const u32 row = items.rows[item];
  if (row == kNoRow) return;
  if (items.values && lanes.index == 0) {
    header_of(table, row).touched = greater(items.values[item], 1ll);
    atomic_store(&block_of(table, row).oldest, 0ll);
  }
  if (items.state)
    each_column(lanes, table.state_floats, [&](int column, int count) {
      store(state_of(table, row) + column, count, load(items.state + item * table.state_floats + column, count));
    });
}

// For each bucket: appends its waiting ids to `ids`, their counts to `rows` and their times to `values`.
GPUEMB_FN void list_waiting(const Items& items, i64 item) {
  const Table& table = items.group.tables[items.table];
  const Bucket& bucket = table.buckets[item];
  i64 count = 0;
  for (int slot = 0; slot < kBucketSlots; ++slot) count += (bucket.values[slot] & kWaiting) != 0;
  if (!count) return;
  i64 position = atomic_add(items.found, count);
  for (int slot = 0; slot < kBucketSlots; ++slot) {
    if (!(bucket.values[slot] & kWaiting)) continue;
    items.ids[position] = bucket.keys[slot];
    items.rows[position] = waiting_count(bucket.values[slot]);
    items.values[position++] = waiting_since_ms(bucket.values[slot]) << kTickBits;
  }
}

// For each of `ids`, which are distinct and absent: makes it wait, with `rows` and `values` as listed above.
GPUEMB_FN void place_waiting(const Items& items, i64 item) {
  const Table& table = items.group.tables[items.table];
  const u64 value =
      waiting_value(lesser(items.rows[item], kHighestCount), milliseconds(greater(items.values[item], 0ll)));
  place(items.group, table, items.ids[item], value);
}

// For each of the old buckets in `records`: moves its entries into the table's new, empty index.
template <class Place>
GPUEMB_FN void rehash(const Items& items, i64 item, Place&& place) {
  const Bucket& bucket = static_cast<const Bucket*>(items.records)[item];
  for (int slot = 0; slot < kBucketSlots; ++slot)
    if (bucket.values[slot]) place(items.group.tables[items.table], bucket.keys[slot], bucket.values[slot]);
}

// For each of `ids` whose byte in `records` is set: indexes it, in an index that lacks it. The ids go table by table,
// each table's ending at values[table], and each table's first gets row number `start`.
template <class Place>
GPUEMB_FN void index_loan(const Items& items, i64 item, Place&& place) {
  if (!static_cast<const u8*>(items.records)[item]) return;
  i32 table = 0;
  for (i32 left = items.group.table_count; left > 1; left -= left / 2)
    table += items.values[table + left / 2 - 1] <= item ? left / 2 : 0;
  const i64 first = table ? items.values[table - 1] : 0;
  place(items.group.tables[table], items.ids[item], row_value(items.start + item - first));
}

// For each of `ids`: a trace in `records` that pairs it with row `item` of a matrix, for write().
GPUEMB_FN void trace_ids(const Items& items, i64 item) {
  static_cast<Occurrence*>(items.records)[item] = {items.ids[item], i32(item), 1.f};
}

// One item: stores the moment in `records`, where the kernels of a CUDA graph read it.
GPUEMB_FN void store_moment(const Items& items, i64) { *static_cast<Moment*>(items.records) = items.group.moment; }

}  // namespace gpuemb
