#pragma once

#include "io/json.h"

// The pages of this folder, each joined to its style and scripts when the program is built.
namespace moraine::web {

extern const std::string_view kReportPage;
extern const std::string_view kDashboardPage;
extern const std::string_view kChatPage;  // takes no data

// The page with `data` in it, which stays data whatever its strings hold.
std::string with_data(std::string_view page, const Json& data);

}  // namespace moraine::web
