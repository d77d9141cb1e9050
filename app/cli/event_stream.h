#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moraine::cli {

// Reads server-sent events from pieces that are cut anywhere. Comments, such as heartbeats, and all fields but `data`
// are dropped.
class EventStream {
 public:
  // Returns the data of each event that `piece` completes. Throws for an event of over 16 MiB.
  std::vector<std::string> add(std::string_view piece);

 private:
  void end_line(std::vector<std::string>& events);

  std::string line_;
  std::string data_;  // of the event so far, with a line feed after each line
};

}  // namespace moraine::cli
