#include "app/serving/residency.h"

#include <algorithm>

#include "core/check.h"
#include "core/log.h"
#include "engine/devices.h"
#include "engine/self_test/tested_gpu.h"

namespace moraine::serving {
namespace {

// Lets go of a lock for as long as it lives.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  std::unique_lock<std::mutex>& lock_;
};

Machine whole_machine(const Lineup& lineup) { return Devices(lineup.config(), {}, {}, lineup.runtime()).machine(); }

}  // namespace

Residency::Lease::~Lease() {
  std::shared_ptr<OpenModel> open;  // It may be the last, and is freed outside the lock.
  const std::lock_guard lock(owner_.mutex_);
  Resident* resident = ticket_->resident;
  if (resident != nullptr) --(ticket_->only_watches ? resident->watches : resident->leases);
  if (resident != nullptr && !ticket_->only_watches) resident->last_used = Clock::now();
  const bool is_awaited = resident == nullptr || resident->is_leaving || resident->keep_alive != kForever;
  open = std::move(ticket_->open);
  owner_.tickets_.erase(ticket_);
  if (is_awaited) owner_.changed_.notify_all();
}

bool Residency::Lease::is_ready() {
  const std::lock_guard lock(owner_.mutex_);
  if (ticket_->failure) std::rethrow_exception(ticket_->failure);
  if (ticket_->resident != nullptr) ticket_->wakeup.reset();
  return ticket_->resident != nullptr;
}

const Wakeup& Residency::Lease::wakeup() const { return ticket_->wakeup.value(); }

Engine& Residency::Lease::engine() const { return ticket_->open->engine; }

KeepAlive Residency::Resident::time_left() const {
  return keep_alive == kForever || leases > 0 ? keep_alive : keep_alive - (Clock::now() - last_used);
}

Residency::Residency(Lineup& lineup, Listeners listeners) : lineup_(lineup), listeners_(std::move(listeners)) {
  const bool is_alone = lineup.is_configured() && lineup.all().size() == 1;
  const std::vector<ServedModel*> companions =
      is_alone ? std::vector<ServedModel*>() : lineup.plan_together(whole_machine(lineup));
  if (lineup.is_configured()) {
    Lock lock(mutex_);
    for (ServedModel* model : companions) {
      try {
        load(lock, *model, model->open(), {model->avoided, model->most_kv_tokens});
      } catch (const Error& error) {
        log::warning("the model {} cannot be loaded: {}", quote(model->name()), error.what());
        model->room.reset();
      }
    }
    load(lock, *lineup.main(), lineup.main()->open(), {});
    for (ServedModel* model : lineup.all()) {
      if (find(*model) != nullptr || !model->has_opened()) continue;
      log::info("{} does not fit beside the others, and is loaded when it is asked for", quote(model->name()));
    }
  }
  thread_ = std::thread([this] { work(); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a broken invariant throws here, and that ends the program.
Residency::~Residency() {
  close();
  thread_.join();
}

void Residency::refuse_loads() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

bool Residency::close() {
  refuse_loads();
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return unloading_ == nullptr; });
  while (!residents_.empty()) unload(lock, *residents_.front().model, {});
  return !is_loading_;
}

std::unique_ptr<Residency::Lease> Residency::lease(ServedModel& model, std::shared_ptr<OpenModel> open,
                                                   std::optional<KeepAlive> keep_alive) {
  Ticket ticket{&model, std::move(open), keep_alive};
  const std::lock_guard lock(mutex_);
  if (Resident* resident = find(model); resident != nullptr && !resident->is_leaving && !resident->has_expired()) {
    grant(ticket, *resident);
  } else {
    ticket.wakeup.emplace();
    changed_.notify_all();
  }
  return std::unique_ptr<Lease>(new Lease(*this, tickets_.insert(tickets_.end(), std::move(ticket))));
}

std::unique_ptr<Residency::Lease> Residency::watch(const ServedModel& model) {
  const std::lock_guard lock(mutex_);
  Resident* resident = find(model);
  if (resident == nullptr || resident->has_expired()) return nullptr;
  ++resident->watches;
  Ticket ticket{.model = resident->model, .open = resident->open, .only_watches = true, .resident = resident};
  return std::unique_ptr<Lease>(new Lease(*this, tickets_.insert(tickets_.end(), std::move(ticket))));
}

void Residency::grant(Ticket& ticket, Resident& resident) {
  MORAINE_CHECK(ticket.open == resident.open, "a request was prepared for another opening of its model");
  ticket.resident = &resident;
  ++resident.leases;
  resident.keep_alive = ticket.keep_alive.value_or(resident.keep_alive);
  if (ticket.wakeup) ticket.wakeup->set();
}

void Residency::stop(const ServedModel& model) {
  const std::lock_guard lock(mutex_);
  if (Resident* resident = find(model)) resident->keep_alive = KeepAlive::zero();
  changed_.notify_all();
}

bool Residency::is_stopping(const ServedModel& model) const {
  const std::lock_guard lock(mutex_);
  const auto resident = std::ranges::find(residents_, &model, &Resident::model);
  return unloading_ == &model || (resident != residents_.end() && resident->has_expired());
}

std::vector<Residency::Loaded> Residency::loaded() const {
  const std::lock_guard lock(mutex_);
  std::vector<const Resident*> sorted;
  for (const Resident& resident : residents_) {
    if (!resident.has_expired()) sorted.push_back(&resident);
  }
  std::ranges::sort(sorted, std::greater(),
                    [](const Resident* one) { return std::pair(one->leases > 0, one->last_used); });
  std::vector<Loaded> all;
  all.reserve(sorted.size());
  for (const Resident* resident : sorted) all.push_back({resident->model, resident->time_left()});
  return all;
}

std::exception_ptr Residency::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Residency::note_failure(std::exception_ptr failure) {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::move(failure);
  }
  listeners_.on_failure();
}

Residency::Resident* Residency::find(const ServedModel& model) {
  const auto found = std::ranges::find(residents_, &model, &Resident::model);
  return found == residents_.end() ? nullptr : &*found;
}

bool Residency::is_wanted(const ServedModel& model) const {
  return !closing_ &&
         std::ranges::any_of(tickets_, [&](const Ticket& each) { return each.model == &model && each.waits(); });
}

void Residency::work() {
  Lock lock(mutex_);
  while (!closing_) {
    const auto expired =
        std::ranges::find_if(residents_, [](const Resident& one) { return one.has_expired() && one.is_free(); });
    const auto next = std::ranges::find_if(tickets_, &Ticket::waits);
    if (expired != residents_.end()) {
      unload(lock, *expired->model, "as keep_alive asked");
    } else if (next != tickets_.end()) {
      serve_line(lock, *next->model, std::shared_ptr(next->open));
    } else {
      KeepAlive soonest = std::chrono::hours(24);
      for (const Resident& resident : residents_) {
        if (resident.is_free()) soonest = std::min(soonest, resident.time_left());
      }
      changed_.wait_for(lock, soonest);
    }
  }
}

// Answers every lease that waits for the model, unless they all go away first. A plan for the open GPU may differ a
// little from the one that chose the leavers, so a model that proves not to fit gets a second try alone.
void Residency::serve_line(Lock& lock, ServedModel& model, const std::shared_ptr<OpenModel>& open) {
  std::exception_ptr failure;
  try {
    Company company{.most_kv_tokens = model.most_kv_tokens};
    while (find(model) == nullptr) {
      if (!make_room(lock, model, open->engine, company)) return;
      try {
        load(lock, model, open, company);
      } catch (const Error& error) {
        if (error.fault() != Fault::kDoesNotFit || residents_.empty()) throw;
        log::warning("{} does not fit beside the loaded models after all: {}", quote(model.name()), error.what());
        std::vector<const ServedModel*> all;
        for (const Resident& resident : residents_) all.push_back(resident.model);
        if (!evict(lock, model, all)) return;
      }
      if (closing_) return;
    }
  } catch (const RestartNeeded&) {
    failure = std::current_exception();
    const Unlocked unlocked(lock);
    note_failure(failure);
  } catch (const std::exception& error) {
    failure = std::current_exception();
    log::error("the model {} cannot be loaded: {}", quote(model.name()), error.what());
    const Unlocked unlocked(lock);
    model.hold_open(false);
  }
  for (Ticket& ticket : tickets_) {
    if (ticket.model != &model || !ticket.waits()) continue;
    if (!failure) grant(ticket, *find(model));
    ticket.failure = failure;
    ticket.wakeup.value().set();
  }
}

// For the companions that are not loaded.
Footprint Residency::room_kept_from(const ServedModel& newcomer) {
  Footprint room;
  for (const ServedModel* companion : lineup_.companions()) {
    if (find(*companion) == nullptr) room += companion->room.value_or(Footprint());
  }
  return newcomer.info().kind == ModelKind::kChat && !newcomer.room ? room : Footprint();
}

// Returns false if the model is no longer wanted. Throws if it would not fit even alone, before any other model leaves.
bool Residency::make_room(Lock& lock, ServedModel& model, const Engine& engine, Company& company) {
  std::vector<Resident> order(residents_.begin(), residents_.end());
  std::ranges::sort(order, {}, [](const Resident& one) {
    return std::tuple(one.model->room.has_value(), one.leases > 0, one.last_used);
  });
  company.taken = room_kept_from(model);
  if (order.empty() && company.taken.host == 0) return true;

  std::vector<const ServedModel*> leavers;
  {
    const Unlocked unlocked(lock);
    const Machine machine = whole_machine(lineup_);
    const Fit alone = engine.fit(in_company(machine, {.most_kv_tokens = company.most_kv_tokens}));
    const Fitter fitter = fitter_for(engine, machine, company.most_kv_tokens);
    if (company.taken.host > 0 && !keeps_up(fitter(company.taken), alone)) company.taken = {};
    std::vector<Footprint> footprints(order.size());
    std::ranges::transform(order, footprints.begin(), &Resident::footprint);
    const Fitter beside_room = [&](const Footprint& taken) { return fitter(taken + company.taken); };
    for (const size_t i : choose_leavers(beside_room, alone, footprints)) leavers.push_back(order[i].model);
    order.clear();
  }
  return evict(lock, model, leavers);
}

// None goes until all are idle, so a newcomer that is given up costs nothing.
bool Residency::evict(Lock& lock, const ServedModel& newcomer, const std::vector<const ServedModel*>& leavers) {
  for (Resident& resident : residents_) resident.is_leaving = std::ranges::count(leavers, resident.model) > 0;
  changed_.wait(lock, [&] {
    return !is_wanted(newcomer) ||
           std::ranges::none_of(residents_, [](const Resident& one) { return one.is_leaving && !one.is_free(); });
  });
  const std::string why = "to make room for " + quote(newcomer.name());
  for (const ServedModel* leaver : leavers) {
    changed_.wait(lock, [&] { return !is_wanted(newcomer) || find(*leaver)->is_free(); });
    if (is_wanted(newcomer)) unload(lock, *leaver, why);
  }
  for (Resident& resident : residents_) resident.is_leaving = false;
  return is_wanted(newcomer);
}

void Residency::load(Lock& lock, ServedModel& model, const std::shared_ptr<OpenModel>& open, const Company& company) {
  Engine& engine = open->engine;
  Footprint footprint;
  is_loading_ = true;
  const std::exception_ptr failure = first_failure({[&] {
    const Unlocked unlocked(lock);
    footprint = engine.load(company);
    model.note_load(engine);
    engine.on_device_lost(
        [this, &engine] { note_failure(std::make_exception_ptr(Error(Fault::kInternal, engine.status().fault))); });
  }});
  is_loading_ = false;
  if (failure) std::rethrow_exception(failure);
  if (closing_) {
    const Unlocked unlocked(lock);
    return engine.unload();
  }
  residents_.push_back({&model, open, footprint});

  // An encoder's plan has memory for requests only while no decoder's does.
  uint64_t of_decoders = 0;
  for (const Resident& resident : residents_) {
    if (const EngineInfo info = resident.model->info(); info.kind == ModelKind::kChat)
      of_decoders += info.request_bytes;
  }
  const EngineInfo info = engine.info();
  listeners_.on_load(of_decoders > 0 ? of_decoders : info.request_bytes, info.connections);
}

void Residency::unload(Lock& lock, const ServedModel& model, std::string_view why) {
  const auto resident = std::ranges::find(residents_, &model, &Resident::model);
  MORAINE_CHECK(resident != residents_.end() && resident->is_free(), "a model is unloaded while it is in use");
  std::shared_ptr<OpenModel> open = std::move(resident->open);
  residents_.erase(resident);
  unloading_ = &model;
  {
    const Unlocked unlocked(lock);
    open->engine.unload();
    open.reset();
    if (!why.empty()) log::info("unloaded {}, {}", quote(model.name()), why);
  }
  unloading_ = nullptr;
  changed_.notify_all();
}

}  // namespace moraine::serving
