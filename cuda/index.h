// The bucketed two-choice cuckoo index, from id to row number or waiting count.
//
// Work runs in phases. In a finding phase threads may look ids up, and change or clear the value of their own
// id. In a placing phase threads only insert, each an id that the index lacks.
#pragma once

#include "random.h"

namespace gpuemb {

constexpr u32 kNoRow = 0xffffffffu;
constexpr u64 kWaiting = 1ull << 63, kLocked = 1ull << 62;
constexpr int kWaitingTimeBits = 44, kMostKicks = 512;
constexpr u32 kHighestCount = 65535;

GPUEMB_FN void report(const Group& group, Fault fault) { atomic_store(group.fault, u32(fault)); }

GPUEMB_FN u64 row_value(u32 row) { return u64(row) + 1; }
GPUEMB_FN bool has_row(u64 value) { return i64(value) > 0; }
// kNoRow for an empty or waiting value.
GPUEMB_FN u32 row_of(u64 value) { return value & kWaiting ? kNoRow : u32(value) - 1; }
GPUEMB_FN u64 waiting_value(u32 count, i64 seen_ms) { return kWaiting | u64(count) << kWaitingTimeBits | u64(seen_ms); }
GPUEMB_FN u32 waiting_count(u64 value) { return (value >> kWaitingTimeBits) & kHighestCount; }
GPUEMB_FN i64 waiting_since_ms(u64 value) { return value & ((1ull << kWaitingTimeBits) - 1); }

GPUEMB_FN u64 index_hash(const Table& table, u64 id) { return mix(id ^ table.salt); }
// Scaling keeps buckets in hash order at any size, so growth streams through memory.
GPUEMB_FN Bucket* first_bucket(const Table& table, u64 hash) {
  return table.buckets + ((hash >> 32) * table.bucket_count >> 32);
}
GPUEMB_FN Bucket* second_bucket(const Table& table, u64 hash) {
  return table.buckets + (u64(u32(hash)) * table.bucket_count >> 32);
}
GPUEMB_FN Bucket* next_bucket(const Table& table, Bucket* bucket) {
  return bucket + 1 == table.buckets + table.bucket_count ? table.buckets : bucket + 1;
}

GPUEMB_FN u64* find_in(Bucket* bucket, u64 id) {
  const u32 slots = matching_slots(*bucket, id);
  return slots ? &bucket->values[lowest_bit(slots)] : nullptr;
}

// The stash is the index's own free slots, up to `stash_reach` buckets past an id's first. So it cannot
// overflow, and scans need not know of it. The host rehashes with a new salt when it sees it in use.
GPUEMB_FN u64* find_displaced(const Table& table, u64 id, u64 hash) {
  u64* entry = find_in(second_bucket(table, hash), id);
  Bucket* bucket = first_bucket(table, hash);
  for (i64 reach = table.counters->stash_reach; !entry && reach; --reach) {
    bucket = next_bucket(table, bucket);
    entry = find_in(bucket, id);
  }
  return entry;
}

// The place of the id's value, or null.
GPUEMB_FN u64* find(const Table& table, u64 id) {
  const u64 hash = index_hash(table, id);
  u64* entry = find_in(first_bucket(table, hash), id);
  return entry ? entry : find_displaced(table, id, hash);
}

GPUEMB_FN bool take_empty_slot(Bucket* bucket, u64 id, u64 value) {
  for (int slot = 0; slot < kBucketSlots; ++slot) {
    if (atomic_load(&bucket->values[slot]) != 0 || !claim(&bucket->values[slot], 0ull, kLocked)) continue;
    atomic_store(&bucket->keys[slot], id);
    publish(&bucket->values[slot], value);
    return true;
  }
  return false;
}

// Trades the entry in hand for the slot's. A slot that another thread holds is left alone: nobody waits.
GPUEMB_FN void kick(Bucket* bucket, int slot, u64& id, u64& value) {
  const u64 kicked_value = atomic_load(&bucket->values[slot]);
  if (kicked_value == kLocked || !claim(&bucket->values[slot], kicked_value, kLocked)) return;
  const u64 kicked_id = atomic_load(&bucket->keys[slot]);
  atomic_store(&bucket->keys[slot], id);
  publish(&bucket->values[slot], value);
  id = kicked_id;
  value = kicked_value;
}

GPUEMB_FN bool stash(const Table& table, u64 id, u64 value) {
  Bucket* bucket = first_bucket(table, index_hash(table, id));
  for (u64 distance = 0; distance < table.bucket_count; ++distance, bucket = next_bucket(table, bucket)) {
    if (!take_empty_slot(bucket, id, value)) continue;
    u64* reach = reinterpret_cast<u64*>(&table.counters->stash_reach);
    for (u64 known = atomic_load(reach); known < distance && !claim(reach, known, distance);)
      known = atomic_load(reach);
    return true;
  }
  return false;
}

// An insert, one bucket at a time, so that a CPU can interleave several and wait for none.
struct Insert {
  u64 id, value, dice;
  Bucket* bucket;  // to try next
  int kicks;

  GPUEMB_FN static Insert of(const Table& table, u64 id, u64 value) {
    const u64 hash = index_hash(table, id);
    return {id, value, hash, first_bucket(table, hash), -1};
  }

  // Whether the entry in hand has found its place. Reports a fault only when every slot is taken.
  GPUEMB_FN bool advance(const Group& group, const Table& table) {
    if (take_empty_slot(bucket, id, value)) return true;
    if (kicks == kMostKicks) {
      if (!stash(table, id, value)) report(group, kNoRoom);
      return true;
    }
    dice = mix(dice + 1);
    if (++kicks) kick(bucket, dice % kBucketSlots, id, value);
    const u64 hash = index_hash(table, id);
    bucket = bucket == first_bucket(table, hash) ? second_bucket(table, hash) : first_bucket(table, hash);
    return false;
  }
};

GPUEMB_FN void place(const Group& group, const Table& table, u64 id, u64 value) {
  for (Insert insert = Insert::of(table, id, value); !insert.advance(group, table);) continue;
}

}  // namespace gpuemb
