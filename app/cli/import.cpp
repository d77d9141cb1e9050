#include <filesystem>

#include "app/cli/commands.h"
#include "core/error.h"
#include "core/log.h"
#include "core/units.h"
#include "hub/import/importer.h"

namespace moraine::cli {

void import_command(const ImportCommandOptions& options) {
  const std::filesystem::path output = options.output;
  std::optional<DType> type;
  if (!options.type.empty())
    type = options.type == "f16" ? DType::kF16 : options.type == "bf16" ? DType::kBF16 : DType::kQ8_0;
  import_to_gguf(options.folder, output, output.stem().native(), {type, options.force});
  log::info("wrote {}, {}", quote(options.output), format_bytes(file_size(output)));
}

}  // namespace moraine::cli
