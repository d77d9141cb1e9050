#pragma once

#include <filesystem>
#include <string_view>

namespace moraine {

// What sentence-transformers does around an encoder, from modules.json and the files beside it. A step that would make
// its vectors differ from those of the GGUF file is refused by name.
struct SentenceModules {
  // The values of GGUF's pooling_type.
  enum Pooling { kMean = 1, kCls = 2, kLast = 3 };

  // The defaults hold for a folder that has none of the files.
  static SentenceModules read(const std::filesystem::path& folder);
  // Whether read() may need this file, named by its path within the folder.
  static bool reads(std::string_view file);

  Pooling pooling = kMean;
  bool lowers_case = false;  // before the tokenizer sees a text
};

}  // namespace moraine
