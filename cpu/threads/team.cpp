#include "cpu/threads/team.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "core/clock.h"
#include "core/host_device.h"
#include "core/spin.h"
#include "cpu/threads/numa.h"
#include "cpu/threads/poller.h"

namespace moraine::cpu {
namespace {

// Longer than the gaps within and between steps, and too short to show in an idle server's load.
constexpr auto kQuietSpell = std::chrono::milliseconds(20);
// Longer than the gaps between the jobs of one op.
constexpr auto kShortSpell = std::chrono::microseconds(200);

// Some consecutive items of a job.
struct alignas(128) Queue {
  // The count of items not yet taken. Taking one is a decrement that finds a positive value, and only then are the
  // fields below read: they cannot change while that item is unfinished. Latecomers drive the count negative, which the
  // next job overwrites.
  std::atomic<int> untaken = 0;
  int end = 0;
  const void* body = nullptr;
  void (*call)(const void*, int, int) = nullptr;

  bool has_items() const { return untaken.load(std::memory_order_relaxed) > 0; }

  // Runs items until none is left, and returns how many this member ran.
  int drain(int member) {
    int done = 0;
    for (int left = 0; (left = untaken.fetch_sub(1, std::memory_order_acquire)) > 0; ++done) {
      call(body, end - left, member);
    }
    return done;
  }
};

// The order in which `member` visits the members' queues: its own, those of its NUMA node, and then the rest. Each
// member starts at a different one, so that thieves do not crowd.
std::vector<int> round_of(int member, int members, const Topology& topology) {
  std::vector<int> round;
  for (const bool same_node : {true, false}) {
    for (int i = 0; i < members; ++i) {
      const int other = (member + i) % members;
      if ((topology.home(other) == topology.home(member)) == same_node) round.push_back(other);
    }
  }
  return round;
}

// The state that a team's members share. Workers co-own it, since oneTBB may start one after its team is gone.
struct Board {
  Board(int members, Topology seats) : topology(std::move(seats)), crews(topology.nodes()), own(members) {
    for (int member = 0; member < members; ++member) {
      crews[topology.home(member)].push_back(member);
      rounds.push_back(round_of(member, members, topology));
    }
  }

  Queue common;  // for items that are not dealt
  struct alignas(128) {
    std::atomic<int> count = 0;
  } finished;

  const Topology topology;
  std::vector<std::vector<int>> crews;   // by node: its members
  std::vector<std::vector<int>> rounds;  // by member: see round_of()
  std::vector<Queue> own;                // by member: the items dealt to it

  std::vector<std::atomic<bool>> present;  // by member: whether its worker has a task, running or about to
  std::atomic<int> absent = 0;             // workers that have no task
  std::atomic<bool> closing = false;
  std::atomic<bool> waits_for_disk = false;

  // Returns whether there was anything to do.
  bool take_items(int member) {
    int done = 0;
    if (common.has_items()) {
      done = common.drain(member);
    } else {
      for (const int owner : rounds[member]) {
        if (own[owner].has_items()) done += own[owner].drain(member);
      }
    }
    if (done > 0) finished.count.fetch_add(done, std::memory_order_release);
    return done > 0;
  }

  void work(int member) {
    const ScopedBinding binding(topology.affinity(member));
    Spin spin;
    bool worked = true;
    Clock::time_point last_busy;
    while (true) {
      if (own[member].has_items() || common.has_items()) {
        worked |= take_items(member);
      } else if (spin.pause()) {
        const auto now = Clock::now();
        if (std::exchange(worked, false)) last_busy = now;
        if (closing || now - last_busy > (waits_for_disk ? kShortSpell : kQuietSpell)) break;
      }
    }
    present[member] = false;
    ++absent;
  }
};

#ifdef MORAINE_THREAD_SANITIZER
// ThreadSanitizer cannot see how the system's oneTBB hands work over. So under it, oneTBB's own loops stay on their
// caller's thread, and workers are plain threads. What they do with the Board, which is ours, is unchanged.
const tbb::global_control kNoTbbWorkers(tbb::global_control::max_allowed_parallelism, 1);

void start_worker(tbb::task_arena& /*arena*/, const std::shared_ptr<Board>& board, int member) {
  std::thread([board, member] { board->work(member); }).detach();
}
#else
void start_worker(tbb::task_arena& arena, const std::shared_ptr<Board>& board, int member) {
  arena.enqueue([board, member] { board->work(member); });
}
#endif

}  // namespace

struct Team::State {
  std::shared_ptr<Board> board;
  std::optional<tbb::global_control> allowance;
  tbb::task_arena arena;
  std::once_flag poller_started;
};

Team::Team(int threads, const Cpus& cpus, const std::vector<Cpus>& nodes)
    : size_(std::max(threads, 1)), state_(std::make_unique<State>()) {
  state_->board = std::make_shared<Board>(size_, Topology(size_, cpus, nodes));
  Board& board = *state_->board;
  board.present = std::vector<std::atomic<bool>>(size_);
  board.absent = size_ - 1;
  if (size_ == 1) return;
  if (size_ > tbb::info::default_concurrency()) {
    state_->allowance.emplace(tbb::global_control::max_allowed_parallelism, size_);
  }
  state_->arena.initialize(size_ - 1, 0);
}

Team::~Team() { state_->board->closing = true; }

const Topology& Team::topology() const { return state_->board->topology; }

void Team::lead() const { bind_thread(topology().affinity(0)); }

void Team::expect_disk_waits(bool expected) { state_->board->waits_for_disk = expected; }

Poller& Team::poller() {
  std::call_once(state_->poller_started, [this] { poller_ = std::make_unique<Poller>([this] { lead(); }); });
  return *poller_;
}

// Runs a job without locks. It restarts any workers that have gone to sleep, and posts the items to the common queue or
// to the members' own. The release store of a queue's count is what publishes the job. The caller then takes items like
// any member, and spins until all are counted as finished, so `body` outlives every use of it.
void Team::share(const Job& job, const void* body, void (*call)(const void*, int, int)) {
  Board& board = *state_->board;
  for (int member = 1; member < size_ && board.absent.load(std::memory_order_relaxed) > 0; ++member) {
    if (board.present[member].exchange(true)) continue;
    --board.absent;
    start_worker(state_->arena, state_->board, member);
  }
  const auto post = [&](Queue& queue, int begin, int end) {
    queue.end = end;
    queue.body = body;
    queue.call = call;
    queue.untaken.store(end - begin, std::memory_order_release);
  };
  int dealt = 0;
  const auto deal_to = [&](const std::vector<int>& crew, int count) {
    const auto border = [&](size_t i) { return dealt + static_cast<int>(ceil_div(count * i, crew.size())); };
    for (size_t i = 0; i < crew.size(); ++i) post(board.own[crew[i]], border(i), border(i + 1));
    dealt += count;
  };
  board.finished.count.store(0, std::memory_order_relaxed);
  if (!job.dealt) {
    post(board.common, 0, job.items);
  } else if (job.ranges == nullptr) {
    deal_to(board.rounds[0], job.items);
  } else {
    for (int node = 0; node < board.topology.nodes(); ++node) deal_to(board.crews[node], job.ranges->size(node));
  }
  board.take_items(0);
  for (Spin spin; board.finished.count.load(std::memory_order_acquire) != job.items;) spin.pause();
}

}  // namespace moraine::cpu
