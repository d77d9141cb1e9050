#include "app/web/pages.h"

namespace moraine::web {

constexpr std::string_view kReportPage =
#include <generated/report.inc>
    ;
constexpr std::string_view kDashboardPage =
#include <generated/dashboard.inc>
    ;
constexpr std::string_view kChatPage =
#include <generated/chat.inc>
    ;

std::string with_data(std::string_view page, const Json& data) {
  constexpr std::string_view kPlace = "{{data}}";
  const size_t at = page.find(kPlace);
  return (std::string(page.substr(0, at)) + to_tagless_text(data)).append(page.substr(at + kPlace.size()));
}

}  // namespace moraine::web
