#pragma once

#include <vector>

#include "core/carver.h"
#include "core/ops/sampling.h"
#include "engine/models/host_table.h"

namespace moraine {

// All that a step needs to be told, packed for one copy. Steps of one size have one layout, which a CUDA graph relies
// on. A padding row has the position -1.
struct StepInputs {
  StepInputs(std::byte* memory, const HostTable& table, int rows, int outputs)
      : carver(memory, 32),
        step(carver.take<uint32_t>(1)),
        tokens(carver.take<TokenId>(rows)),
        positions(carver.take<int32_t>(rows)),
        slots(carver.take<int32_t>(rows)),
        states(carver.take<int32_t>(rows)),
        output_tokens(carver.take<TokenId>(outputs)),
        output_rows(carver.take<int32_t>(outputs)),
        output_positions(carver.take<int32_t>(outputs)),
        output_slots(carver.take<int32_t>(outputs)),
        draws(carver.take<Draw>(outputs)),
        bytes_before_tables(carver.used()) {
    for (const HostTable::Lookup& lookup : table.lookups) {
      table_rows.push_back(carver.take<std::byte>(table.row_bytes() * lookup.rows * rows));
    }
  }

  static size_t bytes(const HostTable& table, int rows, int outputs) {
    return rows == 0 ? 0 : StepInputs(nullptr, table, rows, outputs).carver.used();
  }

  Carver carver;
  uint32_t* step;
  TokenId* tokens;
  int32_t* positions;
  int32_t* slots;
  int32_t* states;  // see EarlierStates::indices
  TokenId* output_tokens;
  int32_t* output_rows;
  int32_t* output_positions;
  int32_t* output_slots;
  Draw* draws;
  size_t bytes_before_tables;
  std::vector<std::byte*> table_rows;
};

}  // namespace moraine
