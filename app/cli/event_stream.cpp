#include "app/cli/event_stream.h"

#include <utility>

#include "core/error.h"
#include "core/units.h"

namespace moraine::cli {

std::vector<std::string> EventStream::add(std::string_view piece) {
  constexpr size_t kLongest = 16 * kMiB;
  std::vector<std::string> events;
  for (size_t end = 0; (end = piece.find('\n')) != std::string_view::npos; piece.remove_prefix(end + 1)) {
    line_ += piece.substr(0, end);
    end_line(events);
  }
  line_ += piece;
  if (line_.size() + data_.size() > kLongest) bad_input("the server sent an event of over {}", format_bytes(kLongest));
  return events;
}

void EventStream::end_line(std::vector<std::string>& events) {
  constexpr std::string_view kField = "data:";
  std::string line = std::exchange(line_, {});
  if (line.ends_with('\r')) line.pop_back();
  if (line.starts_with(kField)) {
    const bool has_space = line.size() > kField.size() && line[kField.size()] == ' ';
    data_.append(line, kField.size() + (has_space ? 1 : 0)).push_back('\n');
  } else if (line.empty() && !data_.empty()) {
    data_.pop_back();
    events.push_back(std::exchange(data_, {}));
  }
}

}  // namespace moraine::cli
