#include "app/cli/local_responder.h"

#include <array>
#include <csignal>

#include "app/chat/preparer.h"
#include "app/chat/replies.h"
#include "app/cli/process.h"
#include "app/cli/reply_printer.h"
#include "core/log.h"
#include "engine/sampling_defaults.h"
#include "text/tokenizer.h"

namespace moraine::cli {
namespace {

bool uses_template(const Engine& engine, const Config& config, const RunOptions& options) {
  if (options.raw) return false;
  try {
    engine.chat_template();
    return true;
  } catch (const Error& error) {
    if (!config.model.chat_template.empty() || !options.system.empty()) throw;
    log::warning("the prompt is continued as plain text: {}", error.what());
    return false;
  }
}

class LocalResponder {
 public:
  LocalResponder(const Config& config, const RunOptions& options)
      : engine_(config),
        uses_template_(uses_template(engine_, config, options)),
        preparer_(engine_),
        generation_(options.generation) {
    apply_sampling(engine_.info().sampling, generation_);
    apply_sampling(options.sampling, generation_);
  }

  chat::Message answer(const chat::Conversation& conversation) {
    const chat::Options options{generation_};
    if (uses_template_) return stream(preparer_.chat({options, conversation}));
    if (conversation.messages.front().role == chat::Role::kSystem) {
      bad_input("plain text has no system message: /system none takes it back");
    }
    const EncodeOptions raw{.add_special = true, .parse_control = true};
    return stream(
        preparer_.completions({engine_.tokenizer().encode(conversation.messages.back().content, raw)}, options));
  }

 private:
  chat::Message stream(std::vector<chat::Task> tasks) {
    const SignalCatcher interrupt({SIGINT});
    chat::Replies replies(engine_, std::move(tasks), true);
    const chat::Reply& reply = replies[0];
    ReplyPrinter printer;
    while (!replies.done()) {
      std::array watched{replies.generations().wakeup().watch(), interrupt.caught().watch()};
      wait_for_any(watched);
      if (interrupt.caught().clear()) replies.cancel();
      replies.take([&](const chat::Update& update) {
        for (const chat::Update::Change& change : update.changes) {
          if (reply.parts[change.part].kind == chat::Part::Kind::kReasoning) {
            printer.add_reasoning(change.text);
          } else {
            printer.add_answer(change.text);
          }
        }
      });
    }
    const bool is_at_limit = reply.finish->generated_tokens == generation_.max_tokens;
    return printer.finish(*reply.finish, is_at_limit ? "cut at --max-tokens" : "the context is full");
  }

  Engine engine_;
  bool uses_template_;
  chat::Preparer preparer_;
  GenerationRequest generation_;
};

}  // namespace

Responder local_responder(Config config, const RunOptions& options) {
  locate_for_loading(config);
  return std::bind_front(&LocalResponder::answer, std::make_shared<LocalResponder>(config, options));
}

}  // namespace moraine::cli
