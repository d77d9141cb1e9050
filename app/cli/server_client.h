// Requests to a running server, for the commands that take --url.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "hub/http.h"
#include "io/config/config.h"
#include "io/json.h"

namespace moraine::cli {

// A request that the server refused or did not answer. Another may well succeed.
struct ServerError : Error {
  ServerError(Fault fault, const std::string& message, std::string error_code = {})
      : Error(fault, message), code(std::move(error_code)) {}

  // `body` is in the form of OpenAI's errors or of Ollama's.
  static ServerError from_body(Fault fault, std::string_view lead, const Json& body);

  std::string code;  // such as "context_length_exceeded"; may be empty
};

// It sends the first of the settings' API keys, uses no proxy and follows no redirect. Failures are ServerErrors.
class ServerClient {
 public:
  // `url` may lack its scheme, and may end in /v1, as clients' settings do. If it is empty, the server is the one that
  // `settings` describe. `patience` is the seconds that it may be silent for.
  ServerClient(std::string_view url, const Config::Server& settings, long patience);

  // Without any password, so that it may be shown.
  const std::string& origin() const { return origin_; }

  Json get(std::string_view path);
  Json post(std::string_view path, const Json& body);
  // Gives `receive` the reply in pieces, until it ends or `is_cancelled`.
  void stream(std::string_view path, const Json& body, const std::function<void(std::string_view)>& receive,
              std::function<bool()> is_cancelled);

 private:
  hub::Response send(std::string_view path, hub::Request request);

  std::string base_, origin_, api_key_;
  hub::Http http_;
};

// The member at a JSON pointer, or an empty one if there is none of that type: a server may send anything. A number is
// kept between 0 and 2^53.
std::string text_at(const Json& object, const char* pointer);
double number_at(const Json& object, const char* pointer);
Json list_at(const Json& object, const char* pointer);

}  // namespace moraine::cli
