#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"

// Single HTTP exchanges, through libcurl.
namespace moraine::hub {

struct Url {
  std::string text;
  std::string origin;  // scheme, host and port. Unlike `text` it holds no password or signature, so it may be shown

  // Nothing unless it is HTTP or HTTPS. `reference` may be relative to `base`.
  static std::optional<Url> parse(const std::string& reference, const std::string& base = {});
};

// Every byte but letters, digits, "-._~" and those in `kept` as %XX.
std::string url_encode(std::string_view text, std::string_view kept = {});

// No usable answer, for a reason that is not the user's request.
class Unavailable : public Error {
 public:
  Unavailable(const std::string& message, bool may_pass, std::optional<uint64_t> seconds = {})
      : Error(Fault::kInternal, message), transient(may_pass), wait(seconds) {}

  bool transient;
  std::optional<uint64_t> wait;  // the seconds that the server asked for
};

struct Response {
  Url url;
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string body;                            // unless a Request's `receive` took it

  // Empty if absent.
  std::string header(const std::string& name) const;
  bool succeeded() const { return status >= 200 && status < 300; }
};

struct Request {
  bool head = false;
  std::optional<std::string> post;  // text to send; without it, the method is GET or HEAD
  std::vector<std::string> headers;
  // For the body of a success: `begin` comes before the first piece, and `receive` says whether it wants more.
  std::function<void(const Response&)> begin;
  std::function<bool(std::string_view)> receive;
  // Is asked at least once a second, and ends the exchange by returning true. The Response is then what had come.
  std::function<bool()> is_cancelled;
};

struct HttpOptions {
  bool is_direct = false;  // whatever proxy the environment names
  std::string http_proxy;  // only where libcurl would not find it by itself
  std::string ca_file, ca_folder;
  long reply_timeout = 0, download_timeout = 0;  // seconds without a byte; the second is for a Request with `receive`
};

// Keeps connections open between exchanges.
class Http {
 public:
  explicit Http(HttpOptions options);

  // Follows no redirect. Throws Unavailable, or what a callback threw.
  Response send(const Url& url, const Request& request);

 private:
  HttpOptions options_;
  std::shared_ptr<void> handle_;
  bool answered_ = false;
};

}  // namespace moraine::hub
