#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "app/http/memory_budget.h"
#include "app/http/socket.h"

namespace moraine::http {

// What a server's exchanges share.
struct Commons {
  MemoryBudget memory;
  std::atomic<bool> draining = false;  // new requests are refused
};

// One request and its reply, as blocking calls on one thread at a time. Any of them may throw Disconnected. Reading and
// waiting throw an HttpError for a request that is malformed, too large or too slow, and when the server stops. A reply
// can still be sent after an HttpError.
class Exchange {
 public:
  // `buffer` holds what has been received and not yet parsed, and is left holding the start of the next request.
  Exchange(Socket& socket, std::string& buffer, Commons& commons);
  ~Exchange();

  void read_head();
  // Empty until read_head() succeeds.
  const std::string& method() const;
  // Percent-decoded, with no query. A request that is refused has one too, if its first line was read.
  const std::string& path() const;
  // A parameter of the query, decoded; empty if there is none.
  std::string query(std::string_view name) const;
  std::optional<std::string_view> header(std::string_view name) const;

  // A request that is answered without this call never has its body taken in. Memory is reserved for it first.
  std::string read_body();

  // The request holds reserved() bytes of the budget, until it reserves another amount or ends.
  const MemoryBudget& budget() const;
  size_t reserved() const;
  // Waits until the request holds `bytes` in all. False at the deadline. Throws TooLarge, or Crowded if it is refused.
  bool reserve_by(Clock::time_point deadline, size_t bytes, MemoryBudget::Use use);
  // Throws Crowded once it has waited for as long as a client may be left with no reply.
  void reserve(size_t bytes, MemoryBudget::Use use);
  bool try_reserve(size_t bytes, MemoryBudget::Use use);

  void set_header(std::string_view name, std::string_view value);
  void reply(int status, std::string_view content_type, std::string_view body);

  // A reply with status 200 whose parts are sent as they come.
  void begin_stream(std::string_view content_type);
  // `on_stall` is as for Socket::send.
  void write(std::string_view part, const std::function<void()>& on_stall = {});
  void end_stream();

  // As Socket::wait() and Socket::check().
  bool wait(const Wakeup& wakeup, Clock::time_point deadline);
  void check() const;

  // 0 until a reply has begun.
  int status() const;
  // Whether the reply is complete and the connection can carry another request.
  bool keeps_alive() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace moraine::http
