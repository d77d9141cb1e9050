// What a filter keeps of its masks, and which thread finds them.
#include "text/grammar/grammar_filter.h"

#include "tests/text/grammar/constrained_replies.h"
#include "text/grammar/schema_grammar.h"

namespace moraine::test::constraint_test {
namespace {

// One grammar under the given limits. All of its filters share an automaton.
class Filters {
 public:
  Filters(const Json& schema, grammar::MaskWorkers::Limits limits)
      : workers_(std::make_shared<grammar::MaskWorkers>(limits)) {
    const auto rules = std::make_shared<grammar::Grammar>();
    grammar::Speller speller(*rules);
    grammar::SchemaGrammar values(speller, schema, "schema", true);
    reply_ = values.finish(values.value({{&schema}}), 64);
    automaton_ = workers_->automaton(std::make_shared<grammar::TokenIndex>(tokenizer(), syntax_named("plain")), rules);
  }

  std::unique_ptr<TokenFilter> make() const {
    return std::make_unique<grammar::GrammarFilter>(workers_, automaton_, reply_);
  }
  size_t learnt() const { return automaton_->size(); }

 private:
  std::shared_ptr<grammar::MaskWorkers> workers_;
  std::shared_ptr<grammar::MaskAutomaton> automaton_;
  grammar::Expr reply_ = grammar::kNothing;
};

// A filter allows the same with no room to keep anything, and on whichever thread its masks are found. With no time it
// still allows every single byte.
TEST(GrammarFilter, ItsLimitsCostOnlySpeed) {
  const Json& schema = tools()[0]["function"]["parameters"];
  const Filters usual(schema, {}), forgetful(schema, {.kept = 0}), interrupted(schema, {.caller = 40, .quick = 90}),
      hurried(schema, {.one_mask = 0});
  std::mt19937 random(17);
  for (int round = 0; round < 10; ++round) {
    const std::vector<TokenId> tokens = wander(*usual.make(), random).value();
    const std::array alike{usual.make(), forgetful.make(), forgetful.make(), interrupted.make(), interrupted.make()};
    const std::unique_ptr<TokenFilter> rough = hurried.make();
    for (const TokenId token : tokens) {
      std::vector<TokenId> expected = allowed(*alike[0]);
      for (const auto& filter : alike) {
        ASSERT_EQ(allowed(*filter), expected);
        filter->accept(token);
      }
      ASSERT_TRUE(std::ranges::includes(expected, allowed(*rough)));
      std::erase_if(expected, [](TokenId other) { return other > 255; });
      ASSERT_TRUE(std::ranges::includes(allowed(*rough), expected));
      rough->accept(token);
    }
  }
}

// Feeds `text` to a new filter, and returns how many of its masks were left to another thread.
int masks_handed_over(const Filters& filters, std::string_view text) {
  const std::unique_ptr<TokenFilter> filter = filters.make();
  int handed_over = 0;
  for (const TokenId token : encode(text)) {
    handed_over += static_cast<int>(!filter->wait_until(Clock::now()));
    EXPECT_THAT(allowed(*filter), testing::Contains(token));
    filter->accept(token);
  }
  allowed(*filter);
  return handed_over;
}

TEST(GrammarFilter, ALaterReplyFindsItsMasksMade) {
  const Json schema = {{"type", "string"}, {"pattern", "^(.?){30}.{30}$"}};
  const Filters filters(schema, {});
  const std::string text = '"' + std::string(40, 'x') + '"';
  masks_handed_over(filters, text);
  const size_t learnt = filters.learnt();
  EXPECT_EQ(masks_handed_over(filters, text), 0);
  EXPECT_LT(filters.learnt() - learnt, learnt / 20);
}

// The pattern can split a run of letters into words in every way, and only the way with the fewest words is followed.
TEST(GrammarFilter, ALongWordNeedsNoNewMasks) {
  const Json schema = {{"type", "string"}, {"pattern", R"(^(\S+\s*){1,50}$)"}};
  const Filters short_word(schema, {}), long_word(schema, {});
  masks_handed_over(short_word, '"' + std::string(5, 'x'));
  masks_handed_over(long_word, '"' + std::string(50, 'x'));
  EXPECT_LT(long_word.learnt(), 3 * short_word.learnt() / 2);
}

}  // namespace
}  // namespace moraine::test::constraint_test
