// What a step does to the index for one distinct id: count it, admit it, restart it or touch it.
// Steps deduplicate first, so no two threads ever hold the same id.
#pragma once

#include "rows.h"

namespace gpuemb {

GPUEMB_FN bool has_admission_rule(const Table& table) { return table.admit_after > 1 || table.admit_probability < 1; }
GPUEMB_FN bool keeps_times(const Table& table) { return table.ttl_ms || table.max_rows; }

struct Verdict {
  u32 row;       // to update, or kNoRow
  u32 released;  // an expired row that the id loses, or kNoRow
  u64 waiting;   // the id's new value if it has to wait, or 0
  bool fresh;    // its row starts anew; with no row yet, the caller reserves one

  GPUEMB_FN bool needs_row() const { return fresh && row == kNoRow; }
};

// Changes to a table's counters, added once for many ids.
struct Tally {
  i32 waiting = 0, expired = 0;
};

// `value` is the id's index value, or 0, and `count` its occurrences in this step.
GPUEMB_FN Verdict judge(const Table& table, const Moment& moment, bool always_admit, u64 id, u32 count, u64 value,
                        Tally& tally) {
  const u32 live = live_row(table, value, moment.now);
  if (live != kNoRow) return {live, kNoRow, 0, false};

  const u32 expired_row = row_of(value);
  const bool was_waiting = value & kWaiting;
  tally.expired += expired_row != kNoRow;
  tally.waiting -= was_waiting;
  u32 seen = count;
  if (was_waiting && !has_lapsed(table, value, moment.now)) seen += waiting_count(value);

  bool admitted = seen >= table.admit_after;
  if (admitted && table.admit_probability < 1)
    admitted = wins_admission(table, id, moment.step, lesser(count, seen - table.admit_after + 1));
  if (admitted || always_admit) return {expired_row, kNoRow, 0, true};
  if (table.admit_after == 1) return {kNoRow, expired_row, 0, false};
  ++tally.waiting;
  return {kNoRow, expired_row, waiting_value(lesser(seen, kHighestCount), milliseconds(moment.now)), false};
}

GPUEMB_FN void touch(const Table& table, const Moment& moment, u32 row) {
  if (!keeps_times(table) && !moment.stamp) return;
  Header& header = header_of(table, row);
  header.touched = greater(header.touched, moment.now);
  header.stamp = moment.stamp;
  if (moment.stamp) stamp_block(table, row, moment.stamp);
}

// Carries out a verdict, but for what must wait for the placing phase; that comes back as a placement.
GPUEMB_FN bool apply_verdict(const Table& table, const Moment& moment, u64 id, u64* entry, const Verdict& verdict,
                             Placement& placement) {
  if (verdict.row != kNoRow) {
    if (!verdict.fresh) return touch(table, moment, verdict.row), false;
    header_of(table, verdict.row) = {id, moment.now, moment.stamp, 0};
    if (moment.stamp) stamp_block(table, verdict.row, moment.stamp);
  }
  const u64 value = verdict.row != kNoRow ? row_value(verdict.row) : verdict.waiting;
  if (entry) atomic_store(entry, value);
  placement.id = id;
  placement.value = entry ? 0 : value;
  placement.released_row = verdict.released;
  return placement.value || verdict.released != kNoRow;
}

// place(table, id, value) inserts, now or before the phase ends.
template <class Place>
GPUEMB_FN void carry_out(const Group& group, const Placement& placement, Place&& place) {
  const Table& table = group.tables[placement.table];
  if (placement.released_row != kNoRow) release_row(table, placement.released_row);
  if (placement.value) place(table, placement.id, placement.value);
}

}  // namespace gpuemb
