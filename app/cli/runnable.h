#pragma once

#include <filesystem>

namespace moraine::cli {

// A hub::RunCheck: throws unless the model's architecture, keys and tensors are ones that Moraine runs. It reads only
// headers, and does not ask whether the model fits.
void check_runnable(const std::filesystem::path& model);

}  // namespace moraine::cli
