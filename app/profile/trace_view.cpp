#include <algorithm>
#include <map>

#include "app/profile/views.h"
#include "core/error.h"
#include "core/step_record.h"

namespace moraine::profile {
namespace {

// Slices of one track must nest or follow each other, so a lane has as many tracks as that takes.
class Trace {
 public:
  struct Slice {
    std::string lane;
    std::string name;
    double begin;
    double end;
    Json arguments;
  };

  std::string text(std::vector<Slice> slices) {
    std::ranges::sort(slices, {}, [](const Slice& slice) { return std::pair(slice.begin, -slice.end); });
    for (Slice& slice : slices) {
      const int track = track_for(slice);
      events_.push_back({{"name", slice.name},
                         {"cat", slice.lane},
                         {"ph", "X"},
                         {"ts", slice.begin},
                         {"dur", slice.end - slice.begin},
                         {"pid", 1},
                         {"tid", track},
                         {"args", std::move(slice.arguments)}});
    }
    return to_text(Json{{"traceEvents", std::move(events_)}, {"displayTimeUnit", "ms"}});
  }

 private:
  struct Track {
    int id;
    std::vector<double> open;  // ends, the innermost last
  };

  int track_for(const Slice& slice) {
    std::vector<Track>& tracks = lanes_[slice.lane];
    for (Track& track : tracks) {
      while (!track.open.empty() && track.open.back() <= slice.begin) track.open.pop_back();
      if (!track.open.empty() && track.open.back() < slice.end) continue;
      track.open.push_back(slice.end);
      return track.id;
    }
    constexpr std::array kOrder = {"steps", "gpu", "cpu", "link", "disk", "host"};
    const auto id =
        static_cast<int>(1000 * (1 + std::ranges::find(kOrder, slice.lane) - kOrder.begin()) + tracks.size());
    tracks.push_back({id, {slice.end}});
    events_.push_back(
        {{"name", "thread_name"}, {"ph", "M"}, {"pid", 1}, {"tid", id}, {"args", {{"name", slice.lane}}}});
    return id;
  }

  Json events_ = Json::array({{{"name", "process_name"}, {"ph", "M"}, {"pid", 1}, {"args", {{"name", "Moraine"}}}}});
  std::map<std::string, std::vector<Track>> lanes_;
};

}  // namespace

std::string as_trace(const Json& document) {
  const Json& activities = document.at("detail").at("activities");
  std::vector<Trace::Slice> slices;
  for (const auto& [phase, steps] : document.at("steps").items()) {
    for (const Json& step : steps) {
      slices.push_back({"steps", phase, step.at("begin"), step.at("end"), {{"tokens", step.at("tokens")}}});
      for (const Json& span : step.at("spans")) {
        const Json& activity = activities.at(span.at(0).get<size_t>());
        const int layer = span.at(1);
        Trace::Slice slice{activity.at("lane"), activity.at("name"), span.at(2), span.at(3), Json::object()};
        if (layer != Span::kNoLayer) slice.arguments["layer"] = layer;
        if (slice.name == name(Activity::kLayer)) slice.name += fmt::format(" {}", layer);
        if (slice.end > slice.begin) slices.push_back(std::move(slice));
      }
    }
  }
  return Trace().text(std::move(slices));
}

}  // namespace moraine::profile
