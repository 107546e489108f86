// The kernels that are one independent call for each item, so that both platforms schedule them the same way.
// A ROW kernel gives each item a lane group, a FINDING kernel the index value of its id, or 0, and a PLACING kernel a
// way to insert into an index.
#pragma once

#include "expiry.h"
#include "pooling.h"
#include "transfer.h"

#define GPUEMB_ITEM_KERNELS(ITEM, ROW, FINDING, PLACING) \
  ITEM(choose_trades)                                    \
  FINDING(erase_ids)                                     \
  FINDING(find_rows)                                     \
  ITEM(list_rows)                                        \
  ITEM(list_waiting)                                     \
  ITEM(place_waiting)                                    \
  ITEM(sample_heat)                                      \
  ITEM(select_rows)                                      \
  ITEM(store_moment)                                     \
  ITEM(sweep)                                            \
  ITEM(trace_ids)                                        \
  ROW(bag_gradient, BagGradient)                         \
  ROW(copy_extras_in, Items)                             \
  ROW(copy_rows_out, Items)                              \
  ROW(trade_rows, Items)                                 \
  PLACING(index_loan)                                    \
  PLACING(rehash)
