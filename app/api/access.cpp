#include "app/api/access.h"

#include <algorithm>

#include "app/api/base64.h"
#include "core/ascii.h"
#include "core/error.h"

namespace moraine::api {
namespace {

// Any site can point its own name at this machine (DNS rebinding), and its pages then send an Origin that equals the
// Host. So that equality is trusted only for addresses, localhost and the configured name.
bool is_own_origin(const std::string& origin, const std::string& host, const Config::Server& settings) {
  if (origin != "http://" + host) return false;
  const std::string name = host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':'));
  return http::is_address(name) || name == "localhost" || name == ascii::lower(settings.host);
}

// The time taken depends on the length of the guess alone. `key` is not empty.
bool matches(std::string_view guess, std::string_view key) {
  volatile size_t difference = guess.size() ^ key.size();
  for (size_t i = 0; i < guess.size(); ++i) {
    difference = difference | static_cast<unsigned char>(guess[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  if (ascii::lower(authorization.substr(0, kScheme.size())) != kScheme) return {};
  return ascii::trim(authorization.substr(kScheme.size()));
}

// What a browser sends once its user has typed the key as a password, under any name.
std::string basic_password(std::string_view authorization) {
  constexpr std::string_view kScheme = "basic ";
  if (ascii::lower(authorization.substr(0, kScheme.size())) != kScheme) return {};
  const std::string decoded = from_base64(ascii::trim(authorization.substr(kScheme.size())));
  const size_t colon = decoded.find(':');
  return colon == std::string::npos ? "" : decoded.substr(colon + 1);
}

}  // namespace

void check_origin(http::Exchange& exchange, const Config::Server& settings) {
  exchange.set_header("Vary", "Origin");
  const std::optional<std::string_view> sent = exchange.header("origin");
  if (!sent) return;
  const std::string origin = ascii::lower(*sent);
  const auto allows = [&](const std::string& allowed) { return allowed == "*" || allowed == origin; };
  if (std::ranges::any_of(settings.allowed_origins, allows)) {
    exchange.set_header("Access-Control-Allow-Origin", *sent);
    exchange.set_header("Access-Control-Expose-Headers", "Retry-After, Moraine-Dropped-Messages");
  } else if (!is_own_origin(origin, ascii::lower(exchange.header("host").value_or("")), settings)) {
    throw http::Refusal(403, fmt::format("Origin {} is not in server.allowed_origins", quote(*sent)));
  }
}

void answer_preflight(http::Exchange& exchange) {
  exchange.set_header("Access-Control-Allow-Methods", "GET, HEAD, POST");
  exchange.set_header("Access-Control-Allow-Headers",
                      exchange.header("access-control-request-headers").value_or("authorization, content-type"));
  exchange.set_header("Access-Control-Max-Age", "600");
  exchange.reply(204, {}, {});
}

void check_api_key(http::Exchange& exchange, std::string_view key) {
  const std::string_view authorization = exchange.header("authorization").value_or("");
  if (key.empty() || matches(bearer_token(authorization), key) || matches(basic_password(authorization), key) ||
      matches(exchange.header("x-api-key").value_or(""), key)) {
    return;
  }
  exchange.set_header("WWW-Authenticate",
                      exchange.path() == "/" ? R"(Basic realm="Moraine", charset="UTF-8")" : "Bearer");
  throw http::Refusal(401,
                      "the API key is missing or wrong: send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
}

}  // namespace moraine::api
