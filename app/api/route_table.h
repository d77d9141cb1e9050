#pragma once

#include "app/api/routes.h"

// Which handler serves which path, and what to tell a client whose path has none.
namespace moraine::api {

struct Route {
  std::string_view method;
  std::string_view path;
  void (*handle)(const Call&);
  Purpose purpose = Purpose::kGenerate;
  bool is_prefix = false;
};

// Null if there is none.
const Route* find_route(std::string_view path);

// The message of a 404. It gives a hint only where the hint is known to apply.
std::string explain_missing_route(std::string_view path);

// Whether the route is llama-server's own, and so has its form of error.
bool is_llama_server_route(const Route& route);

}  // namespace moraine::api
