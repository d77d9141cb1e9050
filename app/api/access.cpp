#include "app/api/access.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <memory>

#include "core/ascii.h"
#include "core/error.h"
#include "io/crypto.h"

namespace moraine::api {
namespace {

// Of "name", "name:port" or "[address]:port".
std::string without_port(const std::string& host) {
  return host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':'));
}

// Any site can point its own name at this machine (DNS rebinding), and a browser then takes the server for a part of
// that site. No site can do so with these names.
bool is_own_name(const std::string& name, const Config::Server& settings) {
  return http::is_address(name) || name == "localhost" || name == ascii::lower(settings.host);
}

bool is_own_origin(const std::string& origin, const std::string& host, const Config::Server& settings) {
  return origin == "http://" + host && is_own_name(without_port(host), settings);
}

bool is_loopback_address(const sockaddr* address) {
  if (address->sa_family == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  const in6_addr& wide = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&wide) || (IN6_IS_ADDR_V4MAPPED(&wide) && wide.s6_addr[12] == IN_LOOPBACKNET);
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

bool is_loopback(const std::string& host) {
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, nullptr, &found) != 0) return false;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (!is_loopback_address(each->ai_addr)) return false;
  }
  return true;
}

void check_host(const http::Exchange& exchange, const Config::Server& settings) {
  const std::string_view sent = exchange.header("host").value_or("");
  if (sent.empty()) return;  // Every browser sends one.
  const std::string name = without_port(ascii::lower(sent));
  const auto has_name = [&](const std::string& origin) {
    return origin == "*" || without_port(origin.substr(origin.find("://") + 3)) == name;
  };
  if (is_own_name(name, settings) || std::ranges::any_of(settings.allowed_origins, has_name)) return;
  throw http::HttpError(403, fmt::format("Host {} is not this server's: use its address or localhost, list the host in "
                                         "server.allowed_origins, or set server.api_key",
                                         quote(sent)));
}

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
    throw http::HttpError(403, fmt::format("Origin {} is not in server.allowed_origins", quote(*sent)));
  }
}

void answer_preflight(http::Exchange& exchange) {
  exchange.set_header("Access-Control-Allow-Methods", "GET, HEAD, POST");
  exchange.set_header("Access-Control-Allow-Headers",
                      exchange.header("access-control-request-headers").value_or("authorization, content-type"));
  exchange.set_header("Access-Control-Max-Age", "600");
  exchange.reply(204, {}, {});
}

std::string_view check_api_key(http::Exchange& exchange, const std::vector<std::string>& keys) {
  if (keys.empty()) return {};
  const std::string_view authorization = exchange.header("authorization").value_or("");
  const std::string password = basic_password(authorization);
  const std::array<std::string_view, 3> guesses = {bearer_token(authorization), password,
                                                   exchange.header("x-api-key").value_or("")};
  for (const std::string_view guess : guesses) {
    const auto key = std::ranges::find_if(keys, [&](const std::string& each) { return equals_secret(guess, each); });
    if (key != keys.end()) return *key;
  }
  const bool is_page = exchange.path() == "/" || exchange.path() == "/chat";
  exchange.set_header("WWW-Authenticate", is_page ? R"(Basic realm="Moraine", charset="UTF-8")" : "Bearer");
  throw http::HttpError(401,
                        "the API key is missing or wrong: send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
}

}  // namespace moraine::api
