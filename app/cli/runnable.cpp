#include "app/cli/runnable.h"

#include "engine/encode/encoder_model.h"
#include "engine/models/model_file.h"

namespace moraine::cli {

void check_runnable(const std::filesystem::path& model) {
  if (is_encoder(model)) {
    const EncoderFile file(model);
  } else {
    const ModelFile file(model);
  }
}

}  // namespace moraine::cli
