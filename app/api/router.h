#pragma once

#include <atomic>
#include <memory>

#include "app/api/routes.h"
#include "io/config/config.h"

namespace moraine::api {

// The HTTP server's one handler, for OpenAI's, Anthropic's, Ollama's and llama-server's APIs. It takes a request
// through the checks of Host, Origin and API key to its route (route_table.h), and logs it. A route replies or throws,
// and what it throws becomes an error in the form of the client's protocol.
//
// handle() runs on the connections' threads, many at once. The server listens while the model loads, so open() comes
// from the loading thread while requests are already being handled.
class Router {
 public:
  explicit Router(Config::Server settings);

  // Until this call every route answers 503. Both must outlive the requests.
  void open(serving::Lineup& lineup, serving::Residency& residency);

  // Safe from many threads.
  void handle(http::Exchange& exchange) const;

 private:
  void dispatch(http::Exchange& exchange, std::string& log_note) const;

  Config::Server settings_;
  bool checks_host_;
  // open() sets the first before the second, so a thread that sees the second may read both with no lock.
  serving::Lineup* lineup_ = nullptr;
  std::atomic<serving::Residency*> residency_ = nullptr;
};

}  // namespace moraine::api
