#include "app/cli/server_client.h"

#include <algorithm>

namespace moraine::cli {
namespace {

// A server that listens on every address is asked on loopback.
std::string own_server_url(const Config::Server& settings) {
  const std::string& host = settings.host;
  if (host == "0.0.0.0") return fmt::format("http://127.0.0.1:{}", settings.port);
  if (host.find(':') == std::string::npos) return fmt::format("http://{}:{}", host, settings.port);
  return fmt::format("http://[{}]:{}", host == "::" ? "::1" : host, settings.port);
}

std::string base_of(std::string_view url) {
  if (url.ends_with('/')) url.remove_suffix(1);
  if (url.ends_with("/v1")) url.remove_suffix(3);
  return fmt::format("{}{}", url.find("://") == std::string_view::npos ? "http://" : "", url);
}

const Json& member_at(const Json& object, const char* pointer) {
  static const Json kAbsent;
  const Json::json_pointer path(pointer);
  return object.contains(path) ? object[path] : kAbsent;
}

Json json_in(const hub::Response& response) { return parse_json_object(response.body, "the server's reply"); }

}  // namespace

std::string text_at(const Json& object, const char* pointer) {
  const Json& member = member_at(object, pointer);
  return member.is_string() ? member.get<std::string>() : "";
}

double number_at(const Json& object, const char* pointer) {
  const Json& member = member_at(object, pointer);
  return member.is_number() ? std::clamp(member.get<double>(), 0.0, 0x1p53) : 0;
}

Json list_at(const Json& object, const char* pointer) {
  const Json& member = member_at(object, pointer);
  return member.is_array() ? member : Json::array();
}

ServerError ServerError::from_body(Fault fault, std::string_view lead, const Json& body) {
  constexpr size_t kLongest = 1000;
  const std::string message = text_at(body, "/error/message") + text_at(body, "/error");
  return {fault, fmt::format("{}{}{}", lead, message.empty() ? "" : ": ", message.substr(0, kLongest)),
          text_at(body, "/error/code")};
}

ServerClient::ServerClient(std::string_view url, const Config::Server& settings, long patience)
    : base_(url.empty() ? own_server_url(settings) : base_of(url)),
      api_key_(settings.api_keys.empty() ? "" : settings.api_keys.front()),
      http_({.is_direct = true, .reply_timeout = patience, .download_timeout = patience}) {
  const std::optional<hub::Url> parsed = hub::Url::parse(base_);
  if (!parsed) bad_input("the URL is {}; expected http://HOST:PORT", quote(url.empty() ? base_ : url));
  origin_ = parsed->origin;
}

Json ServerClient::get(std::string_view path) { return json_in(send(path, {})); }

Json ServerClient::post(std::string_view path, const Json& body) {
  return json_in(send(path, {.post = to_text(body)}));
}

void ServerClient::stream(std::string_view path, const Json& body, const std::function<void(std::string_view)>& receive,
                          std::function<bool()> is_cancelled) {
  const auto take = [&](std::string_view piece) {
    receive(piece);
    return true;
  };
  send(path, {.post = to_text(body), .receive = take, .is_cancelled = std::move(is_cancelled)});
}

hub::Response ServerClient::send(std::string_view path, hub::Request request) {
  if (request.post) request.headers.emplace_back("Content-Type: application/json");
  if (!api_key_.empty()) request.headers.push_back("Authorization: Bearer " + api_key_);
  hub::Response response;
  try {
    response = http_.send(hub::Url::parse(base_ + std::string(path)).value(), request);
  } catch (const hub::Unavailable& failure) {
    throw ServerError(Fault::kInternal, fmt::format("{}; is `moraine serve` running there?", failure.what()));
  }
  const long status = response.status;
  if (response.succeeded() || (request.is_cancelled && request.is_cancelled())) return response;
  if (status == 401) {
    throw ServerError(Fault::kBadInput,
                      "the server wants its API key: give its --config file, or --set server.api_key=KEY");
  }
  Json body;
  try {
    body = json_in(response);
  } catch (const Error&) {
    if (status == 404)
      throw ServerError(Fault::kBadInput, fmt::format("{} has no {}: is it a Moraine server?", origin_, path));
  }
  throw ServerError::from_body(status < 500 ? Fault::kBadInput : Fault::kInternal,
                               fmt::format("the server answered {}", status), body);
}

}  // namespace moraine::cli
