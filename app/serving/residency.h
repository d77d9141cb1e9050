#pragma once

#include <condition_variable>
#include <exception>
#include <list>
#include <thread>

#include "app/serving/lineup.h"
#include "app/wakeup.h"

namespace moraine::serving {

// How long a model stays loaded after its last request.
using KeepAlive = Clock::duration;
inline constexpr KeepAlive kForever = KeepAlive::max();

// Which models are loaded. A request takes a *lease* on its model, which stays loaded until the last lease ends. A
// lease on a model that is not loaded waits in one line, first come, first served, for the *loader thread*. If the
// newcomer does not keep up beside the loaded models (see company.h), that thread marks some as *leaving*, the idle and
// the least recently used first. They finish the requests that they have, and later ones join the line. Then they are
// unloaded.
//
// Any thread may call the methods.
class Residency {
  struct Resident;
  struct Ticket;

 public:
  struct Listeners {
    // After a load, with the memory for requests and the connections that the loaded models' plans have.
    std::function<void(uint64_t request_bytes, int connections)> on_load;
    // Only a new process can go on: see failure().
    std::function<void()> on_failure;
  };

  class Lease {
   public:
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    // Throws what the load threw.
    bool is_ready();
    // Until it is ready: set once it is, or once the load has failed.
    const Wakeup& wakeup() const;
    Engine& engine() const;

   private:
    friend Residency;
    Lease(Residency& owner, std::list<Ticket>::iterator ticket) : owner_(owner), ticket_(ticket) {}

    Residency& owner_;
    const std::list<Ticket>::iterator ticket_;
  };

  struct Loaded {
    ServedModel* model = nullptr;
    KeepAlive time_left = kForever;
  };

  // Plans the models together. Those of the settings that fit so are then loaded, which throws only for the main one.
  Residency(Lineup& lineup, Listeners listeners);
  // No lease may be left.
  ~Residency();

  // `open` is the model's. Once the lease is ready, `keep_alive` replaces the model's own, which starts as kForever.
  std::unique_ptr<Lease> lease(ServedModel& model, std::shared_ptr<OpenModel> open,
                               std::optional<KeepAlive> keep_alive);
  // For looking at a model, which counts as no use of it. Null unless it is loaded.
  std::unique_ptr<Lease> watch(const ServedModel& model);

  // Unloads a model as soon as it is idle.
  void stop(const ServedModel& model);
  // Whether it is idle, and its time is up, but its memory is not yet free.
  bool is_stopping(const ServedModel& model) const;
  // The one that was used last comes first.
  std::vector<Loaded> loaded() const;

  // Why a GPU can no longer be used; null while all can.
  std::exception_ptr failure() const;
  // From now on no model is loaded, and no listener hears of a load that is under way.
  void refuse_loads();
  // Unloads every model. No lease may be left. Returns false if a load is under way, which the destructor would wait
  // for.
  bool close();

 private:
  struct Resident {
    ServedModel* model;
    std::shared_ptr<OpenModel> open;
    Footprint footprint;
    int leases = 0;
    int watches = 0;
    bool is_leaving = false;
    KeepAlive keep_alive = kForever;
    Clock::time_point last_used = Clock::now();

    KeepAlive time_left() const;
    bool is_free() const { return leases + watches == 0; }
    bool has_expired() const { return time_left() <= KeepAlive::zero() && leases == 0; }
  };
  struct Ticket {
    ServedModel* model;
    std::shared_ptr<OpenModel> open;
    std::optional<KeepAlive> keep_alive;
    bool only_watches = false;
    Resident* resident = nullptr;  // once it is ready
    std::exception_ptr failure;
    std::optional<Wakeup> wakeup;

    bool waits() const { return resident == nullptr && !failure; }
  };
  using Lock = std::unique_lock<std::mutex>;

  void work();
  void serve_line(Lock& lock, ServedModel& model, const std::shared_ptr<OpenModel>& open);
  bool make_room(Lock& lock, ServedModel& model, const Engine& engine, Company& company);
  bool evict(Lock& lock, const ServedModel& newcomer, const std::vector<const ServedModel*>& leavers);
  void load(Lock& lock, ServedModel& model, const std::shared_ptr<OpenModel>& open, const Company& company);
  void unload(Lock& lock, const ServedModel& model, std::string_view why);
  void grant(Ticket& ticket, Resident& resident);
  void note_failure(std::exception_ptr failure);
  Resident* find(const ServedModel& model);
  bool is_wanted(const ServedModel& model) const;
  Footprint room_kept_from(const ServedModel& newcomer);

  Lineup& lineup_;
  const Listeners listeners_;

  mutable std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::list<Resident> residents_;
  std::list<Ticket> tickets_;  // one for each lease, oldest first
  const ServedModel* unloading_ = nullptr;
  bool is_loading_ = false;
  bool closing_ = false;
  std::exception_ptr failure_;

  std::thread thread_;
};

}  // namespace moraine::serving
