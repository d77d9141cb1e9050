#include <algorithm>

#include "app/profile/views.h"
#include "app/web/pages.h"

namespace moraine::profile {
namespace {

// Of the steps with the most tokens, the one of median length; null if there are none.
Json typical(const Json& steps) {
  std::vector<const Json*> fullest;
  for (const Json& step : steps) {
    if (!fullest.empty() && step.at("tokens") > fullest[0]->at("tokens")) fullest.clear();
    if (fullest.empty() || step.at("tokens") == fullest[0]->at("tokens")) fullest.push_back(&step);
  }
  std::ranges::sort(fullest, {},
                    [](const Json* step) { return step->at("end").get<double>() - step->at("begin").get<double>(); });
  return fullest.empty() ? Json() : *fullest[fullest.size() / 2];
}

}  // namespace

std::string as_page(const Json& document) {
  const Json& steps = document.at("steps");
  const Json data = {{"summary", document.at("summary")},
                     {"detail", document.at("detail")},
                     {"steps", {{"decode", typical(steps.at("decode"))}, {"prefill", typical(steps.at("prefill"))}}}};
  return web::with_data(web::kReportPage, data);
}

}  // namespace moraine::profile
