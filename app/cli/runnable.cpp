#include "app/cli/runnable.h"

#include "engine/models/model_file.h"

namespace moraine::cli {

void check_runnable(const std::filesystem::path& model) { const ModelFile file(model); }

}  // namespace moraine::cli
