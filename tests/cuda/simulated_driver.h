#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <vector>

#include "tests/cuda/simulated.h"

namespace moraine::test {

// For tests that set the simulator's environment.
class SimulatedDriver : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(simulated_module())) GTEST_SKIP() << "the simulator is not in this build";
    for (const char* name : {"CUDA_VISIBLE_DEVICES", "MORAINE_CUDA_OVERLAP", "MORAINE_CUDA_INT8"}) set(name, nullptr);
  }
  void TearDown() override {
    for (const char* name : changed_) unsetenv(name);
  }

  void set(const char* name, const char* value) {
    changed_.push_back(name);
    ASSERT_EQ(value != nullptr ? setenv(name, value, 1) : unsetenv(name), 0);
  }
  void set_faults(const std::string& faults) { set("MORAINE_SIMULATED_FAULT", faults.c_str()); }

 private:
  std::vector<const char*> changed_;
};

}  // namespace moraine::test
